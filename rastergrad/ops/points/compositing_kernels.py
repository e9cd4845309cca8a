"""Compositing on CUDA: a lane walks each pixel's slots."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.scatter import launch_scatter, padded_like, scatter_add, unpadded
from rastergrad.ops.blocks.tiles import (
    Tile,
    lanes_for,
    load_rows,
    pixel_tile,
    row_offsets,
    store_rows,
    tiling,
)
from rastergrad.ops.points import compositing
from rastergrad.ops.points.compositing import Options
from rastergrad.ops.points.disc_kernels import discs, feature_stride
from rastergrad.ops.runtime.definition import Backward, Tensors
from rastergrad.ops.runtime.launch import Pointer, empty_if, kernel

LEAST_TOTAL = tl.constexpr(compositing.LEAST_TOTAL)
# Slots that are scanned, or cleared, at a time.
RUN = tl.constexpr(8)


def forward(options: Options, features: Tensor, point: Tensor, alphas: Tensor) -> Tensors:
    image = alphas.new_empty(*point.shape[:3], features.shape[-1])
    programs, sizes, constants = _layout(options, features, point)
    _composite(programs, image, features, point, alphas, *sizes, **constants)
    return (image,)


def backward(options: Options, call: Backward) -> Tensors:
    features, point, alphas = call.inputs
    padded, grad_alphas = padded_like(features), empty_if(call.needed[2], alphas)
    programs, sizes, constants = _layout(options, features, point)
    lights = alphas.new_empty(alphas.numel()) if options.mode == "alpha" else None
    (grad_features,) = launch_scatter(
        _composite_backward,
        programs,
        [padded if call.needed[0] else None],
        *(grad_alphas, lights, call.grads[0], *call.inputs, *sizes),
        PADDED=padded.shape[-1],
        **constants,
    )
    return unpadded(grad_features, features), None, grad_alphas


def _layout(
    options: Options, features: Tensor, point: Tensor
) -> tuple[int, tuple[int, ...], dict[str, Any]]:
    (batch, height, width, k), (count, channels) = point.shape, features.shape[-2:]
    programs, tile = tiling(batch, height, width, channels)
    sizes = count, feature_stride(features), height, width, k
    return programs, sizes, {"CHANNELS": channels, "MODE": options.mode, **tile}


class Layers(NamedTuple):
    """A tile's fragments."""

    point: Pointer  # [N] at each pixel's first slot
    alphas: Pointer  # [N]
    inside: tl.tensor  # [N]
    count: tl.tensor  # of points
    first_row: tl.tensor  # of the view's features


@triton.jit
def _used_slots(layers: Layers, k: tl.tensor) -> tl.tensor:
    """The number of slots after which all of the tile's are empty."""
    used = tl.zeros([layers.inside.shape[0], RUN], tl.int32)
    for first in range(0, k, RUN):
        slot = first + tl.arange(0, RUN)[None, :]
        point = tl.load(layers.point[:, None] + slot, layers.inside[:, None] & (slot < k), other=-1)
        tl.device_assert(point < layers.count, "a fragment's point is out of range")
        used = tl.where(point >= 0, slot + 1, used)
    return tl.max(used)


