"""Mip pyramids on CUDA.

A program owns a square of the finest level of a stage, and all that lies above it in the stage, so
one launch makes up to six levels. That holds while sides halve exactly, or the square is the whole
level; any other halving reads across squares, and is a stage of its own.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.core.binder import for_triton
from rastergrad.ops.core.launch import Pointer, blocks, empty_if, kernel, power_of_two
from rastergrad.ops.core.op import Tensors
from rastergrad.ops.core.tiles import lanes_for, load_rows, store_rows
from rastergrad.ops.sampling import filters as filter_formulas
from rastergrad.ops.sampling.pyramid import (
    Options,
    Sizes,
    level_offsets,
    level_sizes,
    padded_channels,
    sizes_of,
)

filters = for_triton(filter_formulas)

_SIDE_BITS, _SIDE = 6, 64
SIDE_BITS, SIDE = tl.constexpr(_SIDE_BITS), tl.constexpr(_SIDE)


class Stage(NamedTuple):
    finest: int
    halvings: int
    given: bool  # the finest level comes from the caller


@lru_cache(maxsize=256)
def _plan(given_sizes: Sizes, count: int) -> tuple[Sizes, list[int], list[Stage]]:
    """Every level's size and first texel, and the stages."""
    sizes = level_sizes(given_sizes, count)
    finest, given, exact = len(given_sizes) - 1, True, True
    stages = [Stage(level, 0, True) for level in range(finest)]
    for level in range(finest, count - 1):
        was_exact, exact = exact, all(side == 1 or side % 2 == 0 for side in sizes[level])
        fits = was_exact and exact and level - finest < _SIDE_BITS
        if not fits and max(sizes[finest]) > _SIDE:
            stages.append(Stage(finest, level - finest, given))
            finest, given = level, False
    return sizes, level_offsets(sizes), [*stages, Stage(finest, count - 1 - finest, given)]


