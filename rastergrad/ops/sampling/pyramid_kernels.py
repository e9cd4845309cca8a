"""Mip pyramids on CUDA.

A program owns a square of the finest level of a stage, and all that lies above it in the stage, so
one launch makes up to six levels. That holds while sides halve exactly, or the square is the whole
level; any other halving reads across squares, and is a stage of its own.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.tiles import (
    Tile,
    lanes_for,
    load_image,
    load_rows,
    store_image,
    store_rows,
)
from rastergrad.ops.formulas.binder import for_triton
from rastergrad.ops.runtime.launch import Pointer, blocks, empty_if, kernel, power_of_two
from rastergrad.ops.runtime.op import Tensors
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


class Launch(NamedTuple):
    programs: int  # for each texture of the batch
    given: int | None  # which of the caller's levels it reads, or writes the gradient of
    scalars: tuple[int, ...]


class Plan(NamedTuple):
    texel_count: int
    first_derived: int  # the first texel of the levels that are averaged
    builds: list[Launch]
    folds: list[Launch]
    build_constants: dict[str, Any]
    fold_constants: dict[str, Any]


def _stages(sizes: Sizes, given_count: int, bits: int) -> Iterator[tuple[int, int, bool]]:
    """Each stage's finest level, its number of halvings, and whether it copies that level in."""
    finest, copies, exact = given_count - 1, True, True
    yield from ((level, 0, True) for level in range(finest))
    for level in range(finest, len(sizes) - 1):
        was_exact, exact = exact, all(side == 1 or side % 2 == 0 for side in sizes[level])
        fits = was_exact and exact and level - finest < bits
        if not fits and max(sizes[finest]) > 1 << bits:
            yield finest, level - finest, copies
            finest, copies = level, False
    yield finest, len(sizes) - 1 - finest, copies


