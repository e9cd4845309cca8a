"""Interpolation on CUDA."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.core.binder import for_triton
from rastergrad.ops.core.launch import Pointer, batch_stride, empty_if, kernel
from rastergrad.ops.core.op import Tensors
from rastergrad.ops.core.scatter import launch_scatter
from rastergrad.ops.core.tiles import (
    Tile,
    any_lane,
    lanes_for,
    load_pair,
    load_rows,
    pixel_tile,
    store_pair,
    store_rows,
    tiling,
)
from rastergrad.ops.core.varying import Varying
from rastergrad.ops.triangles import barycentric as barycentric_formulas
from rastergrad.ops.triangles.corner_kernels import (
    Indexed,
    Rows,
    corner_rows,
    load_corners,
    scatter_corners,
)
from rastergrad.ops.triangles.interpolation import Options

barycentric = for_triton(barycentric_formulas)


def forward(
    options: Options,
    values: Tensor,
    faces: Tensor,
    face: Tensor,
    weights: Tensor,
    slopes: Tensor | None,
) -> Tensors:
    image = weights.new_empty(*face.shape, values.shape[2])
    derivatives = None if slopes is None else weights.new_empty(*image.shape, 2)
    programs, sizes, constants = _layout(values, faces, face)
    _interpolate(
        programs, image, derivatives, values, faces, face, weights, slopes, *sizes, **constants
    )
    return image, derivatives


def backward(
    options: Options,
    needed: Sequence[bool],
    inputs: Sequence[Tensor],
    kept: Tensors,
    grads: Tensors,
) -> Tensors:
    values, faces, face, weights, slopes = inputs
    grad_weights, grad_slopes = empty_if(needed[3], weights), empty_if(needed[4], slopes)
    programs, sizes, constants = _layout(values, faces, face)
    (grad_values,) = launch_scatter(
        _interpolate_backward,
        programs,
        [values if needed[0] else None],
        *(grad_weights, grad_slopes, *grads, *inputs, *sizes),
        **constants,
    )
    return grad_values, None, None, grad_weights, grad_slopes


def _layout(values: Tensor, faces: Tensor, face: Tensor) -> tuple[int, list[int], dict[str, Any]]:
    (batch, height, width), (_, value_count, channels) = face.shape, values.shape
    programs, tile = tiling(batch, height, width, channels)
    sizes = [faces.shape[1], batch_stride(faces), batch_stride(values), value_count, height, width]
    return programs, sizes, {"CHANNELS": channels, **tile}


@triton.jit
def _face_rows(face_image: Pointer, face_count: tl.tensor, indexed: Indexed, tile: Tile) -> Rows:
    face = tl.load(face_image + tile.index, tile.inside, other=-1)
    tl.device_assert(face < face_count, "a fragment's face is out of range")
    return corner_rows(indexed, tile.view, face, (face >= 0) & (face < face_count))


@triton.jit
def _per_channel(weight: Varying) -> Varying:
    return Varying(weight.value[:, None], weight.dx[:, None], weight.dy[:, None])


@triton.jit
def _sum_channels(grad: Varying) -> Varying:
    return Varying(tl.sum(grad.value, 1), tl.sum(grad.dx, 1), tl.sum(grad.dy, 1))


@triton.jit
def interpolate_corners(
    values: Pointer, rows: Rows, first: Varying, second: Varying, CHANNELS: tl.constexpr
) -> Varying:
    """The attribute [N, C] at lanes with these barycentrics."""
    a, b, c = load_corners(values, rows, CHANNELS)
    return barycentric.interpolate(a, b, c, _per_channel(first), _per_channel(second))


@triton.jit
def scatter_values_vjp(
    target: Pointer,
    rows: Rows,
    first: Varying,
    second: Varying,
    grad: Varying,
    CHANNELS: tl.constexpr,
) -> None:
    a, b, c = barycentric.interpolate_values_vjp(_per_channel(first), _per_channel(second), grad)
    scatter_corners(target, rows, a, b, c, CHANNELS)


@triton.jit
def weights_vjp(
    values: Pointer, rows: Rows, grad: Varying, CHANNELS: tl.constexpr
) -> tuple[Varying, Varying]:
    a, b, c = load_corners(values, rows, CHANNELS)
    grad_first, grad_second = barycentric.interpolate_weights_vjp(a, b, c, grad)
    return _sum_channels(grad_first), _sum_channels(grad_second)


@kernel
def _interpolate(
    out_image: Pointer,
    out_derivatives: Pointer,
    values: Pointer,
    faces: Pointer,
    face_image: Pointer,
    weights: Pointer,
    slopes: Pointer,
    face_count: tl.int32,
    face_stride: tl.int32,
    value_stride: tl.int32,
    value_count: tl.int32,
    height: tl.int32,
    width: tl.int32,
    CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = pixel_tile(height, width, TILE)
    indexed = Indexed(faces, face_stride, value_stride, value_count)
    rows = _face_rows(face_image, face_count, indexed, tile)
    first, second = load_pair(weights, slopes, tile, rows.valid)
    result = interpolate_corners(values, rows, first, second, CHANNELS)
    store_rows(out_image, tile.index, result.value, tile.inside, CHANNELS)
    if out_derivatives is not None:
        derivatives = tl.interleave(result.dx, result.dy)
        store_rows(out_derivatives, tile.index, derivatives, tile.inside, 2 * CHANNELS)


@kernel
def _interpolate_backward(
    grad_values: Pointer,
    grad_weights: Pointer,
    grad_slopes: Pointer,
    grad_image: Pointer,
    grad_derivatives: Pointer,
    values: Pointer,
    faces: Pointer,
    face_image: Pointer,
    weights: Pointer,
    slopes: Pointer,
    face_count: tl.int32,
    face_stride: tl.int32,
    value_stride: tl.int32,
    value_count: tl.int32,
    height: tl.int32,
    width: tl.int32,
    CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = pixel_tile(height, width, TILE)
    indexed = Indexed(faces, face_stride, value_stride, value_count)
    rows = _face_rows(face_image, face_count, indexed, tile)
    zeros = tl.zeros([TILE.pixels, lanes_for(CHANNELS)], tl.float32)
    grad_value, grad_dx, grad_dy = zeros, zeros, zeros
    if grad_image is not None:
        grad_value = load_rows(grad_image, tile.index, rows.valid, CHANNELS)
    if grad_derivatives is not None:
        pairs = load_rows(grad_derivatives, tile.index, rows.valid, 2 * CHANNELS)
        grad_dx, grad_dy = tl.split(tl.reshape(pairs, [TILE.pixels, lanes_for(CHANNELS), 2]))
    grad = Varying(grad_value, grad_dx, grad_dy)
    if grad_weights is not None or grad_slopes is not None:
        store_pair(grad_weights, grad_slopes, tile, *weights_vjp(values, rows, grad, CHANNELS))
    if grad_values is not None and any_lane(rows.valid):
        first, second = load_pair(weights, slopes, tile, rows.valid)
        scatter_values_vjp(grad_values, rows, first, second, grad, CHANNELS)
