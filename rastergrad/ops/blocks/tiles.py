"""How kernels lay their lanes over images, and move short vectors in and out of memory."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from rastergrad.ops.formulas.varying import Varying
from rastergrad.ops.runtime.launch import Pointer, blocks, power_of_two

# Each of a tile's two warps covers 8×4 pixels.
TILE_PIXELS = 64
TILE_WIDTH = 8

# The width of the block that holds rows of so many values.
lanes_for = triton.constexpr_function(power_of_two)


class Tile(NamedTuple):
    """One program's pixels, a lane each."""

    view: tl.tensor  # [] int64
    row: tl.tensor  # [N]
    column: tl.tensor  # [N]
    index: tl.tensor  # [N] int64, into the flattened [B, H, W]
    inside: tl.tensor  # [N] false past the image's edge
    height: tl.tensor  # [] of the image
    width: tl.tensor


class Tiles(NamedTuple):
    """A kernel's grid: a program for each tile of a batch of images."""

    programs: int
    warps: tl.constexpr
    height: int  # of an image
    width: int
    pixels: tl.constexpr  # of a tile
    columns: tl.constexpr


def tiles_over(shape: Sequence[int], channels: int = 1, per_lane: int = 1, warps: int = 2) -> Tiles:
    """For images of the `shape` [B, H, W, ...].

    Many `channels` make tiles smaller. A kernel that does little but wait for memory is faster with
    several pixels `per_lane`, and one whose loops run to the tile's longest lane with one warp.
    """
    (batch, height, width, *_), lanes = shape, power_of_two(channels)
    pixels = max(min(TILE_PIXELS * per_lane * warps // 2, 16 * TILE_PIXELS // lanes), 8)
    columns = pixels if height == 1 else min(TILE_WIDTH * per_lane, pixels)
    programs = batch * blocks(height, pixels // columns) * blocks(width, columns)
    warps = warps if lanes <= 16 else 2 if lanes <= 256 else 8
    return Tiles(programs, warps, height, width, pixels, columns)


@triton.jit
def own_tile(tiles: Tiles) -> Tile:
    rows: tl.constexpr = tiles.pixels // tiles.columns
    height, width = tiles.height, tiles.width
    across, down = tl.cdiv(width, tiles.columns), tl.cdiv(height, rows)
    band, lane = tl.program_id(0) // across, tl.arange(0, tiles.pixels)
    view = (band // down).to(tl.int64)
    row = band % down * rows + lane // tiles.columns
    column = tl.program_id(0) % across * tiles.columns + lane % tiles.columns
    index = (view * height + row) * width + column
    return Tile(view, row, column, index, (row < height) & (column < width), height, width)


@triton.jit
def any_lane(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32)) != 0


@triton.jit
def row_offsets(
    index: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Offsets and mask [N, lanes_for(COUNT)] of the rows `index` [N] of a [*, COUNT] array."""
    lane = tl.arange(0, lanes_for(COUNT))[None, :]
    offsets = index.to(tl.int64)[:, None] * COUNT + lane
    if lanes_for(COUNT) == COUNT:
        return offsets, tl.broadcast_to(mask[:, None], offsets.shape)
    else:
        return offsets, mask[:, None] & (lane < COUNT)


@triton.jit
def load_rows(array: Pointer, index: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Rows of a [*, COUNT] array in float32, zero where masked and in the lanes past COUNT."""
    offsets, mask = row_offsets(index, mask, COUNT)
    return tl.load(array + offsets, mask, other=0.0).to(tl.float32)


@triton.jit
def store_rows(
    array: Pointer, index: tl.tensor, values: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr
) -> None:
    offsets, mask = row_offsets(index, mask, COUNT)
    tl.store(array + offsets, values, mask)


@triton.jit
def _plane_offsets(tile: Tile, mask: tl.tensor, COUNT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    lane = tl.arange(0, lanes_for(COUNT))[None, :]
    planes = (tile.view * (COUNT - 1) + lane) * tile.height * tile.width
    return tile.index[:, None] + planes, mask[:, None] & (lane < COUNT)


@triton.jit
def load_planes(array: Pointer, tile: Tile, mask: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """As `load_rows`, for the tile's pixels of a [B, COUNT, H, W] array."""
    offsets, mask = _plane_offsets(tile, mask, COUNT)
    return tl.load(array + offsets, mask, other=0.0).to(tl.float32)


@triton.jit
def store_planes(array: Pointer, tile: Tile, values: tl.tensor, COUNT: tl.constexpr) -> None:
    offsets, mask = _plane_offsets(tile, tile.inside, COUNT)
    tl.store(array + offsets, values, mask)


@triton.jit
def load_image(
    image: Pointer, tile: Tile, mask: tl.tensor, CHANNELS: tl.constexpr, PLANAR: tl.constexpr
) -> tl.tensor:
    if PLANAR:
        return load_planes(image, tile, mask, CHANNELS)
    else:
        return load_rows(image, tile.index, mask, CHANNELS)


@triton.jit
def store_image(
    image: Pointer, tile: Tile, values: tl.tensor, CHANNELS: tl.constexpr, PLANAR: tl.constexpr
) -> None:
    if PLANAR:
        store_planes(image, tile, values, CHANNELS)
    else:
        store_rows(image, tile.index, values, tile.inside, CHANNELS)


@triton.jit
def load_or(array: Pointer, index: tl.tensor, mask: tl.tensor, other: tl.tensor) -> tl.tensor:
    """`array[index]`, or `other` where masked or if there is no array."""
    if array is None:
        return tl.zeros(index.shape, tl.float32) + other
    else:
        return tl.load(array + index, mask, other=other)


@triton.jit
def stack4(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """Four [N] as [N, 4], which moves as one 16-byte access."""
    return tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), [a.shape[0], 4])


@triton.jit
def unstack4(rows: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    even, odd = tl.split(tl.reshape(rows, [rows.shape[0], 2, 2]))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    return a, b, c, d


@triton.jit
def load_pair(
    values: Pointer, derivatives: Pointer, tile: Tile, mask: tl.tensor, CHANNELS: tl.constexpr
) -> tuple[Varying, Varying]:
    """Two quantities from [B, H, W, CHANNELS] and [B, H, W, 2, 2]; zeros for a missing array."""
    zero = tl.zeros(mask.shape, tl.float32)
    a, b, a_dx, a_dy, b_dx, b_dy = zero, zero, zero, zero, zero, zero
    if values is not None:
        a, b = tl.split(load_rows(values, tile.index * (CHANNELS // 2), mask, 2))
    if derivatives is not None:
        a_dx, a_dy, b_dx, b_dy = unstack4(load_rows(derivatives, tile.index, mask, 4))
    return Varying(a, a_dx, a_dy), Varying(b, b_dx, b_dy)


@triton.jit
def store_pair(
    values: Pointer,
    derivatives: Pointer,
    tile: Tile,
    a: Varying,
    b: Varying,
    CHANNELS: tl.constexpr,
) -> None:
    """The reverse of `load_pair`. With four channels, the last two get zeros."""
    if values is not None:
        zero = tl.zeros_like(a.value)
        rows = tl.join(a.value, b.value) if CHANNELS == 2 else stack4(a.value, b.value, zero, zero)
        store_rows(values, tile.index, rows, tile.inside, CHANNELS)
    if derivatives is not None:
        store_rows(derivatives, tile.index, stack4(a.dx, a.dy, b.dx, b.dy), tile.inside, 4)


@triton.jit
def neighbours(tile: Tile, side: tl.tensor) -> tuple[Tile, tl.tensor, tl.tensor]:
    """The tile one pixel right, left, down or up for `side` 0 to 3, and that step's x and y."""
    sign = 1 - 2 * (side % 2)
    right, down = tl.where(side < 2, sign, 0), tl.where(side < 2, 0, sign)
    row, column = tile.row + down, tile.column + right
    inside = tile.inside & (row >= 0) & (row < tile.height) & (column >= 0) & (column < tile.width)
    index = tile.index + (down * tile.width + right)
    return Tile(tile.view, row, column, index, inside, tile.height, tile.width), right, down
