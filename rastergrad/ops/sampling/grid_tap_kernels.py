"""Triton functions that place a grid's points, and list the texels that each one reads."""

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


class Grid(NamedTuple):
    """Points in an image or a volume, with a program for each patch of them."""

    programs: int
    warps: tl.constexpr
    rows: tl.constexpr  # of a patch
    columns: tl.constexpr
    coordinates: Pointer
    points: tl.int64  # in a view
    points_per_row: tl.int32
    is_shared: int  # by all views
    input_is_shared: int
    depth: int  # of the input
    height: int
    width: int
    axes: tl.constexpr
    sampler: tl.constexpr
    layout: tl.constexpr  # of the samples


class Patch(NamedTuple):
    """One program's rectangle of a view's points, which lie in rows."""

    view: tl.tensor  # int64
    input_view: tl.tensor  # 0 where a batch of 1 is shared
    grid_view: tl.tensor
    top: tl.tensor
    left: tl.tensor


@triton.jit
def own_patch(grid: Grid) -> Patch:
    across = tl.cdiv(grid.points_per_row, grid.columns)
    down = tl.cdiv(grid.points, grid.points_per_row.to(tl.int64) * grid.rows).to(tl.int32)
    band, left = tl.program_id(0) // across, tl.program_id(0) % across * grid.columns
    view = (band // down).to(tl.int64)
    input_view, grid_view = view * (1 - grid.input_is_shared), view * (1 - grid.is_shared)
    return Patch(view, input_view, grid_view, band % down * grid.rows, left)


class Place(NamedTuple):
    """Points [N], and where they lie among the texels. In an image, `z` is not used."""

    point: tl.tensor
    inside: tl.tensor
    x: Position
    y: Position
    z: Position


@triton.jit
def locate_points(grid: Grid, patch: Patch, row: tl.tensor, COUNT: tl.constexpr) -> Place:
    """So many points, from a row of the patch onwards. Past its last row there are none."""
    lane = tl.arange(0, COUNT)
    column = patch.left + lane % grid.columns
    point = (patch.top + row + lane // grid.columns).to(tl.int64) * grid.points_per_row + column
    inside = (column < grid.points_per_row) & (point < grid.points) & (row < grid.rows)
    at = grid.coordinates + (patch.grid_view * grid.points + point) * grid.axes
    x = grid_axes.locate_on_grid(tl.load(at, inside, other=0.0), grid.width, grid.sampler)
    y = grid_axes.locate_on_grid(tl.load(at + 1, inside, other=0.0), grid.height, grid.sampler)
    z = y
    if grid.axes == 3:
        z = grid_axes.locate_on_grid(tl.load(at + 2, inside, other=0.0), grid.depth, grid.sampler)
    return Place(point, inside, x, y, z)


@triton.jit
def _descend(
    texel: tl.tensor, exists: tl.tensor, index: tl.tensor, size: tl.tensor, SAMPLER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Append one axis's `index` to a texel's number, under the wrap rule."""
    exists = filters.wrap_weight(exists.to(tl.float32), index, size, SAMPLER.wrap_u) != 0
    return texel * size + filters.wrap_index(index, size, SAMPLER.wrap_u, SAMPLER), exists


@triton.jit
def taps(grid: Grid, place: Place) -> tuple[tl.tuple, tl.tuple, tl.tuple, tl.tuple]:
    """For each tap: its texel, whether that exists, its weight, and the weight's slope by axis."""
    SAMPLER: tl.constexpr = grid.sampler
    inside, one = place.inside, tl.full(place.inside.shape, 1, tl.float32)
    texels: tl.tuple = ()
    exist: tl.tuple = ()
    weights: tl.tuple = ()
    slopes: tl.tuple = ()
    for k in tl.static_range(support(SAMPLER.filter) if grid.axes == 3 else 1):
        layer, in_layer, z_weight, z_slope = tl.zeros(inside.shape, tl.int32), inside, one, one
        if grid.axes == 3:
            layer, in_layer = _descend(layer, inside, place.z.first + k, grid.depth, SAMPLER)
            z_weight = filters.texel_weight(k, place.z.fraction, SAMPLER)
            z_slope = filters.texel_slope(k, place.z.fraction, SAMPLER)
        for i in tl.static_range(support(SAMPLER.filter)):
            row, in_row = _descend(layer, in_layer, place.y.first + i, grid.height, SAMPLER)
            y_weight = filters.texel_weight(i, place.y.fraction, SAMPLER)
            y_slope = filters.texel_slope(i, place.y.fraction, SAMPLER)
            for j in tl.static_range(support(SAMPLER.filter)):
                texel, exists = _descend(row, in_row, place.x.first + j, grid.width, SAMPLER)
                x_weight = filters.texel_weight(j, place.x.fraction, SAMPLER)
                by_x = z_weight * y_weight * filters.texel_slope(j, place.x.fraction, SAMPLER)
                texels += (texel,)
                exist += (exists,)
                weights += (z_weight * y_weight * x_weight,)
                slopes += ((by_x, z_weight * y_slope * x_weight, z_slope * y_weight * x_weight),)
    return texels, exist, weights, slopes


@triton.jit
def slots(grid: Grid, place: Place, residue: tl.tensor) -> tuple[tl.tuple, tl.tuple]:
    """The texels in the layer with this residue, -1 for none, and their weights.

    A texel has one slot for all points.
    """
    SAMPLER: tl.constexpr = grid.sampler
    inside = place.inside
    layer, z_weight = tl.zeros(inside.shape, tl.int32), tl.full(inside.shape, 1, tl.float32)
    if grid.axes == 3:
        z, z_weight = by_residue(place.z, residue, SAMPLER)
        layer, inside = _descend(layer, inside, z, grid.depth, SAMPLER)
    texels: tl.tuple = ()
    weights: tl.tuple = ()
    for i in tl.static_range(support(SAMPLER.filter)):
        y, y_weight = by_residue(place.y, i, SAMPLER)
        row, in_row = _descend(layer, inside, y, grid.height, SAMPLER)
        for j in tl.static_range(support(SAMPLER.filter)):
            x, x_weight = by_residue(place.x, j, SAMPLER)
            texel, exists = _descend(row, in_row, x, grid.width, SAMPLER)
            texels += (tl.where(exists, texel, -1),)
            weights += (z_weight * y_weight * x_weight,)
    return texels, weights
