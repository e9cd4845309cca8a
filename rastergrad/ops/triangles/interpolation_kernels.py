"""Interpolation on CUDA."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.scatter import launch_scatter, padded_like, unpadded
from rastergrad.ops.blocks.tiles import (
    any_lane,
    lanes_for,
    load_pair,
    load_rows,
    pixel_tile,
    store_pair,
    store_rows,
    tiling,
)
from rastergrad.ops.formulas.binder import for_triton
from rastergrad.ops.formulas.varying import Varying
from rastergrad.ops.runtime.launch import Pointer, empty_if, kernel
from rastergrad.ops.runtime.op import Tensors
from rastergrad.ops.triangles import barycentric as barycentric_formulas
from rastergrad.ops.triangles.corner_kernels import (
    Indexed,
    Rows,
    corner_rows,
    indexed_sizes,
    load_corners,
    load_face,
    scatter_corners,
)
from rastergrad.ops.triangles.interpolation import Options

barycentric = for_triton(barycentric_formulas)


def forward(
    options: Options,
    values: Tensor,
    faces: Tensor,
    face: Tensor,
    weights: Tensor | None,
    slopes: Tensor | None,
) -> Tensors:
    image = values.new_empty(*face.shape[:3], values.shape[2], dtype=torch.float32)
    derivatives = None if slopes is None else image.new_empty(*image.shape, 2)
    programs, arguments, constants = _layout(values, faces, face, weights, slopes)
    _interpolate(programs, image, derivatives, *arguments, **constants)
    return image, derivatives


def backward(
    options: Options,
    needed: Sequence[bool],
    inputs: Sequence[Tensor],
    kept: Tensors,
    grads: Tensors,
) -> Tensors:
    grad_packed, grad_weights, grad_slopes = map(empty_if, needed[2:], inputs[2:])
    programs, arguments, constants = _layout(*inputs)
    padded = padded_like(inputs[0])
    (grad_values,) = launch_scatter(
        _interpolate_backward,
        programs,
        [padded if needed[0] else None],
        *(grad_weights if grad_packed is None else grad_packed, grad_slopes, *grads, *arguments),
        PADDED=padded.shape[2],
        **constants,
    )
    return unpadded(grad_values, inputs[0]), None, grad_packed, grad_weights, grad_slopes


def _layout(
    values: Tensor, faces: Tensor, face: Tensor, weights: Tensor | None, slopes: Tensor | None
) -> tuple[int, tuple[Any, ...], dict[str, Any]]:
    (batch, height, width), channels = face.shape[:3], values.shape[2]
    weights = face if weights is None else weights
    programs, tile = tiling(batch, height, width, channels)
    arguments = values, faces, face, weights, slopes, *indexed_sizes(values, faces), height, width
    return programs, arguments, {"CHANNELS": channels, "WEIGHT_CHANNELS": weights.shape[3], **tile}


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
    value_count: tl.int32,
    value_stride: tl.int32,
    height: tl.int32,
    width: tl.int32,
    CHANNELS: tl.constexpr,
    WEIGHT_CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = pixel_tile(height, width, TILE)
    indexed = Indexed(faces, face_count, face_stride, value_count, value_stride)
    rows = corner_rows(indexed, tile.view, load_face(face_image, tile.index, tile.inside))
    first, second = load_pair(weights, slopes, tile, rows.valid, WEIGHT_CHANNELS)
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
    value_count: tl.int32,
    value_stride: tl.int32,
    height: tl.int32,
    width: tl.int32,
    PADDED: tl.constexpr,
    CHANNELS: tl.constexpr,
    WEIGHT_CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = pixel_tile(height, width, TILE)
    indexed = Indexed(faces, face_count, face_stride, value_count, value_stride)
    rows = corner_rows(indexed, tile.view, load_face(face_image, tile.index, tile.inside))
    zeros = tl.zeros([TILE.pixels, lanes_for(CHANNELS)], tl.float32)
    grad_value, grad_dx, grad_dy = zeros, zeros, zeros
    if grad_image is not None:
        grad_value = load_rows(grad_image, tile.index, rows.valid, CHANNELS)
    if grad_derivatives is not None:
        pairs = load_rows(grad_derivatives, tile.index, rows.valid, 2 * CHANNELS)
        grad_dx, grad_dy = tl.split(tl.reshape(pairs, [TILE.pixels, lanes_for(CHANNELS), 2]))
    grad = Varying(grad_value, grad_dx, grad_dy)
    if grad_weights is not None or grad_slopes is not None:
        grad_first, grad_second = weights_vjp(values, rows, grad, CHANNELS)
        store_pair(grad_weights, grad_slopes, tile, grad_first, grad_second, WEIGHT_CHANNELS)
    if grad_values is not None and any_lane(rows.valid):
        first, second = load_pair(weights, slopes, tile, rows.valid, WEIGHT_CHANNELS)
        scatter_values_vjp(grad_values, rows, first, second, grad, PADDED)