def _constants(channels: int, warps: int) -> dict[str, Any]:
    padded = padded_channels(channels)
    block = max(512 * warps // power_of_two(max(padded, 4)), 1)  # 16 values for each lane
    return {"CHANNELS": channels, "PADDED": padded, "BLOCK": block, "num_warps": warps}


def _squares(size: tuple[int, int]) -> int:
    return blocks(size[0], _SIDE) * blocks(size[1], _SIDE)


def forward(options: Options, *given: Tensor) -> Tensors:
    sizes, offsets, stages = _plan(sizes_of(given), int(options.levels))
    batch, _, _, channels = given[0].shape
    constants = _constants(int(channels), warps=8)
    texels = given[0].new_empty(batch, offsets[-1], constants["PADDED"], dtype=torch.float32)
    table = given[0].new_empty(len(sizes), 4, dtype=torch.int32)
    for finest, halvings, is_given in stages:
        _build(
            batch * _squares(sizes[finest]),
            *(texels, table, given[finest] if is_given else None),
            *(offsets[-1], finest, halvings, offsets[finest], *sizes[finest]),
            **constants,
        )
    return texels, table


def backward(
    options: Options,
    needed: Sequence[bool],
    given: Sequence[Tensor],
    kept: Sequence[Tensor],
    grads: Sequence[Tensor],
) -> Tensors:
    sizes, offsets, stages = _plan(sizes_of(given), int(options.levels))
    (batch, _, _, channels), grad_texels = given[0].shape, grads[0]
    constants, first_derived = _constants(int(channels), warps=4), offsets[len(given)]
    # Each derived level's own gradient plus that of the levels above it.
    totals = grad_texels.new_empty(batch, offsets[-1] - first_derived, constants["PADDED"])
    results = [empty_if(need, level) for need, level in zip(needed, given, strict=True)]
    for finest, halvings, _ in reversed(stages):
        source = min(finest, len(given) - 1)
        last = len(sizes) - 1 if source == len(given) - 1 else source
        # A stage shares its coarsest level with the next, which has already summed it.
        coarsest = last if finest + halvings == last else finest + halvings - 1
        if needed[source] and coarsest >= finest:
            _fold(
                batch * _squares(sizes[finest]),
                *(totals, results[source] if finest == source else None, grad_texels, kept[0]),
                *(offsets[-1], first_derived, finest, coarsest, last),
                **constants,
            )
    return results


class Level(NamedTuple):
    first: tl.tensor  # texel
    height: tl.tensor
    width: tl.tensor


@triton.jit
def load_level(table: Pointer, level: tl.tensor) -> Level:
    row = table + level * 4
    return Level(tl.load(row), tl.load(row + 1), tl.load(row + 2))


class Square(NamedTuple):
    view: tl.tensor
    row: tl.tensor
    column: tl.tensor


@triton.jit
def _own_square(finest: Level) -> Square:
    across, down = tl.cdiv(finest.width, SIDE), tl.cdiv(finest.height, SIDE)
    band = tl.program_id(0) // across
    return Square((band // down).to(tl.int64), band % down, tl.program_id(0) % across)


@triton.jit
def _side(side_bits: tl.tensor) -> tl.tensor:
    return tl.full([], 1, tl.int32) << side_bits


@triton.jit
def _texel_count(square: Square, level: Level, side_bits: tl.tensor) -> tl.tensor:
    """The texels in those rows of the square that exist."""
    side = _side(side_bits)
    return tl.minimum(side, level.height - square.row * side) * side


@triton.jit
def _texels(
    square: Square, level: Level, side_bits: tl.tensor, start: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Row, column and mask of a block of the square's texels, in a level with such sides."""
    number = start + tl.arange(0, BLOCK)
    row = (square.row << side_bits) + (number >> side_bits)
    column = (square.column << side_bits) + (number & (_side(side_bits) - 1))
    return row, column, (number < _texel_count(square, level, side_bits)) & (column < level.width)


@triton.jit
def _share(
    fine: tl.tensor, coarse: tl.tensor, fine_size: tl.tensor, coarse_size: tl.tensor
) -> tl.tensor:
    return filters.area_share(fine, coarse, fine_size, coarse_size) * (1.0 / fine_size)


@triton.jit
def _halves_exactly(fine: Level) -> tl.tensor:
    return (fine.height | fine.width) % 2 == 0


@triton.jit
def _average_below(
    texels: Pointer,
    fine: Level,
    coarse: Level,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    PADDED: tl.constexpr,
) -> tl.tensor:
    """Coarse texels, from the 2×2 fine ones that they cover, or 3×3 if a side is odd."""
    mean = tl.zeros([row.shape[0], lanes_for(PADDED)], tl.float32)
    corner = fine.first + 2 * row * fine.width + 2 * column
    if _halves_exactly(fine):
        for k in tl.static_range(4):
            mean += 0.25 * load_rows(texels, corner + k // 2 * fine.width + k % 2, inside, PADDED)
    else:
        for i in range(3):
            for j in tl.static_range(3):
                share = _share(2 * row + i, row, fine.height, coarse.height)
                share *= _share(2 * column + j, column, fine.width, coarse.width)
                texel = corner + i * fine.width + j
                mean += share[:, None] * load_rows(texels, texel, inside & (share > 0), PADDED)
    return mean


@triton.jit
def _gather_above(
    grads: Pointer,
    fine: Level,
    coarse: Level,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    PADDED: tl.constexpr,
) -> tl.tensor:
    """The transpose of `_average_below`, for fine texels."""
    total = tl.zeros([row.shape[0], lanes_for(PADDED)], tl.float32)
    parent = coarse.first + row // 2 * coarse.width + column // 2
    if _halves_exactly(fine):
        total = 0.25 * load_rows(grads, parent, inside, PADDED)
    else:
        for i in range(2):
            for j in tl.static_range(2):
                share = _share(row, row // 2 - i, fine.height, coarse.height)
                share *= _share(column, column // 2 - j, fine.width, coarse.width)
                texel = parent - i * coarse.width - j
                total += share[:, None] * load_rows(grads, texel, inside & (share > 0), PADDED)
    return total


@triton.jit
def _record(table: Pointer, index: tl.tensor, level: Level) -> None:
    if tl.program_id(0) == 0:
        field = tl.arange(0, 4)
        size = tl.where(field == 1, level.height, tl.where(field == 2, level.width, 0))
        tl.store(table + index * 4 + field, tl.where(field == 0, level.first, size))


@kernel
def _build(
    texels: Pointer,
    table: Pointer,
    source: Pointer,
    texel_count: tl.int32,
    finest: tl.int32,
    halvings: tl.int32,
    first_texel: tl.int32,
    height: tl.int32,
    width: tl.int32,
    CHANNELS: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    fine = Level(first_texel, height, width)
    square = _own_square(fine)
    base = square.view * texel_count
    if source is not None:
        _record(table, finest, fine)
        for start in range(0, _texel_count(square, fine, SIDE_BITS), BLOCK):
            row, column, inside = _texels(square, fine, SIDE_BITS, start, BLOCK)
            texel = row * width + column
            values = load_rows(source, square.view * height * width + texel, inside, CHANNELS)
            store_rows(texels, base + fine.first + texel, values, inside, PADDED)
    for halving in range(1, halvings + 1):
        tl.debug_barrier()  # the finer level was written by other lanes
        coarse = Level(
            fine.first + fine.height * fine.width,
            tl.maximum(fine.height // 2, 1),
            tl.maximum(fine.width // 2, 1),
        )
        _record(table, finest + halving, coarse)
        for start in range(0, _texel_count(square, coarse, SIDE_BITS - halving), BLOCK):
            row, column, inside = _texels(square, coarse, SIDE_BITS - halving, start, BLOCK)
            mean = _average_below(texels + base * PADDED, fine, coarse, row, column, inside, PADDED)
            texel = coarse.first + row * coarse.width + column
            store_rows(texels, base + texel, mean, inside, PADDED)
        fine = coarse


@kernel
def _fold(
    totals: Pointer,  # like `grad_texels`, but from `first_derived` on
    grad_source: Pointer,
    grad_texels: Pointer,
    table: Pointer,
    texel_count: tl.int32,
    first_derived: tl.int32,
    finest: tl.int32,
    coarsest: tl.int32,
    last: tl.int32,  # the level that nothing was averaged from
    CHANNELS: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    square = _own_square(load_level(table, finest))
    base = square.view * texel_count
    totals_base = square.view * (texel_count - first_derived) - first_derived
    for index in range(coarsest, finest - 1, -1):
        tl.debug_barrier()  # the coarser level was written by other lanes
        fine, coarse = load_level(table, index), load_level(table, tl.minimum(index + 1, last))
        side_bits = SIDE_BITS - (index - finest)
        for start in range(0, _texel_count(square, fine, side_bits), BLOCK):
            row, column, inside = _texels(square, fine, side_bits, start, BLOCK)
            texel = row * fine.width + column
            total = load_rows(grad_texels, base + fine.first + texel, inside, PADDED)
            if index < last:
                above = totals + totals_base * PADDED
                total += _gather_above(above, fine, coarse, row, column, inside, PADDED)
            if fine.first >= first_derived:
                store_rows(totals, totals_base + fine.first + texel, total, inside, PADDED)
            elif grad_source is not None:
                texel_in_batch = square.view * fine.height * fine.width + texel
                store_rows(grad_source, texel_in_batch, total, inside, CHANNELS)
