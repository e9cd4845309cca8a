"""Planar interpolation on CUDA."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.scatter import launch_scatter, padded_like, unpadded
from rastergrad.ops.blocks.tiles import (
    Tile,
    any_lane,
    lanes_for,
    load_planes,
    pixel_tile,
    stack4,
    store_planes,
    tiling,
    unstack4,
)
from rastergrad.ops.planar.interpolation import Options
from rastergrad.ops.planar.vertex_kernels import pixel_space
from rastergrad.ops.runtime.launch import Pointer, empty_if, kernel
from rastergrad.ops.runtime.op import Tensors
from rastergrad.ops.triangles.corner_kernels import (
    Indexed,
    corner_rows,
    indexed_sizes,
    load_corners,
    load_face,
    only_where,
    scatter_corners,
)


def forward(options: Options, *inputs: Tensor) -> Tensors:
    values, _, face, weights = inputs
    image = weights.new_empty(face.shape[0], values.shape[2], *face.shape[1:])
    programs, arguments, constants = _layout(inputs, per_lane=2)
    _interpolate(programs, image, *arguments, **constants)
    return (image,)


def backward(
    options: Options,
    needed: Sequence[bool],
    inputs: Sequence[Tensor],
    kept: Tensors,
    grads: Tensors,
) -> Tensors:
    padded, grad_weights = padded_like(inputs[0]), empty_if(needed[3], inputs[3])
    programs, arguments, constants = _layout(inputs, per_lane=1)
    (grad_values,) = launch_scatter(
        _interpolate_backward,
        programs,
        [padded if needed[0] else None],
        *(grad_weights, grads[0], *arguments),
        PADDED=padded.shape[2],
        **constants,
    )
    return unpadded(grad_values, inputs[0]), None, None, grad_weights


def _layout(inputs: Sequence[Tensor], per_lane: int) -> tuple[int, tuple[Any, ...], dict[str, Any]]:
    values, faces, face, _ = inputs
    (batch, height, width), channels = face.shape, values.shape[2]
    programs, tile = tiling(batch, height, width, channels, per_lane)
    arguments = *inputs, *indexed_sizes(values, faces), height, width
    return programs, arguments, {"CHANNELS": channels, **tile}


@triton.jit
def _load_weights(weights: Pointer, tile: Tile, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    """Each [N, 1]."""
    first, second, third, _ = unstack4(load_planes(weights, tile, mask, 3))
    return first[:, None], second[:, None], third[:, None]


@kernel
def _interpolate(
    out_image: Pointer,
    values: Pointer,
    faces: Pointer,
    face_image: Pointer,
    weights: Pointer,
    face_count: tl.int32,
    face_stride: tl.int32,
    value_count: tl.int32,
    value_stride: tl.int32,
    height: tl.int32,
    width: tl.int32,
    CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = pixel_tile(height, width, TILE)
    indexed = Indexed(faces, face_count, face_stride, value_count, value_stride)
    rows = corner_rows(indexed, tile.view, load_face(face_image, tile.index, tile.inside))
    a, b, c = load_corners(values, rows, CHANNELS)
    first, second, third = _load_weights(weights, tile, rows.valid)
    x, y = pixel_space.centred(tile.column, width), pixel_space.centred(tile.row, height)
    place = tl.where(tl.arange(0, lanes_for(CHANNELS))[None, :] % 2 == 0, x[:, None], y[:, None])
    image = tl.where(rows.valid[:, None], a * first + b * second + c * third, place)
    store_planes(out_image, tile, image, CHANNELS)


@kernel
def _interpolate_backward(
    grad_values: Pointer,
    grad_weights: Pointer,
    grad_image: Pointer,
    values: Pointer,
    faces: Pointer,
    face_image: Pointer,
    weights: Pointer,
    face_count: tl.int32,
    face_stride: tl.int32,
    value_count: tl.int32,
    value_stride: tl.int32,
    height: tl.int32,
    width: tl.int32,
    PADDED: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = pixel_tile(height, width, TILE)
    indexed = Indexed(faces, face_count, face_stride, value_count, value_stride)
    rows = corner_rows(indexed, tile.view, load_face(face_image, tile.index, tile.inside))
    grad = load_planes(grad_image, tile, rows.valid, CHANNELS)
    if grad_weights is not None:
        a, b, c = load_corners(values, rows, CHANNELS)
        by_a, by_b, by_c = tl.sum(grad * a, 1), tl.sum(grad * b, 1), tl.sum(grad * c, 1)
        store_planes(grad_weights, tile, stack4(by_a, by_b, by_c, by_c), 3)
    if grad_values is not None:
        # The gradient of visibility, which comes this way, is zero but at outlines.
        rows = only_where(rows, tl.max((grad != 0).to(tl.int32), 1) != 0)
        if any_lane(rows.valid):
            first, second, third = _load_weights(weights, tile, rows.valid)
            scatter_corners(grad_values, rows, grad * first, grad * second, grad * third, PADDED)
