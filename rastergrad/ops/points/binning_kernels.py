"""For each tile of pixels, a list in depth order that holds all points that may cover it.

Each point is entered in every square bin that its box touches, and one sort orders the entries by
bin and depth. The list has room for a few entries per point. Bins are the smallest, by powers of
two, whose entries fit, as those of a single bin for the whole image always do. So nothing can
overflow and nothing is read on the host, and bins are large only where many points are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from rastergrad.ops.blocks.tiles import Tile, Tiles, tiles_over
from rastergrad.ops.points.disc_kernels import (
    UNUSED,
    Cloud,
    as_column,
    depth_rank,
    discs,
    load_point,
    own_discs,
)
from rastergrad.ops.points.discs import Box, Disc
from rastergrad.ops.runtime.launch import Pointer, blocks, exact_kernel, kernel

BLOCK = tl.constexpr(512)
# Enough doublings of a cell for the largest image.
LEVELS = tl.constexpr(16)
# A tile tests this many entries at a time, and notes the results in the bits of an int32.
BATCH = tl.constexpr(32)
# Sorting this many entries costs little more than launching the sort.
_CHEAP_SORT = 1 << 21


class Bins(NamedTuple):
    entries: Pointer  # [N] int32 points, by bin and then from front to back
    spans: Pointer  # [B, cells down, cells across, 2] int32 start and end of the cell's bin


class Cells(NamedTuple):
    """The smallest bins: squares as wide as a tile."""

    side: tl.constexpr
    down: int
    across: int
    total: int  # in all views


class Entries(NamedTuple):
    """The list before it is sorted."""

    keys: Pointer  # [capacity] the bin's first cell, then the depth
    points: Pointer  # [capacity]
    totals: Pointer  # [LEVELS, blocks] the entries of each block of points and all before it
    blocks: tl.int32
    capacity: int


def warp_tiles(shape: Sequence[int]) -> Tiles:
    """For a kernel that walks bins, whose loops run to a tile's longest lane."""
    return tiles_over(shape, warps=1)


def bin_points(cloud: Cloud, tiles: Tiles) -> Bins:
    clip, side, batch = cloud.clip, tiles.columns, cloud.clip.shape[0]
    down, across = blocks(tiles.height, side), blocks(tiles.width, side)
    cells, points = Cells(side, down, across, batch * down * across), batch * cloud.size
    if points == 0:
        spans = clip.new_zeros(batch, down, across, 2, dtype=torch.int32)
        return Bins(spans.new_empty(0), spans)
    capacity = max(2 * points, min(4 * points, _CHEAP_SORT)) + cells.total
    programs = batch * blocks(cloud.size, BLOCK.value)

    totals = clip.new_empty(LEVELS.value, programs, dtype=torch.int64)
    _count_entries(programs, totals, cloud, side)
    totals.cumsum_(1)
    keys, owners = totals.new_empty(capacity), totals.new_empty(capacity, dtype=torch.int32)
    entries = Entries(keys, owners, totals, programs, capacity)
    _write_entries(programs, entries, cloud, cells)
    keys, order = keys.sort(stable=True)  # which leaves equal depths in the order of the points
    bins = Bins(torch.empty_like(owners), owners.new_empty(batch, down, across, 2))
    _finish_bins(blocks(capacity, BLOCK.value), bins, keys, order, entries, cells)
    return bins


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
def _entries_up_to(entries: Entries, level: tl.tensor, block: tl.tensor) -> tl.tensor:
    return tl.load(entries.totals + level.to(tl.int64) * entries.blocks + block)


@triton.jit
def _chosen_level(entries: Entries) -> tuple[tl.tensor, tl.tensor]:
    """How often the cell must be doubled for all entries to fit, and how many there are then."""
    levels = tl.arange(0, LEVELS)
    fits = _entries_up_to(entries, levels, entries.blocks - 1) <= entries.capacity
    level = tl.min(tl.where(fits, levels, LEVELS))
    return level, _entries_up_to(entries, level, entries.blocks - 1)


