"""Point transforms on CUDA."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.core.launch import Pointer, batch_stride, blocks, kernel
from rastergrad.ops.core.op import Tensors
from rastergrad.ops.core.scatter import launch_scatter, scatter_add
from rastergrad.ops.core.tiles import load_rows, store_rows
from rastergrad.ops.transforms.transform import Options

BLOCK = tl.constexpr(512)


def forward(options: Options, matrices: Tensor, points: Tensor) -> Tensors:
    result = points.new_empty(options.batch, points.shape[1], 4)
    programs = options.batch * blocks(points.shape[1], BLOCK.value)
    _transform(programs, result, matrices, points, *_sizes(matrices, points))
    return (result,)


def backward(
    options: Options,
    needed: Sequence[bool],
    inputs: Sequence[Tensor],
    kept: Tensors,
    grads: Tensors,
) -> Tensors:
    matrices, points = inputs
    return launch_scatter(
        _transform_backward,
        options.batch * blocks(points.shape[1], BLOCK.value),
        [tensor if need else None for tensor, need in zip(inputs, needed, strict=True)],
        *(grads[0], matrices, points, *_sizes(matrices, points)),
    )


def _sizes(matrices: Tensor, points: Tensor) -> tuple[int, int, int]:
    return batch_stride(matrices), batch_stride(points), points.shape[1]


@triton.jit
def _own_points(count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The program's view, and its points' indices."""
    per_view = tl.cdiv(count, BLOCK)
    view = (tl.program_id(0) // per_view).to(tl.int64)
    return view, tl.program_id(0) % per_view * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _load_points(points: Pointer, row: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    """x, y, z, and whether they are finite, each [N, 1]."""
    at, mask = (points + row * 3)[:, None], mask[:, None]
    x, y, z = tl.load(at, mask, 0.0), tl.load(at + 1, mask, 0.0), tl.load(at + 2, mask, 0.0)
    return x, y, z, mask & (x * 0 + y * 0 + z * 0 == 0)


@triton.jit
def _column(view: tl.tensor, matrix_stride: tl.tensor, column: tl.constexpr) -> tl.tensor:
    """The offsets [4] of a column of the view's matrix."""
    return (view * matrix_stride + tl.arange(0, 4)) * 4 + column


@kernel
def _transform(
    result: Pointer,
    matrices: Pointer,
    points: Pointer,
    matrix_stride: tl.int32,
    point_stride: tl.int32,
    count: tl.int32,
) -> None:
    view, index = _own_points(count)
    point = _load_points(points, view * point_stride + index, index < count)
    total = tl.zeros([BLOCK, 4], tl.float32)
    for axis in tl.static_range(3):
        total += point[axis] * tl.load(matrices + _column(view, matrix_stride, axis))[None, :]
    total += tl.load(matrices + _column(view, matrix_stride, 3))[None, :]
    store_rows(
        result, view * count + index, tl.where(point[3], total, float("nan")), index < count, 4
    )


@kernel
def _transform_backward(
    grad_matrices: Pointer,
    grad_points: Pointer,
    grad_result: Pointer,
    matrices: Pointer,
    points: Pointer,
    matrix_stride: tl.int32,
    point_stride: tl.int32,
    count: tl.int32,
) -> None:
    view, index = _own_points(count)
    row = view * point_stride + index
    point = _load_points(points, row, index < count)
    grad = tl.where(point[3], load_rows(grad_result, view * count + index, index < count, 4), 0.0)
    for axis in tl.static_range(4):
        column = _column(view, matrix_stride, axis)
        if grad_matrices is not None:
            terms = tl.where(point[3], grad * point[axis], 0.0) if axis < 3 else grad
            scatter_add(grad_matrices, column, tl.sum(terms, 0), column >= 0)
        if grad_points is not None and axis < 3:
            along = tl.sum(grad * tl.load(matrices + column)[None, :], 1)
            scatter_add(grad_points, row * 3 + axis, along, index < count)
