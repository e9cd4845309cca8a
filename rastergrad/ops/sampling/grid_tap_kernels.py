"""Triton functions that place a grid's points, and list the texels that each one reads.

`extents` are the input's width, height and depth.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from rastergrad.ops.formulas.binder import for_triton
from rastergrad.ops.runtime.launch import Pointer
from rastergrad.ops.sampling import grid_axes as axis_formulas
from rastergrad.ops.sampling.filter_kernels import filters, support
from rastergrad.ops.sampling.filters import Position
from rastergrad.ops.sampling.transpose_kernels import by_residue

grid_axes = for_triton(axis_formulas)


class Patch(NamedTuple):
    """One program's rectangle of a view's points, which lie in rows."""

    view: tl.tensor  # int64
    input_view: tl.tensor  # 0 where a batch of 1 is shared
    grid_view: tl.tensor
    top: tl.tensor
    left: tl.tensor
    points: tl.tensor  # in the whole view
    points_per_row: tl.tensor


@triton.jit
def patch_of(
    points: tl.tensor,
    points_per_row: tl.tensor,
    input_is_shared: tl.tensor,
    grid_is_shared: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> Patch:
    across = tl.cdiv(points_per_row, COLUMNS)
    down = tl.cdiv(points, points_per_row.to(tl.int64) * ROWS).to(tl.int32)
    band, left = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS
    view = (band // down).to(tl.int64)
    input_view, grid_view = view * (1 - input_is_shared), view * (1 - grid_is_shared)
    return Patch(view, input_view, grid_view, band % down * ROWS, left, points, points_per_row)


@triton.jit
def points_from(
    patch: Patch, row: tl.tensor, COUNT: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The numbers of COUNT points, from a row of the patch onwards, and which of them exist."""
    lane = tl.arange(0, COUNT)
    column = patch.left + lane % COLUMNS
    point = (patch.top + row + lane // COLUMNS).to(tl.int64) * patch.points_per_row + column
    return point, (column < patch.points_per_row) & (point < patch.points)


class Place(NamedTuple):
    """Where points lie among the texels. In an image, `z` is not used."""

    x: Position
    y: Position
    z: Position


@triton.jit
def locate_points(
    grid: Pointer,
    patch: Patch,
    point: tl.tensor,
    inside: tl.tensor,
    extents: tl.tuple,
    SAMPLER: tl.constexpr,
    AXES: tl.constexpr,
) -> Place:
    grid += (patch.grid_view * patch.points + point) * AXES
    x = grid_axes.locate_on_grid(tl.load(grid, inside, other=0.0), extents[0], SAMPLER)
    y = grid_axes.locate_on_grid(tl.load(grid + 1, inside, other=0.0), extents[1], SAMPLER)
    if AXES == 2:
        return Place(x, y, y)
    else:
        z = grid_axes.locate_on_grid(tl.load(grid + 2, inside, other=0.0), extents[2], SAMPLER)
        return Place(x, y, z)


@triton.jit
def _descend(
    texel: tl.tensor, exists: tl.tensor, index: tl.tensor, size: tl.tensor, SAMPLER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Append one axis's `index` to a texel's number, under the wrap rule."""
    exists = filters.wrap_weight(exists.to(tl.float32), index, size, SAMPLER.wrap_u) != 0
    return texel * size + filters.wrap_index(index, size, SAMPLER.wrap_u, SAMPLER), exists


@triton.jit
def taps(
    place: Place, inside: tl.tensor, extents: tl.tuple, SAMPLER: tl.constexpr, AXES: tl.constexpr
) -> tuple[tl.tuple, tl.tuple, tl.tuple, tl.tuple]:
    """For each tap: its texel, whether that exists, its weight, and the weight's slope by axis."""
    one = tl.full(inside.shape, 1, tl.float32)
    texels: tl.tuple = ()
    exist: tl.tuple = ()
    weights: tl.tuple = ()
    slopes: tl.tuple = ()
    for k in tl.static_range(support(SAMPLER.filter) if AXES == 3 else 1):
        layer, in_layer, z_weight, z_slope = tl.zeros(inside.shape, tl.int32), inside, one, one
        if AXES == 3:
            layer, in_layer = _descend(layer, inside, place.z.first + k, extents[2], SAMPLER)
            z_weight = filters.texel_weight(k, place.z.fraction, SAMPLER)
            z_slope = filters.texel_slope(k, place.z.fraction, SAMPLER)
        for i in tl.static_range(support(SAMPLER.filter)):
            row, in_row = _descend(layer, in_layer, place.y.first + i, extents[1], SAMPLER)
            y_weight = filters.texel_weight(i, place.y.fraction, SAMPLER)
            y_slope = filters.texel_slope(i, place.y.fraction, SAMPLER)
            for j in tl.static_range(support(SAMPLER.filter)):
                texel, exists = _descend(row, in_row, place.x.first + j, extents[0], SAMPLER)
                x_weight = filters.texel_weight(j, place.x.fraction, SAMPLER)
                by_x = z_weight * y_weight * filters.texel_slope(j, place.x.fraction, SAMPLER)
                texels += (texel,)
                exist += (exists,)
                weights += (z_weight * y_weight * x_weight,)
                slopes += ((by_x, z_weight * y_slope * x_weight, z_slope * y_weight * x_weight),)
    return texels, exist, weights, slopes


@triton.jit
def slots(
    place: Place,
    residue: tl.tensor,  # of the layer, in a volume
    inside: tl.tensor,
    extents: tl.tuple,
    SAMPLER: tl.constexpr,
    AXES: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple]:
    """One layer's texels, -1 for none, and their weights. A texel has one slot for all points."""
    layer, z_weight = tl.zeros(inside.shape, tl.int32), tl.full(inside.shape, 1, tl.float32)
    if AXES == 3:
        z, z_weight = by_residue(place.z, residue, SAMPLER)
        layer, inside = _descend(layer, inside, z, extents[2], SAMPLER)
    texels: tl.tuple = ()
    weights: tl.tuple = ()
    for i in tl.static_range(support(SAMPLER.filter)):
        y, y_weight = by_residue(place.y, i, SAMPLER)
        row, in_row = _descend(layer, inside, y, extents[1], SAMPLER)
        for j in tl.static_range(support(SAMPLER.filter)):
            x, x_weight = by_residue(place.x, j, SAMPLER)
            texel, exists = _descend(row, in_row, x, extents[0], SAMPLER)
            texels += (tl.where(exists, texel, -1),)
            weights += (z_weight * y_weight * x_weight,)
    return texels, weights
