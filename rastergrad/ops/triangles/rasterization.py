"""Triangle rasterization."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rastergrad.ops.core import checks, xp
from rastergrad.ops.core.chunks import chunk_size, even_slices, map_chunks, spread
from rastergrad.ops.core.op import Op
from rastergrad.ops.core.shortcuts import shortcut
from rastergrad.ops.triangles import barycentric, visibility
from rastergrad.ops.triangles.coverage import Corner
from rastergrad.ops.triangles.fragments import MAX_PACKED_FACES, Fragments, PackedFragments, pack
from rastergrad.ops.triangles.visibility import Cull, Geometry, Tie, Visibility


class Options(NamedTuple):
    visibility: Visibility
    derivatives: bool
    packed: bool = False


@shortcut
def rasterize(
    clip: Tensor,  # [B, V, 4]
    faces: Tensor,  # [F, 3] or [B, F, 3]
    size: tuple[int, int],  # height, width
    *,
    near: float | Tensor = -1.0,  # or [B, H, W]
    far: float | Tensor = 1.0,  # or [B, H, W]
    cull: Cull | Tensor = "none",  # or [F] bool
    tie: Tie = "first",
    near_face: Tensor | None = None,  # like `near`
    derivatives: bool = False,
) -> Fragments:
    """Find the nearest triangle at each pixel's centre. Rows grow with clip y.

    Only z/w from `near` to `far`, both included, is drawn; per-pixel bounds narrow [-1, 1]. A
    face's front is the side on which its corners run counter-clockwise, with row 0 on top; a
    tensor for `cull` marks the faces whose backs are not drawn. `tie` says which face wins at equal
    depth. Faces with a corner that is not finite are not drawn.

    To peel a layer off, pass its depth as `near` and its faces as `near_face`: at exactly that
    depth, only faces that lose the tie to it are drawn.

    Barycentrics, their derivatives and depth are differentiable in `clip`. Coverage is not:
    silhouettes get no gradient here.
    """
    options, geometry = visibility.checked_arguments(
        "rasterize", clip, faces, size, near, far, cull, tie, near_face
    )
    return Fragments(*_rasterize(Options(options, derivatives), *geometry, None))


def fragments_of(clip: Tensor, faces: Tensor, face: Tensor) -> Fragments:
    """`rasterize` where each pixel's `face` [B, H, W] is already known."""
    where = "fragments_of"
    checks.integer(where, "face", face, ("B", "H", "W"))
    batch, height, width = face.shape
    options, geometry = visibility.checked_arguments(
        where, clip, faces, (height, width), -1.0, 1.0, "none", "first"
    )
    checks.batch(where, clip=geometry.clip, faces=geometry.faces, face=face)
    checks.shape(where, "face", face, (max(batch, options.batch), height, width))
    checks.index_range_on_cpu(where, "face", face, faces.shape[-2], lowest=-1)
    return Fragments(*_rasterize(Options(options._replace(batch=batch), False), *geometry, face))


def rasterize_packed(
    clip: Tensor,
    faces: Tensor,
    size: tuple[int, int],
    *,
    near: float | Tensor = -1.0,
    tie: Tie = "first",
    derivatives: bool = False,
) -> tuple[PackedFragments, Tensor]:
    """`rasterize` into one image, whose z/w has no gradient; and the usual depth beside it."""
    where = "rasterize"
    options, geometry = visibility.checked_arguments(
        where, clip, faces, size, near, 1.0, "none", tie
    )
    if faces.shape[-2] > MAX_PACKED_FACES:
        raise ValueError(
            f"{where}: a float32 image can number {MAX_PACKED_FACES} faces, got {faces.shape[-2]}"
        )
    _, image, depth, slopes = _rasterize(
        Options(options, derivatives, packed=True), *geometry, None
    )
    return PackedFragments(image, slopes), depth


def portable(options: Options, *inputs: Any) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    *geometry, known_face = inputs
    clip, faces = geometry[:2]
    if known_face is None:
        face, depth = visibility.find_visible(options.visibility, Geometry(*geometry))
    else:
        face, depth = known_face.int(), clip.new_full(known_face.shape, math.inf)
    covered = (face.flatten() >= 0).nonzero()[:, 0]

    def surface(part: slice) -> Tensor:
        index = covered[part]
        a, b, c, pixel = triangles_at(clip, faces, face, index, index)
        first, second = barycentric.barycentrics(a, b, c, pixel)
        z = barycentric.depth(a, b, c, first, second)
        if known_face is None:
            # The value is the one that was compared, so that it can serve as an exact bound.
            z = xp.with_gradient_of(depth.take(index), z)
        slopes = [first.dx, first.dy, second.dx, second.dy] if options.derivatives else []
        return torch.stack([first.value, second.value, z, *slopes], 1)

    found = map_chunks(surface, even_slices(len(covered), chunk_size(clip)))
    weights = spread(found[:, :2], covered, face)
    return (
        face,
        pack(face, weights, depth) if options.packed else weights,
        depth.flatten().index_copy(0, covered, found[:, 2]).view_as(face),
        spread(found[:, 3:].unflatten(1, (2, 2)), covered, face) if options.derivatives else None,
    )


def triangles_at(
    clip: Tensor, faces: Tensor, face: Tensor, seen_at: Tensor, index: Tensor
) -> tuple[Corner, Corner, Corner, barycentric.Pixel]:
    """The corners of the faces at the flat positions `seen_at` [N], and the pixels at `index`."""
    _, height, width = face.shape
    rows = visibility.corner_rows(faces, seen_at // (height * width), face.take(seen_at), clip)
    a, b, c = (Corner(*corner) for corner in gather_corners(clip, rows))
    return (
        a,
        b,
        c,
        barycentric.pixel_at(index // width % height, index % width, height, width, clip),
    )


def gather_corners(values: Tensor, rows: Tensor) -> Tensor:
    """[3, C, N] from `values` [1 or B, V, C] at the `corner_rows` [3, N]."""
    planes = values.flatten(0, 1).T.index_select(1, rows.flatten())
    return torch.unflatten(planes, 1, rows.shape).transpose(0, 1)


_rasterize = Op("rasterize", Options, portable, f"{__name__}_kernels", keeps=(0,))