@triton.jit
def _layer(layers: Layers, slot: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Whether each pixel's slot is filled, its row of the features, and its alpha or 0."""
    point = tl.load(layers.point + slot, layers.inside, other=-1)
    alpha = tl.load(layers.alphas + slot, layers.inside, other=0.0)
    filled = (point >= 0) & (point < layers.count)
    return filled, layers.first_row + point, tl.where(filled, alpha, 0.0)


@triton.jit
def _clear_slots(array: Pointer, tile: Tile, start: tl.tensor, k: tl.tensor) -> None:
    for first in range(start, k, RUN):
        slot = first + tl.arange(0, RUN)[None, :]
        tl.store(array + tile.index[:, None] * k + slot, 0.0, tile.inside[:, None] & (slot < k))


@kernel
def _composite(
    out_image: Pointer,
    features: Pointer,
    point: Pointer,
    alphas: Pointer,
    count: tl.int32,
    stride: tl.int32,
    height: tl.int32,
    width: tl.int32,
    k: tl.int32,
    CHANNELS: tl.constexpr,
    MODE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = pixel_tile(height, width, TILE)
    first = tile.index * k
    layers = Layers(point + first, alphas + first, tile.inside, count, tile.view * stride)
    color = tl.zeros([TILE.pixels, lanes_for(CHANNELS)], tl.float32)
    light, total = tl.full([TILE.pixels], 1.0, tl.float32), tl.zeros([TILE.pixels], tl.float32)
    for slot in range(_used_slots(layers, k)):
        filled, row, alpha = _layer(layers, slot)
        color += (alpha * light)[:, None] * load_rows(features, row, filled, CHANNELS)
        total += alpha
        if MODE == "alpha":
            light *= 1 - alpha
    if MODE == "normalized":
        color /= tl.maximum(total, LEAST_TOTAL)[:, None]
    store_rows(out_image, tile.index, color, tile.inside, CHANNELS)


@kernel
def _composite_backward(
    grad_features: Pointer,  # [*, PADDED]
    grad_alphas: Pointer,
    lights: Pointer,  # room for the light that reaches each fragment, as [B, K, H, W]
    grad_image: Pointer,
    features: Pointer,
    point: Pointer,
    alphas: Pointer,
    count: tl.int32,
    stride: tl.int32,
    height: tl.int32,
    width: tl.int32,
    k: tl.int32,
    PADDED: tl.constexpr,
    CHANNELS: tl.constexpr,
    MODE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = pixel_tile(height, width, TILE)
    first, plane = tile.index * k, height.to(tl.int64) * width
    layers = Layers(point + first, alphas + first, tile.inside, count, tile.view * stride)
    used = _used_slots(layers, k)
    grad = load_rows(grad_image, tile.index, tl.where(used > 0, tile.inside, False), CHANNELS)
    # In every mode a weight is `alpha * light`, and the alpha's gradient `light * (gain - behind)`.
    light, behind = tl.full([TILE.pixels], 1.0, tl.float32), tl.zeros([TILE.pixels], tl.float32)
    if MODE == "alpha":
        own_lights = lights + tile.view * (k - 1) * plane + tile.index
        for slot in range(used):
            tl.store(own_lights + slot * plane, light, tile.inside)
            light *= 1 - _layer(layers, slot)[2]
        tl.debug_barrier()
    elif MODE == "normalized":
        total = tl.zeros([TILE.pixels], tl.float32)
        for slot in range(used):
            filled, row, alpha = _layer(layers, slot)
            behind += alpha * tl.sum(grad * load_rows(features, row, filled, CHANNELS), 1)
            total += alpha
        light = 1 / tl.maximum(total, LEAST_TOTAL)
        behind = tl.where(total >= LEAST_TOTAL, behind * light, 0.0)

    for step in range(used):
        slot = used - 1 - step
        filled, row, alpha = _layer(layers, slot)
        if MODE == "alpha":
            light = tl.load(own_lights + slot * plane, tile.inside, other=0.0)
        if grad_alphas is not None:
            gain = tl.sum(grad * load_rows(features, row, filled, CHANNELS), 1)
            grad_alpha, blend = discs.over_vjp(alpha, light, gain, behind)
            tl.store(grad_alphas + first + slot, tl.where(filled, grad_alpha, 0.0), tile.inside)
            if MODE == "alpha":
                behind = blend
        if grad_features is not None:
            offsets, adding = row_offsets(row, filled, PADDED)
            scatter_add(grad_features, offsets, (alpha * light)[:, None] * grad, adding)
    if grad_alphas is not None:
        _clear_slots(grad_alphas, tile, used, k)