def _constants(channels: int, planar: bool, warps: int) -> dict[str, Any]:
    padded = padded_channels(channels)
    block = max(512 * warps // power_of_two(max(padded, 4)), 1)  # 16 values for each lane
    layout = {"PLANAR": planar, "CHANNELS": channels, "PADDED": padded}
    return {**layout, "BLOCK": block, "num_warps": warps}


@lru_cache(maxsize=256)
def _plan_for(given_sizes: Sizes, count: int, channels: int, planar: bool) -> Plan:
    sizes, last_given = level_sizes(given_sizes, count), len(given_sizes) - 1
    offsets = level_offsets(sizes)
    total, first_derived = offsets[-1], offsets[last_given + 1]
    builds, folds, is_small = [], [], max(sizes[0]) <= 1024
    # Squares are 2 to this power wide. A small texture fills the chip only with small squares, or
    # with many warps in each.
    bits = 5 if is_small and channels > 8 else 6
    for finest, halvings, copies in _stages(sizes, len(given_sizes), bits):
        height, width = sizes[finest]
        programs = blocks(height, 1 << bits) * blocks(width, 1 << bits)
        scalars = total, finest, halvings, offsets[finest], height, width, bits
        builds.append(Launch(programs, finest if copies else None, scalars))
        last = count - 1 if finest >= last_given else finest
        # A stage shares its coarsest level with the next, whose fold has already summed it.
        coarsest = last if finest + halvings == last else finest + halvings - 1
        if coarsest >= finest:
            given = finest if finest <= last_given else None
            folds.append(
                Launch(programs, given, (total, first_derived, finest, coarsest, last, bits))
            )
    constants = (_constants(channels, planar, warps) for warps in (8, 8 if is_small else 4))
    return Plan(total, first_derived, builds, folds[::-1], *constants)


def _plan(options: Options, given: Sequence[Tensor]) -> Plan:
    return _plan_for(sizes_of(given), int(options.levels), int(given[0].shape[3]), options.planar)


def forward(options: Options, *given: Tensor) -> tuple[Tensor, Tensor]:
    plan, batch = _plan(options, given), given[0].shape[0]
    shape = batch, plan.texel_count, plan.build_constants["PADDED"]
    texels = given[0].new_empty(shape, dtype=torch.float32)
    table = given[0].new_empty((options.levels, 4), dtype=torch.int32)
    for programs, level, scalars in plan.builds:
        source = None if level is None else given[level]
        _build(batch * programs, texels, table, source, *scalars, **plan.build_constants)
    return texels, table


def table_of_one(level: Tensor) -> Tensor:
    """The table of a pyramid that is only this `level` [B, H, W, C]."""
    table = level.new_empty((1, 4), dtype=torch.int32)
    _describe(1, table, level.shape[1], level.shape[2])
    return table


def stand_in(options: Options, finest: Tensor) -> Tensor:
    """A tensor with the shape of the texels, and no memory."""
    plan = _plan(options, [finest])
    shape = finest.shape[0], plan.texel_count, plan.build_constants["PADDED"]
    return finest.new_empty_strided(shape, (0, 0, 0), dtype=torch.float32)


def backward(
    options: Options,
    needed: Sequence[bool],
    given: Sequence[Tensor],
    kept: Sequence[Tensor],
    grads: Sequence[Tensor],
) -> Tensors:
    plan, (batch, _, padded) = _plan(options, given), grads[0].shape
    # Each derived level's own gradient plus that of the levels above it.
    totals = grads[0].new_empty((batch, plan.texel_count - plan.first_derived, padded))
    results = list(map(empty_if, needed, given))
    for programs, level, scalars in plan.folds:
        if level is None or needed[level]:
            result = None if level is None else results[level]
            _fold(
                batch * programs, totals, result, grads[0], kept[0], *scalars, **plan.fold_constants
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
def _own_square(finest: Level, bits: tl.tensor) -> Square:
    across, down = tl.cdiv(finest.width, _side(bits)), tl.cdiv(finest.height, _side(bits))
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
def _in_given_level(
    square: Square, level: Level, row: tl.tensor, column: tl.tensor, inside: tl.tensor
) -> Tile:
    index = square.view * level.height * level.width + (row * level.width + column)
    return Tile(square.view, row, column, index, inside, level.height, level.width)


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
def _describe(table: Pointer, height: tl.int32, width: tl.int32) -> None:
    _record(table, 0, Level(height * 0, height, width))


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
    bits: tl.int32,
    PLANAR: tl.constexpr,
    CHANNELS: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    fine = Level(first_texel, height, width)
    square = _own_square(fine, bits)
    base = square.view * texel_count
    if source is not None:
        _record(table, finest, fine)
        for start in range(0, _texel_count(square, fine, bits), BLOCK):
            row, column, inside = _texels(square, fine, bits, start, BLOCK)
            texel = row * width + column
            given = _in_given_level(square, fine, row, column, inside)
            values = load_image(source, given, inside, CHANNELS, PLANAR)
            store_rows(texels, base + fine.first + texel, values, inside, PADDED)
    for halving in range(1, halvings + 1):
        tl.debug_barrier()  # the finer level was written by other lanes
        coarse = Level(
            fine.first + fine.height * fine.width,
            tl.maximum(fine.height // 2, 1),
            tl.maximum(fine.width // 2, 1),
        )
        _record(table, finest + halving, coarse)
        for start in range(0, _texel_count(square, coarse, bits - halving), BLOCK):
            row, column, inside = _texels(square, coarse, bits - halving, start, BLOCK)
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
    bits: tl.int32,
    PLANAR: tl.constexpr,
    CHANNELS: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    square = _own_square(load_level(table, finest), bits)
    base = square.view * texel_count
    totals_base = square.view * (texel_count - first_derived) - first_derived
    for index in range(coarsest, finest - 1, -1):
        tl.debug_barrier()  # the coarser level was written by other lanes
        fine, coarse = load_level(table, index), load_level(table, tl.minimum(index + 1, last))
        side_bits = bits - (index - finest)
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
                given = _in_given_level(square, fine, row, column, inside)
                store_image(grad_source, given, total, CHANNELS, PLANAR)
