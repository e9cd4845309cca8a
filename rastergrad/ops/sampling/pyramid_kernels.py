"""Mip pyramids on CUDA.

A program owns a square of the finest level of a stage, and all that lies above it in the stage, so
one launch makes up to six levels. That holds while sides halve exactly, or the square is the whole
level; any other halving reads across squares, and is a stage of its own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.core.binder import for_triton
from rastergrad.ops.core.launch import Pointer, blocks, kernel, power_of_two
from rastergrad.ops.core.op import Tensors
from rastergrad.ops.core.tiles import lanes_for, load_rows, store_rows
from rastergrad.ops.sampling import filters as filter_formulas
from rastergrad.ops.sampling.pyramid import Options, level_offsets, level_sizes, padded_channels

filters = for_triton(filter_formulas)

SIDE_BITS = tl.constexpr(6)
SIDE = tl.constexpr(64)


class Stage(NamedTuple):
    finest: int
    halvings: int
    given: bool  # the finest level comes from the caller


def _plan(sizes: Sequence[tuple[int, int]], given_count: int) -> list[Stage]:
    stages = [Stage(level, 0, True) for level in range(given_count)]
    sealed = False
    for level in range(given_count - 1, len(sizes) - 1):
        exact = all(side == 1 or side % 2 == 0 for side in sizes[level])
        stage = stages[-1]
        whole = max(sizes[stage.finest]) <= SIDE.value
        if whole or (exact and not sealed and stage.halvings < SIDE_BITS.value):
            stages[-1] = stage._replace(halvings=stage.halvings + 1)
        else:
            stages.append(Stage(level, 1, False))
            sealed = not exact
    return stages


def _layout(batch: int, size: tuple[int, int], channels: int) -> tuple[int, dict[str, Any]]:
    padded = padded_channels(channels)
    block = max(min(512, 4096 // power_of_two(padded)), 1)
    programs = batch * blocks(size[0], SIDE.value) * blocks(size[1], SIDE.value)
    return programs, {"CHANNELS": channels, "PADDED": padded, "BLOCK": block, "num_warps": 8}


def forward(options: Options, *given: Tensor) -> Tensors:
    sizes, (batch, _, _, channels) = level_sizes(options, given), given[0].shape
    offsets = level_offsets(sizes)
    texels = given[0].new_empty(batch, offsets[-1], padded_channels(channels), dtype=torch.float32)
    table = given[0].new_empty(len(sizes), 4, dtype=torch.int32)
    for finest, halvings, is_given in _plan(sizes, len(given)):
        programs, constants = _layout(batch, sizes[finest], channels)
        _build(
            programs,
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
    sizes, (batch, _, _, channels) = level_sizes(options, given), given[0].shape
    offsets, grad_texels = level_offsets(sizes), grads[0]
    first_derived = offsets[len(given)]
    # Each derived level's own gradient plus that of the levels above it.
    totals = grad_texels.new_empty(batch, offsets[-1] - first_derived, grad_texels.shape[2])
    results = [
        t.new_empty(t.shape) if need else None for t, need in zip(given, needed, strict=True)
    ]
    for finest, halvings, _ in reversed(_plan(sizes, len(given))):
        source = min(finest, len(given) - 1)
        last = len(sizes) - 1 if source == len(given) - 1 else source
        # A stage shares its coarsest level with the next, which has already summed it.
        coarsest = last if finest + halvings == last else finest + halvings - 1
        if not needed[source] or coarsest < finest:
            continue
        programs, constants = _layout(batch, sizes[finest], channels)
        _fold(
            programs,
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
            mean = tl.zeros([BLOCK, lanes_for(PADDED)], tl.float32)
            for i in tl.static_range(3):
                for j in tl.static_range(3):
                    share = _share(2 * row + i, row, fine.height, coarse.height)
                    share *= _share(2 * column + j, column, fine.width, coarse.width)
                    texel = fine.first + (2 * row + i) * fine.width + 2 * column + j
                    values = load_rows(texels, base + texel, inside & (share > 0), PADDED)
                    mean += share[:, None] * values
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
            for i in tl.static_range(2):
                for j in tl.static_range(2):
                    share = _share(row, row // 2 - i, fine.height, coarse.height)
                    share *= _share(column, column // 2 - j, fine.width, coarse.width)
                    above = coarse.first + (row // 2 - i) * coarse.width + column // 2 - j
                    wanted = inside & (tl.where(index < last, share, 0.0) > 0)
                    total += share[:, None] * load_rows(totals, totals_base + above, wanted, PADDED)
            if fine.first >= first_derived:
                store_rows(totals, totals_base + fine.first + texel, total, inside, PADDED)
            elif grad_source is not None:
                texel_in_batch = square.view * fine.height * fine.width + texel
                store_rows(grad_source, texel_in_batch, total, inside, CHANNELS)
