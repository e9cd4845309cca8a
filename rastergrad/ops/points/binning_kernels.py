"""For each tile of pixels, a list in depth order that holds all points that may cover it.

Each point is entered in every square bin that its box touches, and one sort orders the entries by
bin and depth. The list has room for a few entries per point. Bins are the smallest, by powers of
two, whose entries fit, as those of a single bin for the whole image always do. So nothing can
overflow and nothing is read on the host, and bins are large only where many points are.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.tiles import Tile, Tiling
from rastergrad.ops.points.coverage import Coverage, Geometry
from rastergrad.ops.points.disc_kernels import (
    UNUSED,
    Cloud,
    cloud_scalars,
    depth_rank,
    discs,
    load_point,
    own_discs,
)
from rastergrad.ops.points.discs import Box, Disc, Frame
from rastergrad.ops.runtime.launch import Pointer, blocks, exact_kernel, kernel

# A warp's pixels. A cell, the smallest bin, is a square as wide.
TILE = Tiling(32, 8)
BLOCK = tl.constexpr(512)
# Enough doublings of a cell for the largest image.
LEVELS = tl.constexpr(16)
# A tile tests this many entries at a time, and notes the results in the bits of an int32.
BATCH = tl.constexpr(32)
# Sorting this many entries costs little more than launching the sort.
_CHEAP_SORT = 1 << 21


class Bins(NamedTuple):
    entries: Tensor  # [N] int32 points, by bin and then from front to back
    spans: Tensor  # [B, cells down, cells across, 2] int32 start and end of the cell's bin


def bin_points(options: Coverage, geometry: Geometry) -> Bins:
    clip, (height, width, _), side = geometry.clip, options.frame, TILE.columns
    (batch, count, _), down, across = clip.shape, blocks(height, side), blocks(width, side)
    points, cells = batch * count, batch * down * across
    if points == 0:
        spans = clip.new_zeros(batch, down, across, 2, dtype=torch.int32)
        return Bins(spans.new_empty(0), spans)
    capacity = max(2 * points, min(4 * points, _CHEAP_SORT)) + cells
    programs = batch * blocks(count, BLOCK.value)
    cloud = clip, geometry.radii, *cloud_scalars(options, geometry), options.near, options.far

    totals = clip.new_empty(LEVELS.value, programs, dtype=torch.int64)
    _count_entries(programs, totals, *cloud, SIDE=side)
    totals.cumsum_(1)
    keys, owners = totals.new_empty(capacity), totals.new_empty(capacity, dtype=torch.int32)
    _write_entries(programs, keys, owners, totals, *cloud, capacity, SIDE=side)
    keys, order = keys.sort(stable=True)  # which leaves equal depths in the order of the points
    bins = Bins(torch.empty_like(owners), owners.new_empty(batch, down, across, 2))
    _finish_bins(
        blocks(capacity, BLOCK.value),
        *(*bins, keys, order, owners, totals, programs, capacity, cells, down, across),
    )
    return bins


def tile_launch(options: Coverage, batch: int) -> tuple[int, dict[str, Any]]:
    """The number of programs, and the constants, for a kernel that walks bins."""
    down = blocks(options.frame.height, TILE.pixels // TILE.columns)
    return batch * down * blocks(options.frame.width, TILE.columns), {"TILE": TILE, "num_warps": 1}


@triton.jit
def _in_cells(box: Box, SIDE: tl.constexpr) -> Box:
    """The first and the last cell each way."""
    return Box(box.top // SIDE, (box.bottom - 1) // SIDE, box.left // SIDE, (box.right - 1) // SIDE)


@triton.jit
def _bin_of(cell: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Along one axis. Each level is shifted by a third, so that levels share no edges."""
    return (cell + (1 << level) // 3) >> level


@triton.jit
def _first_cell(bin: tl.tensor, level: tl.tensor) -> tl.tensor:
    return tl.maximum((bin << level) - (1 << level) // 3, 0)


@triton.jit
def _bins_touched(cells: Box, shown: tl.tensor, level: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """How many in all, and how many across."""
    across = _bin_of(cells.right, level) - _bin_of(cells.left, level) + 1
    down = _bin_of(cells.bottom, level) - _bin_of(cells.top, level) + 1
    return tl.where(shown, down * across, 0), tl.maximum(across, 1)


@triton.jit
def _chosen_level(totals: Pointer, programs: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    """How often the cell must be doubled for all entries to fit."""
    level = tl.arange(0, LEVELS)
    entries = tl.load(totals + level.to(tl.int64) * programs + programs - 1)
    return tl.min(tl.where(entries <= capacity, level, LEVELS))


@exact_kernel
def _count_entries(
    totals: Pointer,  # [LEVELS, programs]
    clip: Pointer,
    radii: Pointer,
    count: tl.int32,
    radii_stride: tl.int32,
    radius: tl.float32,
    height: tl.int32,
    width: tl.int32,
    perspective: tl.float32,
    near: tl.float32,
    far: tl.float32,
    SIDE: tl.constexpr,
) -> None:
    cloud = Cloud(clip, radii, count, radii_stride, radius, Frame(height, width, perspective))
    _, _, _, box = own_discs(cloud, near, far, BLOCK)
    cells, level = _in_cells(box, SIDE), tl.arange(0, LEVELS)
    cells = Box(
        cells.top[:, None], cells.bottom[:, None], cells.left[:, None], cells.right[:, None]
    )
    touched, _ = _bins_touched(cells, discs.has_pixels(box)[:, None], level[None, :])
    total = tl.sum(touched.to(tl.int64), 0)
    tl.store(totals + level.to(tl.int64) * tl.num_programs(0) + tl.program_id(0), total)


@exact_kernel
def _write_entries(
    keys: Pointer,  # the bin's first cell, then the depth
    owners: Pointer,
    totals: Pointer,  # now running
    clip: Pointer,
    radii: Pointer,
    count: tl.int32,
    radii_stride: tl.int32,
    radius: tl.float32,
    height: tl.int32,
    width: tl.int32,
    perspective: tl.float32,
    near: tl.float32,
    far: tl.float32,
    capacity: tl.int32,
    SIDE: tl.constexpr,
) -> None:
    cloud = Cloud(clip, radii, count, radii_stride, radius, Frame(height, width, perspective))
    view, index, disc, box = own_discs(cloud, near, far, BLOCK)
    program, programs = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    level, cells = _chosen_level(totals, programs, capacity), _in_cells(box, SIDE)
    touched, across = _bins_touched(cells, discs.has_pixels(box), level)
    start = tl.load(totals + level * programs + program) - tl.cumsum(touched, 0, reverse=True)
    for step in range(tl.max(touched)):
        row = _first_cell(_bin_of(cells.top, level) + step // across, level)
        column = _first_cell(_bin_of(cells.left, level) + step % across, level)
        cell = (view * tl.cdiv(height, SIDE) + row) * tl.cdiv(width, SIDE) + column
        tl.store(keys + start + step, (cell << 32) + depth_rank(disc.depth), step < touched)
        tl.store(owners + start + step, index, step < touched)
    used = tl.load(totals + level * programs + programs - 1)
    for first in range(used + program * BLOCK, capacity, programs * BLOCK):
        spare = first + tl.arange(0, BLOCK)
        tl.store(keys + spare, UNUSED, spare < capacity)


@kernel
def _finish_bins(
    entries: Pointer,
    spans: Pointer,
    keys: Pointer,  # sorted
    order: Pointer,
    owners: Pointer,
    totals: Pointer,
    programs: tl.int32,  # of the kernels before
    capacity: tl.int32,
    cell_count: tl.int32,
    down: tl.int32,
    across: tl.int32,
) -> None:
    item = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    level = _chosen_level(totals, programs, capacity)
    used = item < tl.load(totals + level.to(tl.int64) * programs + programs - 1)
    source = tl.load(order + item, used, other=0)
    tl.store(entries + item, tl.load(owners + source, used, other=-1), item < capacity)
    if tl.program_id(0) * BLOCK < cell_count:
        row, column = item // across % down, item % across
        first_cell = item + (_first_cell(_bin_of(row, level), level) - row) * across
        first_cell += _first_cell(_bin_of(column, level), level) - column
        # A binary search for the number of keys before this bin, and before the next.
        edge = tl.arange(0, 2)[None, :]
        bound = ((first_cell[:, None] + edge).to(tl.int64) << 32) - 2**31
        before, span = tl.zeros([BLOCK, 2], tl.int32), capacity + 1
        while span > 1:
            half = span // 2
            before += tl.where(tl.load(keys + before + half - 1) < bound, half, 0)
            span -= half
        tl.store(spans + 2 * item[:, None] + edge, before, item[:, None] < cell_count)


@triton.jit
def tile_span(
    spans: Pointer, tile: Tile, frame: Frame, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The start and end of the tile's entries."""
    row, column = tl.min(tile.row) // TILE.columns, tl.min(tile.column) // TILE.columns
    down, across = tl.cdiv(frame.height, TILE.columns), tl.cdiv(frame.width, TILE.columns)
    span = spans + 2 * ((tile.view * down + row) * across + column)
    return tl.load(span), tl.load(span + 1)


@triton.jit
def covering(
    cloud: Cloud, tile: Tile, entries: Pointer, left: tl.tensor, STEP: tl.constexpr
) -> tl.tensor:
    """For each pixel, bit i tells whether `entries[i * STEP]` covers it, for i below `left`."""
    bit = tl.arange(0, BATCH)
    index = tl.load(entries + bit * STEP, bit < left, other=0)
    disc = discs.project(load_point(cloud, tile.view, index, bit < left), cloud.frame)
    radius = tl.where(bit < left, disc.radius, 0.0)
    disc = Disc(disc.x[:, None], disc.y[:, None], radius[:, None], disc.depth[:, None])
    covered = discs.covers(disc, tile.row[None, :], tile.column[None, :])
    return tl.sum(tl.where(covered, 1 << bit[:, None], 0), 0)


@triton.jit
def pop_lowest(bits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The position of the lowest set bit, and the other bits."""
    lowest = bits & -bits
    exponent = lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 0xFF
    return exponent - 127, bits ^ lowest


@triton.jit
def depth_bound(
    bounds: Pointer, stride: tl.tensor, tile: Tile, frame: Frame, otherwise: tl.constexpr
) -> tl.tensor:
    """Each pixel's value in a map [1 or B, H, W] whose views are `stride` rows apart."""
    if bounds is None:
        return tl.full(tile.row.shape, otherwise, tl.float32)
    else:
        return tl.load(
            bounds + (tile.view * stride + tile.row) * frame.width + tile.column, tile.inside
        )
