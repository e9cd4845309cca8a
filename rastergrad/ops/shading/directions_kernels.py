"""Unit vectors on CUDA."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.row_blocks import block_programs, load_vector, own_rows, store_vector
from rastergrad.ops.formulas.binder import for_triton
from rastergrad.ops.formulas.vectors import Vector
from rastergrad.ops.runtime.launch import Pointer, kernel
from rastergrad.ops.runtime.op import Tensors
from rastergrad.ops.shading import formulas as shading_formulas
from rastergrad.ops.shading.directions import Options

formulas = for_triton(shading_formulas)


def forward(options: Options, vectors: Tensor, *facing: Tensor | None) -> Tensors:
    result, count = vectors.new_empty(vectors.shape), vectors.numel() // 3
    _unit(block_programs(1, count), result, vectors, *facing, count)
    return (result,)


def backward(
    options: Options,
    needed: Sequence[bool],
    inputs: Sequence[Tensor],
    kept: Tensors,
    grads: Tensors,
) -> Tensors:
    result, count = inputs[0].new_empty(inputs[0].shape), inputs[0].numel() // 3
    _unit_backward(block_programs(1, count), result, grads[0], *inputs, count)
    return (result,)


@triton.jit
def _turned(
    vector: Vector, sides: Pointer, viewers: Pointer, row: tl.tensor, mask: tl.tensor
) -> Vector:
    if sides is not None:
        side, viewer = load_vector(sides, row, mask), load_vector(viewers, row, mask)
        vector = formulas.turned_to(vector, side, viewer)
    return vector


@kernel
def _unit(
    result: Pointer, vectors: Pointer, sides: Pointer, viewers: Pointer, count: tl.int64
) -> None:
    row, exists = own_rows(count)
    unit = formulas.unit(load_vector(vectors, row, exists))
    store_vector(result, row, _turned(unit, sides, viewers, row, exists), exists)


@kernel
def _unit_backward(
    grad_vectors: Pointer,
    grad_result: Pointer,
    vectors: Pointer,
    sides: Pointer,
    viewers: Pointer,
    count: tl.int64,
) -> None:
    row, exists = own_rows(count)
    grad = _turned(load_vector(grad_result, row, exists), sides, viewers, row, exists)
    store_vector(
        grad_vectors, row, formulas.unit_vjp(load_vector(vectors, row, exists), grad), exists
    )
