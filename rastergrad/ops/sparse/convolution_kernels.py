"""Sparse convolution on CUDA: matrix products whose rows are gathered as they are loaded.

A tile of results sums over the offsets that it uses, so features and their gradients need no
atomics. The weight's gradient sums over the tiles that use its offset.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.scatter import launch_scatter, scatter_add
from rastergrad.ops.runtime.launch import Pointer, blocks, kernel, power_of_two
from rastergrad.ops.runtime.op import Tensors
from rastergrad.ops.sparse.convolution import Options
from rastergrad.ops.sparse.plans import Plan

# A program of the weight's gradient takes this many tiles, and loads this many bytes at a time.
# With their stages, both kernels then fit the 99 KiB of shared memory that most GPUs have.
SPAN_TILES, STEP_BYTES = 32, 32768
PRODUCT_LAUNCH = {"num_warps": 4, "num_stages": 5}
WEIGHT_LAUNCH = {"num_warps": 4, "num_stages": 3}


class Matrix(NamedTuple):
    """The shape of one offset's weights, the block that a program holds, and `tl.dot`'s mode."""

    inputs: int
    outputs: int
    input_block: int
    output_block: int
    precision: str


def _matrix(inputs: int, outputs: int, dtype: torch.dtype, deepest: int) -> Matrix:
    """`deepest` is the largest input block in half precision."""
    tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    shrink = dtype.itemsize // 2
    input_block = min(max(power_of_two(inputs), 16), deepest // shrink)
    output_block = min(max(power_of_two(outputs), 16), 128 // shrink)
    return Matrix(inputs, outputs, input_block, output_block, "tf32" if tf32 else "ieee")


def _multiply(rows: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan, count: int) -> Tensor:
    weight = weight.to(rows.dtype).contiguous()
    (offsets, inputs, outputs), (tiles, tile_rows) = weight.shape, plan.results.shape
    result, matrix = rows.new_empty(count, outputs), _matrix(inputs, outputs, rows.dtype, 64)
    _gathered_product(
        tiles * blocks(outputs, matrix.output_block),
        *(result, rows, weight, bias, *plan, tiles, offsets),
        MATRIX=matrix,
        ROWS=tile_rows,
        OFFSETS=max(power_of_two(offsets), 32),
        **PRODUCT_LAUNCH,
    )
    return result


def forward(
    options: Options, features: Tensor, weight: Tensor, bias: Tensor | None, *plans: Tensor
) -> Tensors:
    return (_multiply(features, weight, bias, Plan(*plans[:3]), options.outputs),)


def backward(
    options: Options,
    needed: Sequence[bool],
    inputs: Sequence[Any],
    kept: Tensors,
    grads: Sequence[Tensor],
) -> Tensors:
    (features, weight, bias), grad = inputs[:3], grads[0]
    plan, reverse = Plan(*inputs[3:6]), Plan(*inputs[6:])
    grad_features = grad_weight = grad_bias = None
    if needed[0]:
        matrices, reverse = (weight.flip(0), plan) if inputs[6] is None else (weight, reverse)
        grad_features = _multiply(grad, matrices.mT, None, reverse, features.shape[0])
    if needed[1]:
        grad_weight = _weight_gradient(features, grad, weight, plan).to(weight.dtype)
    if needed[2]:
        grad_bias = grad.sum(0, dtype=torch.float32).to(bias.dtype)
    return grad_features, grad_weight, grad_bias


def _weight_gradient(features: Tensor, grad: Tensor, weight: Tensor, plan: Plan) -> Tensor:
    (offsets, inputs, outputs), (tiles, tile_rows) = weight.shape, plan.results.shape
    matrix = _matrix(inputs, outputs, features.dtype, 128)
    per_span = offsets * blocks(inputs, matrix.input_block) * blocks(outputs, matrix.output_block)
    row_bytes = (matrix.input_block + matrix.output_block) * features.element_size()
    (sums,) = launch_scatter(
        _outer_products,
        per_span * blocks(tiles, SPAN_TILES),
        [weight],
        *(features, grad, *plan, tiles, offsets),
        MATRIX=matrix,
        ROWS=tile_rows,
        STEP=min(tile_rows, STEP_BYTES // power_of_two(row_bytes)),
        SPAN=SPAN_TILES,
        **WEIGHT_LAUNCH,
    )
    assert sums is not None
    return sums


@triton.jit
def _ranks(used: Pointer, exists: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The running count of the set flags at `used` [N], and their total."""
    flags = tl.load(used, exists, other=0).to(tl.int32)
    return tl.cumsum(flags, 0), tl.sum(flags)


