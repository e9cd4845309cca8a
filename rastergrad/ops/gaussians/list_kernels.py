"""Which Gaussians a tile blends.

Bins are larger than tiles, which keeps their sort short. So a bin is cut into 8×8 patches, which
are tiles unless the bins had to grow. Each patch has a bit for each entry of the list, which is set
if that ellipse reaches the patch. A tile walks the bits of its patch, 1,024 at a time.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.arrays import load_rows, unstack4
from rastergrad.ops.blocks.bin_kernels import Bins, Cells, bin_boxes, place_in_bin, store_box
from rastergrad.ops.blocks.bits import WORD, count_bits, nth_bit, transposed_bits
from rastergrad.ops.blocks.row_blocks import BLOCK, block_programs, own_block
from rastergrad.ops.formulas.binder import for_triton
from rastergrad.ops.gaussians import footprints
from rastergrad.ops.gaussians.footprints import Footprint
from rastergrad.ops.runtime.launch import Pointer, blocks, kernel

formulas = for_triton(footprints)

PATCHES = tl.constexpr(8)  # in a bin, each way
# The list has room for three entries for every two Gaussians, and so many for each cell.
PER_CELL = 1024
# A program ranks so many cells, among so many. A bound on those keeps the work linear.
_RANKED, _RIVALS = tl.constexpr(4), tl.constexpr(2048)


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
    entries: Pointer  # [32 · words] as in `Bins`
    reaches: Pointer  # [PATCHES², words] int32: for each patch, a bit for each entry
    level: Pointer
    words: int


class Pick(NamedTuple):
    """A tile's next Gaussians, one for each lane of a warp."""

    index: tl.tensor  # [32] within the view; -1 past the list's end
    after: tl.tensor  # [32] where the list goes on


def screen_of(batch: int, height: int, width: int, tile: int) -> Screen:
    down, across = blocks(height, PATCHES.value * tile), blocks(width, PATCHES.value * tile)
    return Screen(height, width, Cells(down, across, batch * down * across), tile)


