"""How kernels lay their lanes over images, and move short vectors in and out of memory."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from rastergrad.ops.core.launch import Pointer, blocks, power_of_two

TILE_PIXELS = 128
TILE_WIDTH = 16


class Tile(NamedTuple):
    """One program's pixels, a lane each."""

    view: tl.tensor  # [] int64
    row: tl.tensor  # [N]
    column: tl.tensor  # [N]
    index: tl.tensor  # [N] int64, into the flattened [B, H, W]
    inside: tl.tensor  # [N] false past the image's edge


def tiling(batch: int, height: int, width: int, channels: int = 1) -> tuple[int, dict[str, Any]]:
    """The number of programs, and the constants for `pixel_tile`, with `channels` per pixel."""
    pixels = max(min(TILE_PIXELS, 2048 // power_of_two(channels)), 1)
    columns = pixels if height == 1 else min(TILE_WIDTH, pixels)
    programs = batch * blocks(height, pixels // columns) * blocks(width, columns)
    return programs, {"TILE": Tiling(pixels, columns), "num_warps": max(TILE_PIXELS // 32, 1)}


class Tiling(NamedTuple):
    pixels: int
    columns: int


@triton.jit
def pixel_tile(height: tl.tensor, width: tl.tensor, TILE: tl.constexpr) -> Tile:
    rows: tl.constexpr = TILE.pixels // TILE.columns
    across, down = tl.cdiv(width, TILE.columns), tl.cdiv(height, rows)
    band, lane = tl.program_id(0) // across, tl.arange(0, TILE.pixels)
    view = (band // down).to(tl.int64)
    row = band % down * rows + lane // TILE.columns
    column = tl.program_id(0) % across * TILE.columns + lane % TILE.columns
    index = view * height * width + (row * width + column)
    return Tile(view, row, column, index, (row < height) & (column < width))


@triton.jit
def any_lane(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32)) != 0


@triton.constexpr_function
def lanes_for(count: int) -> int:
    """The width of the block that holds rows of `count` values."""
    return 1 << max(count - 1, 0).bit_length()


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
def stack4(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """Four [N] as [N, 4], which moves as one 16-byte access."""
    return tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), [a.shape[0], 4])


@triton.jit
def unstack4(rows: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    even, odd = tl.split(tl.reshape(rows, [rows.shape[0], 2, 2]))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    return a, b, c, d
