"""For each tile of pixels, a list in depth order that holds all points that may cover it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from rastergrad.ops.blocks.bin_kernels import Cells, bin_boxes, store_box
from rastergrad.ops.blocks.tiles import Tile, Tiles, tiles_over
from rastergrad.ops.points.disc_kernels import Cloud, as_column, discs, load_point, own_discs
from rastergrad.ops.points.discs import Disc
from rastergrad.ops.runtime.launch import Pointer, blocks, exact_kernel

BLOCK = tl.constexpr(512)
# A tile tests this many entries at a time, and notes the results in the bits of an int32.
BATCH = tl.constexpr(32)
# Sorting this many entries costs little more than launching the sort.
_CHEAP_SORT = 1 << 21


class Bins(NamedTuple):
    entries: Pointer  # [N] int32 points, by bin and then from front to back
    spans: Pointer  # [B, cells down, cells across, 2] int32 start and end of the cell's bin


def warp_tiles(shape: Sequence[int]) -> Tiles:
    """For a kernel that walks bins, whose loops run to a tile's longest lane."""
    return tiles_over(shape, warps=1)


def bin_points(cloud: Cloud, tiles: Tiles) -> Bins:
    """The smallest bins are squares as wide as a tile."""
    clip, side, batch = cloud.clip, tiles.columns, cloud.clip.shape[0]
    down, across = blocks(tiles.height, side), blocks(tiles.width, side)
    cells, points = Cells(down, across, batch * down * across), batch * cloud.size
    boxes = clip.new_empty(batch, cloud.size, 4, dtype=torch.int16)
    depths = clip.new_empty(batch, cloud.size)
    _find_boxes(batch * blocks(cloud.size, BLOCK.value), boxes, depths, cloud, side)
    capacity = max(2 * points, min(4 * points, _CHEAP_SORT)) + cells.total
    bins = bin_boxes(boxes, depths, cells, capacity)
    return Bins(bins.entries, bins.spans.view(batch, down, across, 2))


@exact_kernel
def _find_boxes(boxes: Pointer, depths: Pointer, cloud: Cloud, SIDE: tl.constexpr) -> None:
    view, index, disc, box = own_discs(cloud, BLOCK)
    row, exists = view * cloud.size + index, index < cloud.size
    store_box(boxes, row, box, discs.has_pixels(box), exists, SIDE)
    tl.store(depths + row, disc.depth, exists)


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