@triton.jit
def _nth(ranks: tl.tensor, n: tl.tensor) -> tl.tensor:
    """Where the set flag number `n` is. Unlike a branch, this lets Triton load ahead."""
    return tl.sum((ranks <= n).to(tl.int32))


@triton.jit
def _cells(
    row: tl.tensor, present: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Offsets and mask [R, C] of a block of a [*, COLUMNS] array."""
    offsets = row.to(tl.int64)[:, None] * COLUMNS + column[None, :]
    return offsets, present[:, None] & (column < COLUMNS)[None, :]


@triton.jit
def _load_block(
    array: Pointer, row: tl.tensor, present: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    offsets, mask = _cells(row, present, column, COLUMNS)
    return tl.load(array + offsets, mask, other=0.0)


@kernel
def _gathered_product(
    result: Pointer,
    features: Pointer,
    weight: Pointer,
    bias: Pointer,
    results: Pointer,
    sources: Pointer,
    used: Pointer,
    tiles: tl.int32,
    offsets: tl.int32,
    MATRIX: tl.constexpr,
    ROWS: tl.constexpr,
    OFFSETS: tl.constexpr,
) -> None:
    across: tl.constexpr = triton.cdiv(MATRIX.outputs, MATRIX.output_block)
    deep: tl.constexpr = triton.cdiv(MATRIX.inputs, MATRIX.input_block)
    tile, place = (tl.program_id(0) // across).to(tl.int64), tl.arange(0, ROWS)
    output = tl.program_id(0) % across * MATRIX.output_block + tl.arange(0, MATRIX.output_block)
    every_offset = tl.arange(0, OFFSETS).to(tl.int64)
    ranks, count = _ranks(used + every_offset * tiles + tile, every_offset < offsets)

    total = tl.zeros([ROWS, MATRIX.output_block], tl.float32)
    for step in range(count * deep):
        offset = _nth(ranks, step // deep)
        input = step % deep * MATRIX.input_block + tl.arange(0, MATRIX.input_block)
        source = tl.load(sources + (offset.to(tl.int64) * tiles + tile) * ROWS + place)
        rows = _load_block(features, source, source >= 0, input, MATRIX.inputs)
        matrix = _load_block(
            weight, offset * MATRIX.inputs + input, input < MATRIX.inputs, output, MATRIX.outputs
        )
        total = tl.dot(rows, matrix, total, input_precision=MATRIX.precision)

    if bias is not None:
        total += tl.load(bias + output, output < MATRIX.outputs).to(tl.float32)[None, :]
    row = tl.load(results + tile * ROWS + place)
    cells, mask = _cells(row, row >= 0, output, MATRIX.outputs)
    tl.store(result + cells, total.to(result.dtype.element_ty), mask)


@kernel
def _outer_products(
    grad_weight: Pointer,
    features: Pointer,
    grad: Pointer,
    results: Pointer,
    sources: Pointer,
    used: Pointer,
    tiles: tl.int32,
    offsets: tl.int32,
    MATRIX: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    across: tl.constexpr = triton.cdiv(MATRIX.outputs, MATRIX.output_block)
    deep: tl.constexpr = triton.cdiv(MATRIX.inputs, MATRIX.input_block)
    steps_per_tile: tl.constexpr = ROWS // STEP
    # Programs that read the same rows run side by side, and so share them in the cache.
    block, job = tl.program_id(0) % (across * deep), tl.program_id(0) // (across * deep)
    offset, first_tile = (job % offsets).to(tl.int64), job // offsets * SPAN
    input = block // across * MATRIX.input_block + tl.arange(0, MATRIX.input_block)
    output = block % across * MATRIX.output_block + tl.arange(0, MATRIX.output_block)
    span = first_tile + tl.arange(0, SPAN)
    ranks, count = _ranks(used + offset * tiles + span, span < tiles)
    sources += offset * tiles * ROWS

    total = tl.zeros([MATRIX.input_block, MATRIX.output_block], tl.float32)
    for step in range(count * steps_per_tile):
        tile = first_tile + _nth(ranks, step // steps_per_tile)
        place = tile * ROWS + step % steps_per_tile * STEP + tl.arange(0, STEP)
        source, result = tl.load(sources + place), tl.load(results + place)
        rows = _load_block(features, source, source >= 0, input, MATRIX.inputs)
        upstream = _load_block(grad, result, source >= 0, output, MATRIX.outputs)
        total = tl.dot(tl.trans(rows), upstream, total, input_precision=MATRIX.precision)

    if count > 0:
        row = offset * MATRIX.inputs + input
        cells, mask = _cells(row, input < MATRIX.inputs, output, MATRIX.outputs)
        scatter_add(grad_weight, cells, total, mask)
