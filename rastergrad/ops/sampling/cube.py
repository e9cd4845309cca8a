"""Cube maps. Each face gets a ring of its neighbours' texels, so the plain lookup has no seams."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rastergrad.ops import checks
from rastergrad.ops.formulas.vectors import Vector
from rastergrad.ops.runtime.definition import NoOptions, Tensors
from rastergrad.ops.runtime.op import Op
from rastergrad.ops.sampling import cube_apron, cube_faces
from rastergrad.ops.sampling.lookup import sample_texture
from rastergrad.ops.sampling.pyramid import MAX_TEXELS, level_sizes, mip_pyramid
from rastergrad.ops.sampling.sampler import Filter, Sampler
from rastergrad.ops.sampling.texture_array import TextureArray

MAX_CUBE_SIDE = 8192


class CubeMap(NamedTuple):
    """A cube's levels, ready for any number of lookups. Make one with `cube_map`."""

    faces: TextureArray


def cube_map(texture: Tensor | Sequence[Tensor], levels: int | None = None) -> CubeMap:
    """`mip_pyramid` for a `texture` [6, S, S, C] or [B, 6, S, S, C], or a list of such levels.

    The faces are +x, -x, +y, -y, +z and -z, laid out as in OpenGL.
    """
    given = [texture] if isinstance(texture, Tensor) else list(texture)
    for level in given:
        checks.floating("cube_map", "texture", level, (6, "S", "S", "C"), ("B", 6, "S", "S", "C"))
        if level.shape[-3] != level.shape[-2] or level.shape[-2] > MAX_CUBE_SIDE:
            raise ValueError(
                f"cube_map: faces must be square, with sides of at most {MAX_CUBE_SIDE}, "
                f"got {level.shape[-3]}×{level.shape[-2]}"
            )
    # Levels that are given may be any in number, while those that are averaged always fit.
    if (count := _ringed_count([level.shape[-2] for level in given[:levels]])) > MAX_TEXELS:
        raise ValueError(f"cube_map: levels must hold at most {MAX_TEXELS} texels, got {count}")
    flat = [level.flatten(0, -4) for level in given]
    pyramid = mip_pyramid(flat[0] if isinstance(texture, Tensor) else flat, levels)
    sizes = level_sizes(pyramid.given_sizes, pyramid.table.shape[0])
    count = _ringed_count([side for side, _ in sizes])
    texels, table = cube_apron.add_aprons(cube_apron.Options(count), pyramid.texels, pyramid.table)
    return CubeMap(TextureArray(texels, table, pyramid.channels))


def _ringed_count(sides: Sequence[int]) -> int:
    return sum([6 * (side + 2) ** 2 for side in sides])


def sample_cube(
    cube: Tensor | CubeMap,
    directions: Tensor,
    derivatives: Tensor | None = None,
    *,
    nearest: bool = False,
    blend_levels: bool = True,
    bias: float | Tensor = 0.0,
) -> Tensor:
    """A seamless trilinear lookup [B, H, W, C] in a `cube` [6, S, S, C] or [B, 6, S, S, C].

    `directions` [B, H, W, 3] have any length, and give 0 where they are zero or not finite. Their
    `derivatives` [B, H, W, 3, 2] are per column and per row. `bias` may be [B, H, W].
    Differentiable in every tensor.
    """
    where = "sample_cube"
    directions = checks.geometry(where, "directions", directions, ("B", "H", "W", 3))
    if derivatives is not None:
        derivatives = checks.geometry(where, "derivatives", derivatives, (*directions.shape, 2))
    if isinstance(cube, Tensor):
        finest_only = derivatives is None and not isinstance(bias, Tensor) and bias <= 0
        cube = cube_map(cube, 1 if finest_only else None)
    face, uv, uv_derivatives = _cube_uv(NoOptions(), directions, derivatives)
    filter: Filter = "nearest" if nearest else "bilinear"
    sampler = Sampler(filter, "border", "border", 1, blend_levels=blend_levels, apron=True)
    return sample_texture(cube.faces, uv, uv_derivatives, sampler=sampler, bias=bias, layer=face)


def portable(options: NoOptions, directions: Tensor, derivatives: Tensor | None) -> Tensors:
    value = Vector(*directions.unbind(-1))
    changes = directions.new_zeros(3, 2) if derivatives is None else derivatives
    dx, dy = (Vector(*change.unbind(-1)) for change in changes.unbind(-1))
    face = cube_faces.face_of(value)
    u, v = cube_faces.face_uv(value, dx, dy, face)
    uv = torch.stack([u.value, v.value], -1)
    if derivatives is None:
        return face, uv, None
    return face, uv, torch.stack([u.dx, u.dy, v.dx, v.dy], -1).unflatten(-1, (2, 2))


_cube_uv = Op("cube_uv", NoOptions, portable, f"{__name__}_kernels")
