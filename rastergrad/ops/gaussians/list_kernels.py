"""Which Gaussians a tile blends.

Bins are larger than tiles, which keeps their sort short. So a bin is cut into at most 8×8 patches,
and each entry has a bit for each patch that its ellipse reaches. A tile walks its bin's list, and
picks out the entries with its bit.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from rastergrad.ops.blocks.arrays import load_rows, unstack4
from rastergrad.ops.blocks.bin_kernels import Bins, Cells, bin_boxes, place_in_bin, store_box
from rastergrad.ops.blocks.row_blocks import BLOCK, block_programs, own_block, own_rows
from rastergrad.ops.formulas.binder import for_triton
from rastergrad.ops.gaussians import footprints as footprint_formulas
from rastergrad.ops.gaussians.footprints import Footprint
from rastergrad.ops.runtime.launch import Pointer, blocks, kernel

formulas = for_triton(footprint_formulas)

PATCHES = tl.constexpr(8)  # each way, at most
CELL = tl.constexpr(2)  # tiles each way
# The list has room for so many entries for each Gaussian and each cell.
PER_GAUSSIAN, PER_CELL = 2, 128


class Splats(NamedTuple):
    centers: Pointer  # [B, N, 2]
    footprints: Pointer  # [B, N, 4]
    depths: Pointer  # [B, N]
    features: Pointer  # [B or 1, N, C]
    per_view: int
    feature_stride: int
    channels: tl.constexpr


class Screen(NamedTuple):
    height: int
    width: int
    cells: Cells
    tile: tl.constexpr  # its side, in pixels


class Lists(NamedTuple):
    entries: Pointer  # [capacity] as in `Bins`
    patches: Pointer  # [PATCHES, capacity] uint8: for each row of patches, a bit for each column
    level: Pointer
    capacity: int


def screen_of(batch: int, height: int, width: int, tile: int) -> Screen:
    down, across = blocks(height, CELL.value * tile), blocks(width, CELL.value * tile)
    return Screen(height, width, Cells(down, across, batch * down * across), tile)


def build_lists(splats: Splats, screen: Screen) -> tuple[Lists, torch.Tensor]:
    """Also the cells' spans, as in `Bins`."""
    batch, count = splats.depths.shape
    boxes = splats.depths.new_empty(batch, count, 4, dtype=torch.int16)
    _find_boxes(block_programs(batch, count), boxes, splats, screen)
    capacity = PER_GAUSSIAN * batch * count + min(PER_CELL * screen.cells.total, 2**26) + 1
    bins = bin_boxes(boxes, splats.depths, screen.cells, capacity)
    patches = boxes.new_zeros(PATCHES.value, capacity, dtype=torch.uint8)
    _mark_patches(blocks(capacity, BLOCK.value), patches, capacity, bins, splats, screen)
    return Lists(bins.entries, patches, bins.level, capacity), bins.spans


@triton.jit
def load_splat(
    splats: Splats, row: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor, Footprint]:
    """The centre's x and y, and the footprint; zeros where masked."""
    x, y = tl.split(load_rows(splats.centers, row, mask, 2))
    return x, y, Footprint(*unstack4(load_rows(splats.footprints, row, mask, 4)))


@kernel
def _find_boxes(boxes: Pointer, splats: Splats, screen: Screen) -> None:
    view, index, row, exists = own_block(splats.per_view)
    x, y, footprint = load_splat(splats, row, exists)
    box = formulas.pixel_box(footprint, x, y, screen.height, screen.width)
    drawn = exists & (box.top < box.bottom) & (box.left < box.right)
    nan_or_zero = tl.load(splats.depths + row, drawn, other=0.0) * 0
    features = splats.features + (view * splats.feature_stride + index) * splats.channels
    for channel in range(splats.channels):
        nan_or_zero += tl.load(features + channel, drawn, other=0.0).to(tl.float32) * 0
    store_box(boxes, row, box, drawn & (nan_or_zero == 0), exists, CELL * screen.tile)


@triton.jit
def _patch_tiles(level: tl.tensor) -> tl.tensor:
    """The side of a patch, in tiles."""
    return tl.maximum((1 << level) * CELL // PATCHES, 1)


@kernel
def _mark_patches(
    patches: Pointer, capacity: int, bins: Bins, splats: Splats, screen: Screen
) -> None:
    cells = screen.cells
    if tl.load(bins.keys + tl.program_id(0) * BLOCK) < cells.total:
        entry, exists = own_rows(capacity)
        key = tl.load(bins.keys + entry, exists, other=0).to(tl.int32)
        used = exists & (key < cells.total)
        view, index = key // (cells.across * cells.down), tl.load(bins.entries + entry, used, 0)
        x, y, footprint = load_splat(splats, view * splats.per_view + index, used)
        level = tl.load(bins.level)
        cell_x, cell_y = key % cells.across, key // cells.across % cells.down
        # The centre of the bin's first pixel, from that of the Gaussian.
        corner_x = ((cell_x - place_in_bin(cell_x, level)) * (CELL * screen.tile) + 0.5) - x
        corner_y = ((cell_y - place_in_bin(cell_y, level)) * (CELL * screen.tile) + 0.5) - y
        side = _patch_tiles(level) * screen.tile
        for row in range(tl.minimum((1 << level) * CELL, PATCHES)):
            top = corner_y + row * side
            left, right = formulas.span_between(footprint, top, top + (side - 1))
            first = tl.clamp(tl.ceil((left - corner_x + 1) / side - 1), 0.0, PATCHES).to(tl.int32)
            end = tl.clamp(tl.floor((right - corner_x) / side + 1), 0.0, PATCHES).to(tl.int32)
            bits = tl.maximum((1 << end) - (1 << first), 0)
            tl.store(patches + tl.cast(row, tl.int64) * capacity + entry, bits, used)


@triton.jit
def patch_of(lists: Lists, row: tl.tensor, column: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For the tile in this row and column of tiles: its row of `Lists.patches`, and its bit."""
    level = tl.load(lists.level)
    row = place_in_bin(row // CELL, level) * CELL + row % CELL
    column = place_in_bin(column // CELL, level) * CELL + column % CELL
    patches = lists.patches + (row // _patch_tiles(level)).to(tl.int64) * lists.capacity
    return patches, column // _patch_tiles(level)


@triton.jit
def next_group(
    lists: Lists,
    patch: tl.tuple,
    position: tl.tensor,
    end: tl.tensor,
    GROUP: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile's next Gaussians [GROUP], which of them exist, and the position after them.

    The list is searched `WINDOW` entries at a time, until the group is full.
    """
    patches, bit = patch
    slot, start, found = tl.arange(0, GROUP), position, 0
    skipped = tl.zeros_like(slot)  # the entries before each slot's
    while (found < GROUP) & (position < end):
        entry = position + tl.arange(0, WINDOW)
        reaches = (tl.load(patches + entry, entry < end, other=0).to(tl.int32) >> bit) & 1
        rank = found + tl.cumsum(reaches, 0)
        skipped += tl.sum((rank[None, :] <= slot[:, None]).to(tl.int32), 1)
        position += tl.sum((rank <= GROUP).to(tl.int32))
        found = tl.max(rank)
    index = tl.load(lists.entries + start + skipped, slot < found, other=0)
    return index, slot < found, tl.minimum(position, end)