@exact_kernel
def _count_entries(totals: Pointer, cloud: Cloud, SIDE: tl.constexpr) -> None:
    _, _, _, box = own_discs(cloud, BLOCK)
    top, bottom, left, right = _in_cells(box, SIDE)
    cells = Box(top[:, None], bottom[:, None], left[:, None], right[:, None])
    level = tl.arange(0, LEVELS)
    touched, _ = _bins_touched(cells, discs.has_pixels(box)[:, None], level[None, :])
    total = tl.sum(touched.to(tl.int64), 0)
    tl.store(totals + level.to(tl.int64) * tl.num_programs(0) + tl.program_id(0), total)


@exact_kernel
def _write_entries(entries: Entries, cloud: Cloud, cells: Cells) -> None:
    view, index, disc, box = own_discs(cloud, BLOCK)
    block, extent = tl.program_id(0).to(tl.int64), _in_cells(box, cells.side)
    level, used = _chosen_level(entries)
    touched, across = _bins_touched(extent, discs.has_pixels(box), level)
    start = _entries_up_to(entries, level, block) - tl.cumsum(touched, 0, reverse=True)
    for step in range(tl.max(touched)):
        row = _first_cell(_bin_of(extent.top, level) + step // across, level)
        column = _first_cell(_bin_of(extent.left, level) + step % across, level)
        cell = (view * cells.down + row) * cells.across + column
        tl.store(entries.keys + start + step, (cell << 32) + depth_rank(disc.depth), step < touched)
        tl.store(entries.points + start + step, index, step < touched)
    for first in range(used + block * BLOCK, entries.capacity, entries.blocks.to(tl.int64) * BLOCK):
        spare = first + tl.arange(0, BLOCK)
        tl.store(entries.keys + spare, UNUSED, spare < entries.capacity)


@kernel
def _finish_bins(
    bins: Bins, sorted_keys: Pointer, order: Pointer, entries: Entries, cells: Cells
) -> None:
    item = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    level, used = _chosen_level(entries)
    source = tl.load(order + item, item < used, other=0)
    point = tl.load(entries.points + source, item < used, other=-1)
    tl.store(bins.entries + item, point, item < entries.capacity)
    if tl.program_id(0) * BLOCK < cells.total:
        row, column = item // cells.across % cells.down, item % cells.across
        first_cell = item + (_first_cell(_bin_of(row, level), level) - row) * cells.across
        first_cell += _first_cell(_bin_of(column, level), level) - column
        # A binary search for the number of keys before this bin, and before the next.
        edge = tl.arange(0, 2)[None, :]
        bound = ((first_cell[:, None] + edge).to(tl.int64) << 32) - 2**31
        before, span = tl.zeros([BLOCK, 2], tl.int32), entries.capacity + 1
        while span > 1:
            half = span // 2
            before += tl.where(tl.load(sorted_keys + before + half - 1) < bound, half, 0)
            span -= half
        tl.store(bins.spans + 2 * item[:, None] + edge, before, item[:, None] < cells.total)


@triton.jit
def tile_span(bins: Bins, tile: Tile, SIDE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The start and end of the tile's entries."""
    row, column = tl.min(tile.row) // SIDE, tl.min(tile.column) // SIDE
    down, across = tl.cdiv(tile.height, SIDE), tl.cdiv(tile.width, SIDE)
    span = bins.spans + 2 * ((tile.view * down + row) * across + column)
    return tl.load(span), tl.load(span + 1)


@triton.jit
def covering(
    cloud: Cloud, tile: Tile, entries: Pointer, left: tl.tensor, STEP: tl.constexpr
) -> tl.tensor:
    """For each pixel, bit i tells whether `entries[i * STEP]` covers it, for i below `left`."""
    bit = tl.arange(0, BATCH)
    index = tl.load(entries + bit * STEP, bit < left, other=0)
    disc = discs.project(load_point(cloud, tile.view, index, bit < left), cloud.frame)
    disc = Disc(disc.x, disc.y, tl.where(bit < left, disc.radius, 0.0), disc.depth)
    covered = discs.covers(as_column(disc), tile.row[None, :], tile.column[None, :])
    return tl.sum(tl.where(covered, 1 << bit[:, None], 0), 0)


@triton.jit
def pop_lowest(bits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The position of the lowest set bit, and the other bits."""
    lowest = bits & -bits
    exponent = lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 0xFF
    return exponent - 127, bits ^ lowest
