"""Sparse convolution on CUDA: matrix products whose rows are gathered as they are loaded.

A tile of results sums over the offsets that it uses, so features and their gradients need no
atomics. The weight's gradient sums over the tiles that use its offset.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.scatter import launch_scatter, scatter_add
from rastergrad.ops.runtime.definition import Backward, Tensors
from rastergrad.ops.runtime.launch import ON_ROCM, Pointer, blocks, kernel, power_of_two
from rastergrad.ops.sparse.convolution import Options
from rastergrad.ops.sparse.plans import Plan

# A program of the weight's gradient takes this many tiles, and loads this many bytes at a time.
# With their stages, both kernels then fit the 99 KiB of shared memory that most of NVIDIA's GPUs
# have. AMD's have 64 KiB.
SPAN_TILES, STEP_BYTES = 32, 32768
PRODUCT_STAGES, WEIGHT_STAGES = (2, 2) if ON_ROCM else (5, 3)


class Matrix(NamedTuple):
    """The shape of one offset's weights, the block that a program holds, and `tl.dot`'s mode."""

    inputs: tl.constexpr
    outputs: tl.constexpr
    input_block: tl.constexpr
    output_block: tl.constexpr
    precision: str


class Tiling(NamedTuple):
    plan: Plan
    offsets: int
    tiles: int
    rows: tl.constexpr  # in a tile


def _matrix(options: Options, weight: Tensor, dtype: torch.dtype, deepest: int) -> Matrix:
    """`deepest` is the largest input block in half precision."""
    (_, inputs, outputs), tf32 = weight.shape, options.tf32 and not ON_ROCM  # few of AMD's have it
    shrink = dtype.itemsize // 2
    input_block = min(max(power_of_two(inputs), 16), deepest // shrink)
    output_block = min(max(power_of_two(outputs), 16), 128 // shrink)
    return Matrix(inputs, outputs, input_block, output_block, "tf32" if tf32 else "ieee")


def _multiply(
    options: Options, rows: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan
) -> Tensor:
    weight, tiling = weight.to(rows.dtype).contiguous(), Tiling(plan, *plan.sources.shape)
    matrix = _matrix(options, weight, rows.dtype, 64)
    result = rows.new_empty(options.outputs, matrix.outputs)
    programs = tiling.tiles * blocks(matrix.outputs, matrix.output_block)
    lanes = max(power_of_two(tiling.offsets), 32)
    _product(programs, result, rows, weight, bias, tiling, matrix, lanes, num_stages=PRODUCT_STAGES)
    return result


def forward(
    options: Options, features: Tensor, weight: Tensor, bias: Tensor | None, *plans: Tensor
) -> Tensors:
    return (_multiply(options, features, weight, bias, Plan(*plans[:3])),)


def backward(options: Options, call: Backward) -> Tensors:
    (features, weight, bias, *plans), (grad,) = call.inputs, call.grads
    plan, reverse = Plan(*plans[:3]), Plan(*plans[3:])
    features_needed, weight_needed, bias_needed, *_ = call.needed
    grad_features = grad_weight = grad_bias = None
    if features_needed:
        matrices, reverse = (weight.flip(0), plan) if reverse.results is None else (weight, reverse)
        back = options._replace(outputs=features.shape[0])
        grad_features = _multiply(back, grad, matrices.mT, None, reverse)
    if weight_needed:
        grad_weight = _weight_gradient(options, features, grad, weight, plan).to(weight.dtype)
    if bias_needed:
        grad_bias = grad.sum(0, dtype=torch.float32).to(bias.dtype)
    return grad_features, grad_weight, grad_bias


def _weight_gradient(
    options: Options, features: Tensor, grad: Tensor, weight: Tensor, plan: Plan
) -> Any:
    tiling, matrix = (
        Tiling(plan, *plan.sources.shape),
        _matrix(options, weight, features.dtype, 128),
    )
    parts = blocks(matrix.inputs, matrix.input_block) * blocks(matrix.outputs, matrix.output_block)
    programs = tiling.offsets * parts * blocks(tiling.tiles, SPAN_TILES)
    row_bytes = (matrix.input_block + matrix.output_block) * features.element_size()
    step = min(tiling.rows, STEP_BYTES // power_of_two(row_bytes))
    arguments = features, grad, tiling, matrix, step, SPAN_TILES
    return launch_scatter(
        _outer_products, programs, [weight], *arguments, num_stages=WEIGHT_STAGES
    )[0]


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
def _product(
    result: Pointer,
    features: Pointer,
    weight: Pointer,
    bias: Pointer,
    tiling: Tiling,
    MATRIX: Matrix,
    OFFSETS: tl.constexpr,
) -> None:
    results, sources, used = tiling.plan
    tiles, offsets = tiling.tiles, tiling.offsets
    across: tl.constexpr = triton.cdiv(MATRIX.outputs, MATRIX.output_block)
    deep: tl.constexpr = triton.cdiv(MATRIX.inputs, MATRIX.input_block)
    tile, place = (tl.program_id(0) // across).to(tl.int64), tl.arange(0, tiling.rows)
    output = tl.program_id(0) % across * MATRIX.output_block + tl.arange(0, MATRIX.output_block)
    every_offset = tl.arange(0, OFFSETS).to(tl.int64)
    ranks, count = _ranks(used + every_offset * tiles + tile, every_offset < offsets)

    total = tl.zeros([tiling.rows, MATRIX.output_block], tl.float32)
    for step in range(count * deep):
        offset = _nth(ranks, step // deep)
        input = step % deep * MATRIX.input_block + tl.arange(0, MATRIX.input_block)
        source = tl.load(sources + (offset.to(tl.int64) * tiles + tile) * tiling.rows + place)
        rows = _load_block(features, source, source >= 0, input, MATRIX.inputs)
        matrix = _load_block(
            weight, offset * MATRIX.inputs + input, input < MATRIX.inputs, output, MATRIX.outputs
        )
        total = tl.dot(rows, matrix, total, input_precision=MATRIX.precision)

    if bias is not None:
        total += tl.load(bias + output, output < MATRIX.outputs).to(tl.float32)[None, :]
    row = tl.load(results + tile * tiling.rows + place)
    cells, mask = _cells(row, row >= 0, output, MATRIX.outputs)
    tl.store(result + cells, total.to(result.dtype.element_ty), mask)


@kernel
def _outer_products(
    grad_weight: Pointer,
    features: Pointer,
    grad: Pointer,
    tiling: Tiling,
    MATRIX: Matrix,
    STEP: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    results, sources, used = tiling.plan
    tiles, offsets = tiling.tiles, tiling.offsets
    across: tl.constexpr = triton.cdiv(MATRIX.outputs, MATRIX.output_block)
    deep: tl.constexpr = triton.cdiv(MATRIX.inputs, MATRIX.input_block)
    steps_per_tile: tl.constexpr = tiling.rows // STEP
    # Programs that read the same rows run side by side, and so share them in the cache.
    block, job = tl.program_id(0) % (across * deep), tl.program_id(0) // (across * deep)
    offset, first_tile = (job % offsets).to(tl.int64), job // offsets * SPAN
    input = block // across * MATRIX.input_block + tl.arange(0, MATRIX.input_block)
    output = block % across * MATRIX.output_block + tl.arange(0, MATRIX.output_block)
    span = first_tile + tl.arange(0, SPAN)
    ranks, count = _ranks(used + offset * tiles + span, span < tiles)
    sources += offset * tiles * tiling.rows

    total = tl.zeros([MATRIX.input_block, MATRIX.output_block], tl.float32)
    for step in range(count * steps_per_tile):
        tile = first_tile + _nth(ranks, step // steps_per_tile)
        place = tile * tiling.rows + step % steps_per_tile * STEP + tl.arange(0, STEP)
        source, result = tl.load(sources + place), tl.load(results + place)
        rows = _load_block(features, source, source >= 0, input, MATRIX.inputs)
        upstream = _load_block(grad, result, source >= 0, output, MATRIX.outputs)
        total = tl.dot(tl.trans(rows), upstream, total, input_precision=MATRIX.precision)

    if count > 0:
        row = offset * MATRIX.inputs + input
        cells, mask = _cells(row, input < MATRIX.inputs, output, MATRIX.outputs)
        scatter_add(grad_weight, cells, total, mask)
