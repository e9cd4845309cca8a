"""Interpolation under three weights, which need not add up to 1."""

from typing import NamedTuple

import torch
from torch import Tensor

from rastergrad.ops import checks
from rastergrad.ops.planar.pixel_space import centred
from rastergrad.ops.planar.vertices import checked_with_faces
from rastergrad.ops.portable.chunks import chunk_size, even_slices, map_chunks
from rastergrad.ops.portable.rows import spread, take, weighted_sums
from rastergrad.ops.runtime.op import Op
from rastergrad.ops.runtime.shortcuts import shortcut
from rastergrad.ops.triangles.rasterization import corner_rows_at


class Options(NamedTuple):
    pass


@shortcut
def interpolate(
    vert_attributes: Tensor,  # [N, V, C]
    vi: Tensor,  # [F, 3] or [N, F, 3]
    index_img: Tensor,  # [N, H, W] as rasterized
    bary_img: Tensor,  # [N, 3, H, W]
) -> Tensor:  # [N, C, H, W]
    """Empty pixels hold their own place in [-1, 1]: x in even channels, and y in odd ones."""
    where = "interpolate"
    values, faces = checked_with_faces(where, "vert_attributes", vert_attributes, vi, index_img)
    batch, height, width = index_img.shape
    weights = checks.geometry(where, "bary_img", bary_img, (batch, 3, height, width))
    return _interpolate(Options(), values, faces, index_img, weights)[0]


def portable(
    options: Options, values: Tensor, faces: Tensor, face: Tensor, weights: Tensor
) -> tuple[Tensor]:
    values = values.to(torch.promote_types(values.dtype, weights.dtype)).contiguous()
    covered, (_, height, width) = (face.flatten() >= 0).nonzero()[:, 0], face.shape
    own_weights = take(weights.permute(0, 2, 3, 1).flatten(0, 2), covered)

    def blend(part: slice, table: Tensor, own_weights: Tensor) -> Tensor:  # [N, C]
        rows = corner_rows_at(faces, face, covered[part], values)
        return weighted_sums(table, rows, take(own_weights, part).T, torch.ones_like(rows[0]))

    parts = even_slices(len(covered), 4 * chunk_size(face) // max(values.shape[2], 4))
    image = spread(map_chunks(blend, parts, values.flatten(0, 1), own_weights), covered, face)
    row, column, channel = (
        torch.arange(count, device=image.device, dtype=image.dtype) for count in image.shape[1:]
    )
    x, y = centred(column, width)[:, None], centred(row, height)[:, None, None]
    image = image.where(face[..., None] >= 0, torch.where(channel % 2 == 0, x, y))
    return (image.permute(0, 3, 1, 2).contiguous(),)


_interpolate = Op("planar_interpolate", Options, portable, f"{__name__}_kernels")
