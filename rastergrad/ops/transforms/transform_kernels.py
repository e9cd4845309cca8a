"""Point transforms on CUDA."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.row_blocks import block_programs, load_finite, own_block
from rastergrad.ops.blocks.scatter import launch_scatter, scatter_add
from rastergrad.ops.blocks.tiles import load_rows, stack4, store_rows, unstack4
from rastergrad.ops.formulas.binder import for_triton
from rastergrad.ops.formulas.vectors import Vector
from rastergrad.ops.runtime.launch import Pointer, batch_stride, kernel
from rastergrad.ops.runtime.op import Tensors
from rastergrad.ops.transforms import lenses as lens_formulas
from rastergrad.ops.transforms.lenses import Frustum, Homogeneous, Lens
from rastergrad.ops.transforms.transform import Options

lenses = for_triton(lens_formulas)


def forward(options: Options, *inputs: Tensor) -> Tensors:
    result = inputs[1].new_empty(options.batch, inputs[1].shape[1], 4)
    programs, arguments = _layout(options, inputs)
    _transform(programs, result, *arguments, PERSPECTIVE=options.perspective)
    return (result,)


def backward(
    options: Options,
    needed: Sequence[bool],
    inputs: Sequence[Tensor],
    kept: Tensors,
    grads: Tensors,
) -> Tensors:
    programs, arguments = _layout(options, inputs)
    return launch_scatter(
        _transform_backward,
        programs,
        [tensor if need else None for tensor, need in zip(inputs, needed, strict=True)],
        *(grads[0], *arguments),
        PERSPECTIVE=options.perspective,
    )


def _layout(options: Options, inputs: Sequence[Tensor]) -> tuple[int, tuple[Any, ...]]:
    count = inputs[1].shape[1]
    arguments = *inputs, *map(batch_stride, inputs), count, *options.frustum
    return block_programs(options.batch, count), arguments


@triton.jit
def _column(matrix: Pointer, column: tl.constexpr) -> tl.tensor:  # [1, 4]
    return tl.load(matrix + tl.arange(0, 4) * 4 + column)[None, :]


@triton.jit
def _product(matrix: Pointer, point: Vector) -> tl.tensor:  # [N, 4]
    total = point.x[:, None] * _column(matrix, 0) + point.y[:, None] * _column(matrix, 1)
    return total + point.z[:, None] * _column(matrix, 2) + _column(matrix, 3)


@triton.jit
def load_lens(focal: Pointer, center: Pointer) -> Lens:
    return Lens(tl.load(focal), tl.load(focal + 1), tl.load(center), tl.load(center + 1))


@kernel
def _transform(
    result: Pointer,
    matrices: Pointer,
    points: Pointer,
    focal: Pointer,
    center: Pointer,
    matrix_stride: tl.int32,
    point_stride: tl.int32,
    focal_stride: tl.int32,
    center_stride: tl.int32,
    count: tl.int32,
    height: tl.int32,
    width: tl.int32,
    z_scale: tl.float32,
    PERSPECTIVE: tl.constexpr,
) -> None:
    view, index, row, exists = own_block(count)
    point, finite = load_finite(points, view * point_stride + index, exists)
    moved = _product(matrices + view * matrix_stride * 4, point)
    if focal is not None:
        lens = load_lens(focal + view * focal_stride, center + view * center_stride)
        frustum = Frustum(height, width, z_scale)
        moved = stack4(*lenses.to_clip(Homogeneous(*unstack4(moved)), lens, frustum, PERSPECTIVE))
    store_rows(result, row, tl.where(finite[:, None], moved, float("nan")), exists, 4)


@kernel
def _transform_backward(
    grad_matrices: Pointer,
    grad_points: Pointer,
    grad_focal: Pointer,
    grad_center: Pointer,
    grad_result: Pointer,
    matrices: Pointer,
    points: Pointer,
    focal: Pointer,
    center: Pointer,
    matrix_stride: tl.int32,
    point_stride: tl.int32,
    focal_stride: tl.int32,
    center_stride: tl.int32,
    count: tl.int32,
    height: tl.int32,
    width: tl.int32,
    z_scale: tl.float32,
    PERSPECTIVE: tl.constexpr,
) -> None:
    view, index, row, exists = own_block(count)
    point, finite = load_finite(points, view * point_stride + index, exists)
    grad = load_rows(grad_result, row, finite, 4)
    first, four = view * matrix_stride * 4, tl.arange(0, 4)
    if focal is not None:
        lens = load_lens(focal + view * focal_stride, center + view * center_stride)
        grad_moved, grad_lens = lenses.to_clip_vjp(
            Homogeneous(*unstack4(_product(matrices + first, point))),
            *(lens, Frustum(height, width, z_scale), PERSPECTIVE, Homogeneous(*unstack4(grad))),
        )
        grad, lens_sums = stack4(*grad_moved), tl.sum(stack4(*grad_lens), 0)
        if grad_focal is not None:
            scatter_add(grad_focal, view * focal_stride + four, lens_sums, four < 2)
        if grad_center is not None:
            scatter_add(grad_center, view * center_stride + four - 2, lens_sums, four >= 2)
    for axis in tl.static_range(4):
        if grad_matrices is not None:
            terms = grad * point[axis % 3][:, None] if axis < 3 else grad
            scatter_add(grad_matrices, first + four * 4 + axis, tl.sum(terms, 0), four >= 0)
        if grad_points is not None and axis < 3:
            along = tl.sum(grad * _column(matrices + first, axis), 1)
            scatter_add(grad_points, (view * point_stride + index) * 3 + axis, along, finite)