def build_lists(splats: Splats, screen: Screen) -> tuple[Lists, Tensor]:
    """Also the cells' spans, as in `Bins`."""
    batch, count = splats.depths.shape
    boxes = splats.depths.new_empty(batch, count, 4, dtype=torch.int16)
    _find_boxes(block_programs(batch, count), boxes, splats, screen)
    room = 3 * batch * count // 2 + min(PER_CELL * screen.cells.total, 2**26)
    programs = min(room, count * screen.cells.total) // BLOCK.value + 1
    bins = bin_boxes(boxes, splats.depths, screen.cells, programs * BLOCK.value)
    words = programs * (BLOCK.value // WORD.value)
    lists = Lists(bins.entries, bins.entries.new_empty(PATCHES.value**2, words), bins.level, words)
    _mark_patches(programs, lists, bins, splats, screen, num_warps=8)
    return lists, bins.spans


def longest_first(spans: Tensor) -> Tensor:
    """The cells in the order in which to start them, so that no long list is left till last."""
    order = spans.new_empty(count := spans.shape[0])
    _rank_cells(blocks(count, _RANKED.value), order, spans, count)
    return order


@kernel
def _rank_cells(order: Pointer, spans: Pointer, count: int) -> None:
    """Each among its `_RIVALS`, by counting those that go before it."""
    start = tl.program_id(0) * _RANKED
    first = start // _RIVALS * _RIVALS
    cell, rival = start + tl.arange(0, _RANKED)[:, None], first + tl.arange(0, _RIVALS)[None, :]
    own, other = _length(spans, cell, count), _length(spans, rival, count)
    before = (other > own) | ((other == own) & (rival < cell))
    tl.store(order + first + tl.sum(before.to(tl.int32), 1, keep_dims=True), cell, cell < count)


@triton.jit
def _length(spans: Pointer, cell: tl.tensor, count: tl.tensor) -> tl.tensor:
    at, exists = spans + 2 * cell, cell < count
    return tl.load(at + 1, exists, other=0) - tl.load(at, exists, other=0)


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
    store_box(boxes, row, box, drawn & (nan_or_zero == 0), exists, PATCHES * screen.tile)


@triton.jit
def _reached_columns(
    footprint: Footprint, left: tl.tensor, top: tl.tensor, side: tl.tensor
) -> tl.tensor:
    """A bit for each patch of a row whose first pixel is at (`left`, `top`) from the centre."""
    least, greatest = formulas.span_between(footprint, top, top + (side - 1))
    first = tl.clamp(tl.ceil((least - left + 1) * (1 / side) - 1), 0.0, PATCHES).to(tl.int32)
    end = tl.clamp(tl.floor((greatest - left) * (1 / side) + 1), 0.0, PATCHES).to(tl.int32)
    return tl.maximum((1 << end) - (1 << first), 0).to(tl.uint32)


@kernel
def _mark_patches(lists: Lists, bins: Bins, splats: Splats, screen: Screen) -> None:
    cells, rows_in_word = screen.cells, WORD // PATCHES
    word = tl.program_id(0) * (BLOCK // WORD) + tl.arange(0, BLOCK // WORD)
    if tl.load(bins.keys + tl.program_id(0) * BLOCK) == cells.total:  # past the list's end
        every_patch = tl.arange(0, PATCHES * PATCHES).to(tl.int64)
        tl.store(lists.reaches + every_patch[:, None] * lists.words + word[None, :], 0)
        return
    entry = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(bins.keys + entry).to(tl.int32)
    used, view = key < cells.total, key // (cells.across * cells.down)
    index = tl.load(bins.entries + entry)
    x, y, footprint = load_splat(splats, view * splats.per_view + index, used)
    level = tl.load(bins.level)
    cell_x, cell_y = key % cells.across, key // cells.across % cells.down
    left = ((cell_x - place_in_bin(cell_x, level)) * (PATCHES * screen.tile) + 0.5) - x
    top = ((cell_y - place_in_bin(cell_y, level)) * (PATCHES * screen.tile) + 0.5) - y
    side = ((1 << level) * screen.tile).to(tl.float32)

    for first_row in range(0, PATCHES, rows_in_word):
        reached = tl.zeros([BLOCK], tl.uint32)
        for row in tl.static_range(WORD // PATCHES):
            columns = _reached_columns(footprint, left, top + (first_row + row) * side, side)
            reached |= columns << (row * PATCHES)
        by_patch = transposed_bits(tl.reshape(tl.where(used, reached, 0), [BLOCK // WORD, WORD]))
        patch = (tl.arange(0, WORD) + first_row * PATCHES).to(tl.int64)
        tl.store(lists.reaches + patch[None, :] * lists.words + word[:, None], by_patch)


@triton.jit
def reaches_of(lists: Lists, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """The row of `Lists.reaches` for the tile in this row and column of tiles."""
    level = tl.load(lists.level)
    row = (place_in_bin(row // PATCHES, level) * PATCHES + row % PATCHES) >> level
    column = (place_in_bin(column // PATCHES, level) * PATCHES + column % PATCHES) >> level
    return lists.reaches + (row * PATCHES + column).to(tl.int64) * lists.words


@triton.jit
def next_pick(lists: Lists, reaches: tl.tensor, position: tl.tensor, end: tl.tensor) -> Pick:
    """The first entries from `position` to `end` whose bits are set."""
    lane, found = tl.arange(0, WORD), 0
    entry = tl.zeros_like(lane) + end
    while (found < WORD) & (position < end):
        first = position // WORD
        words = tl.load(reaches + first + lane, (first + lane) * WORD < end, other=0).to(tl.uint32)
        passed = tl.where(lane == 0, position % WORD, 0)
        words = words >> passed << passed
        counts = count_bits(words)
        before = found + tl.cumsum(counts, 0) - counts
        word = tl.zeros_like(lane)  # each lane's, by a binary search
        for step in tl.static_range(4, -1, -1):
            later = word + (1 << step)
            word = tl.where(tl.gather(before, later, 0) <= lane, later, word)
        bit = nth_bit(tl.gather(words, word, 0), lane - tl.gather(before, word, 0))
        total = found + tl.sum(counts)
        entry = tl.where((lane >= found) & (lane < total), (first + word) * WORD + bit, entry)
        found, position = total, (first + WORD) * WORD
    index = tl.load(lists.entries + entry, entry < end, other=-1)
    return Pick(index, tl.minimum(entry + 1, end))
