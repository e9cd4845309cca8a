"""Unit vectors on CUDA."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.row_blocks import block_programs, load_vector, own_rows, store_vector
from rastergrad.ops.formulas.binder import for_triton
from rastergrad.ops.formulas.vectors import Vector
from rastergrad.ops.runtime.definition import Backward, NoOptions, Tensors
from rastergrad.ops.runtime.launch import Pointer, empty_like, kernel
from rastergrad.ops.shading import formulas as shading_formulas

formulas = for_triton(shading_formulas)


class Directions(NamedTuple):
    vectors: Pointer
    sides: Pointer
    viewers: Pointer


def forward(options: NoOptions, *inputs: Tensor) -> Tensors:
    result, count = empty_like(inputs[0]), inputs[0].numel() // 3
    _unit(block_programs(1, count), result, Directions(*inputs), count)
    return (result,)


def backward(options: NoOptions, call: Backward) -> Tensors:
    result, count = empty_like(call.inputs[0]), call.inputs[0].numel() // 3
    _unit_backward(block_programs(1, count), result, *call.grads, Directions(*call.inputs), count)
    return (result,)


@triton.jit
def _facing(vector: Vector, given: Directions, row: tl.tensor, mask: tl.tensor) -> Vector:
    if given.sides is not None:
        side, viewer = load_vector(given.sides, row, mask), load_vector(given.viewers, row, mask)
        vector = formulas.face_forward(vector, side, viewer)
    return vector


@kernel
def _unit(result: Pointer, given: Directions, count: tl.int64) -> None:
    row, exists = own_rows(count)
    unit = formulas.unit(load_vector(given.vectors, row, exists))
    store_vector(result, row, _facing(unit, given, row, exists), exists)


@kernel
def _unit_backward(result: Pointer, grad_unit: Pointer, given: Directions, count: tl.int64) -> None:
    row, exists = own_rows(count)
    grad = _facing(load_vector(grad_unit, row, exists), given, row, exists)
    grad = formulas.unit_vjp(load_vector(given.vectors, row, exists), grad)
    store_vector(result, row, grad, exists)
