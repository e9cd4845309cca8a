"""Triangle rasterization."""

from typing import NamedTuple

import torch
from torch import Tensor

from rastergrad.ops.core import xp
from rastergrad.ops.core.chunks import chunk_size, even_slices, map_chunks, spread
from rastergrad.ops.core.op import Op, Tensors
from rastergrad.ops.triangles import barycentric, visibility
from rastergrad.ops.triangles.coverage import Corner
from rastergrad.ops.triangles.visibility import Cull, Geometry, Tie, Visibility


class Fragments(NamedTuple):
    """What each pixel's centre sees."""

    face: Tensor  # [B, H, W] int32; -1 where empty
    barycentrics: Tensor  # [B, H, W, 2] weights of the first two corners; 0 where empty
    depth: Tensor  # [B, H, W] clip z/w; infinity where empty
    derivatives: Tensor | None  # [B, H, W, 2, 2] each barycentric's change per column and per row

    @property
    def mask(self) -> Tensor:  # [B, H, W] bool
        return self.face >= 0

    @property
    def weights(self) -> Tensor:  # [B, H, W, 3] of all three corners; 0 where empty
        first, second = self.barycentrics.unbind(-1)
        return torch.stack([first, second, self.mask.to(first.dtype) - first - second], -1)


class Options(NamedTuple):
    visibility: Visibility
    derivatives: bool


def rasterize(
    clip: Tensor,  # [B, V, 4]
    faces: Tensor,  # [F, 3] or [B, F, 3]
    size: tuple[int, int],  # height, width
    *,
    near: float | Tensor = -1.0,  # or [B, H, W]
    far: float | Tensor = 1.0,  # or [B, H, W]
    cull: Cull | Tensor = "none",  # or [F] bool
    tie: Tie = "first",
    derivatives: bool = False,
) -> Fragments:
    """Find the nearest triangle at each pixel's centre. Rows grow with clip y.

    Only z/w from `near` to `far`, both included, is drawn; per-pixel bounds narrow [-1, 1]. A
    face's front is the side on which its corners run counter-clockwise, with row 0 on top; a
    tensor for `cull` marks the faces whose backs are not drawn. `tie` says which face wins at equal
    depth. Faces with a corner that is not finite are not drawn.

    Barycentrics, their derivatives and depth are differentiable in `clip`. Coverage is not:
    silhouettes get no gradient here.
    """
    options, geometry = visibility.checked_arguments(
        "rasterize", clip, faces, size, near, far, cull, tie
    )
    return Fragments(*_rasterize(Options(options, derivatives), *geometry))


def portable(options: Options, clip: Tensor, faces: Tensor, *bounds: Tensor | None) -> Tensors:
    height, width = options.visibility.height, options.visibility.width
    face, depth = visibility.find_visible(options.visibility, Geometry(clip, faces, *bounds))
    covered = (face.flatten() >= 0).nonzero()[:, 0]

    def surface(part: slice) -> Tensor:
        index = covered[part]
        view, row, column = index // (height * width), index // width % height, index % width
        rows = visibility.corner_rows(faces, view, face.take(index), clip)
        a, b, c = (Corner(*corner) for corner in gather_corners(clip, rows))
        pixel = barycentric.pixel_at(row, column, height, width, clip)
        first, second = barycentric.barycentrics(a, b, c, pixel)
        # The value is the one that was compared, so that it can serve as an exact bound.
        z = xp.with_gradient_of(depth.take(index), barycentric.depth(a, b, c, first, second))
        slopes = [first.dx, first.dy, second.dx, second.dy] if options.derivatives else []
        return torch.stack([first.value, second.value, z, *slopes], 1)

    found = map_chunks(surface, even_slices(len(covered), chunk_size(clip)))
    return (
        face,
        spread(found[:, :2], covered, face),
        depth.flatten().index_copy(0, covered, found[:, 2]).view_as(face),
        spread(found[:, 3:].unflatten(1, (2, 2)), covered, face) if options.derivatives else None,
    )


def gather_corners(values: Tensor, rows: Tensor) -> Tensor:
    """[3, C, N] from `values` [1 or B, V, C] at the `corner_rows` [3, N]."""
    planes = values.flatten(0, 1).T.index_select(1, rows.flatten())
    return planes.unflatten(1, rows.shape).transpose(0, 1)


_rasterize = Op("rasterize", Options, portable, f"{__name__}_kernels", keeps=(0,))
