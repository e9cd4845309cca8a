"""Cube maps. Each face gets a ring of its neighbours' texels, so the plain lookup has no seams."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rastergrad.ops.core import checks
from rastergrad.ops.core.op import Op, Tensors
from rastergrad.ops.sampling import cube_faces
from rastergrad.ops.sampling.cube_faces import Triple
from rastergrad.ops.sampling.lookup import sample_texture
from rastergrad.ops.sampling.pyramid import Sizes, level_offsets, level_sizes, mip_pyramid
from rastergrad.ops.sampling.sampler import Sampler
from rastergrad.ops.sampling.texture_array import TextureArray

MAX_CUBE_SIDE = 8192


class CubeMap(NamedTuple):
    """A cube's levels, ready for any number of lookups. Make one with `cube_map`."""

    faces: TextureArray


class Options(NamedTuple):
    pass


def cube_map(
    texture: Tensor | Sequence[Tensor],  # [6, S, S, C] or [B, 6, S, S, C], or a list of such levels
    levels: int | None = None,
) -> CubeMap:
    """`mip_pyramid` for the faces +x, -x, +y, -y, +z and -z, laid out as in OpenGL."""
    given = [texture] if isinstance(texture, Tensor) else list(texture)
    for level in given:
        checks.floating("cube_map", "texture", level, (6, "S", "S", "C"), ("B", 6, "S", "S", "C"))
        if level.shape[-3] != level.shape[-2] or level.shape[-2] > MAX_CUBE_SIDE:
            raise ValueError(
                f"cube_map: faces must be square, with sides of at most {MAX_CUBE_SIDE}, "
                f"got {level.shape[-3]}×{level.shape[-2]}"
            )
    flat = [level.flatten(0, -4) for level in given]
    pyramid = mip_pyramid(flat[0] if isinstance(texture, Tensor) else flat, levels)
    sizes = level_sizes(pyramid.given_sizes, pyramid.table.shape[0])
    source, corners, around_corners, table = _apron_layout(sizes, pyramid.texels.device)
    texels = pyramid.texels.unflatten(0, (-1, 6)).flatten(1, 2)
    ringed = texels.index_select(1, source)
    # Three faces meet at a corner, where a fourth texel does not exist.
    corner_values = texels.index_select(1, around_corners).unflatten(1, (-1, 3)).mean(2)
    return CubeMap(
        TextureArray(ringed.index_copy_(1, corners, corner_values), table, pyramid.channels)
    )


def sample_cube(
    cube: Tensor | CubeMap,  # [6, S, S, C] or [B, 6, S, S, C]
    directions: Tensor,  # [B, H, W, 3] of any length
    derivatives: Tensor | None = None,  # [B, H, W, 3, 2] per column and per row
    *,
    nearest: bool = False,
    blend_levels: bool = True,
    bias: float | Tensor = 0.0,  # or [B, H, W]
) -> Tensor:  # [B, H, W, C]; 0 where a direction is zero or not finite
    """A trilinear lookup by direction, seamless across faces. Differentiable in every tensor."""
    where = "sample_cube"
    directions = checks.geometry(where, "directions", directions, ("B", "H", "W", 3))
    if derivatives is not None:
        derivatives = checks.geometry(where, "derivatives", derivatives, (*directions.shape, 2))
    if isinstance(cube, Tensor):
        finest_only = derivatives is None and not isinstance(bias, Tensor) and bias <= 0
        cube = cube_map(cube, 1 if finest_only else None)
    face, uv, uv_derivatives = _cube_uv(Options(), directions, derivatives)
    sampler = Sampler(
        "nearest" if nearest else "bilinear",
        "border",
        "border",
        1,
        "ellipse",
        blend_levels,
        apron=True,
    )
    return sample_texture(cube.faces, uv, uv_derivatives, sampler=sampler, bias=bias, layer=face)


def portable(options: Options, directions: Tensor, derivatives: Tensor | None) -> Tensors:
    value = Triple(*directions.unbind(-1))
    slopes = directions.new_zeros(3, 2) if derivatives is None else derivatives
    dx, dy = (Triple(*slope.unbind(-1)) for slope in slopes.unbind(-1))
    face = cube_faces.face_of(value)
    u, v = cube_faces.face_uv(value, dx, dy, face)
    uv = torch.stack([u.value, v.value], -1)
    if derivatives is None:
        return face, uv, None
    return face, uv, torch.stack([u.dx, u.dy, v.dx, v.dy], -1).unflatten(-1, (2, 2))


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _apron_layout(sizes: Sizes, device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each ringed texel's source, the corners, the three sources of each, and the array's table."""
    offsets = level_offsets(sizes)
    sources, corners, around_corners, rows, first = [], [], [], [], 0
    for (side, _), offset in zip(sizes, offsets, strict=False):
        source = _ringed_sources(side, offset, offsets[-1])
        for outer_row, inner_row in (0, 1), (side + 1, side):
            for outer, inner in (0, 1), (side + 1, side):
                corners.append(
                    first + torch.arange(6) * (side + 2) ** 2 + outer_row * (side + 2) + outer
                )
                around_corners.append(
                    source[:, [outer_row, inner_row, inner_row], [inner, outer, inner]]
                )
        sources.append(source.flatten())
        rows.append([(first + face * (side + 2) ** 2, side + 2, side + 2, 0) for face in range(6)])
        first += source.numel()
    table = torch.tensor(rows, dtype=torch.int32).transpose(0, 1).contiguous()
    source, corner, around = torch.cat(sources), torch.cat(corners), torch.cat(around_corners)
    return source.to(device), corner.to(device), around.flatten().to(device), table.to(device)


def _ringed_sources(side: int, offset: int, face_stride: int) -> Tensor:  # [6, S + 2, S + 2] int32
    face = torch.arange(6, dtype=torch.int32)[:, None]
    inside = offset + face * face_stride + torch.arange(side * side, dtype=torch.int32)
    source = F.pad(inside.view(6, side, side), (1, 1, 1, 1))
    # In half texels from a face's centre, the texel past an edge lies on the cube's next side.
    along = torch.arange(1 - side, side, 2).expand(6, -1).float()
    edge, out = torch.full_like(along, side), torch.full_like(along, side - 1)
    for ring, across, down in (
        (source[:, 1:-1, 0], -edge, along),
        (source[:, 1:-1, -1], edge, along),
        (source[:, 0, 1:-1], along, -edge),
        (source[:, -1, 1:-1], along, edge),
    ):
        point = cube_faces.from_face(Triple(across, down, out), face)
        neighbour = cube_faces.face_of(point)
        column, row, _ = ((c.int() + side) // 2 for c in cube_faces.to_face(point, neighbour))
        ring[:] = offset + neighbour * face_stride + row * side + column
    return source


_cube_uv = Op("cube_uv", Options, portable, f"{__name__}_kernels")
