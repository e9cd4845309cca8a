"""Compositing on CUDA: a lane walks each pixel's slots."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.arrays import lanes_for, load_rows, store_rows
from rastergrad.ops.blocks.scatter import launch_scatter, padded_like, scatter_rows, unpadded
from rastergrad.ops.blocks.tiles import Tile, Tiles, own_tile, tiles_over
from rastergrad.ops.points import compositing
from rastergrad.ops.points.compositing import Options
from rastergrad.ops.points.disc_kernels import discs, feature_stride
from rastergrad.ops.runtime.definition import Backward, Tensors
from rastergrad.ops.runtime.launch import Pointer, empty_like, kernel

LEAST_TOTAL = tl.constexpr(compositing.LEAST_TOTAL)
# Slots that are scanned, or cleared, at a time.
RUN = tl.constexpr(8)


class Layers(NamedTuple):
    features: Pointer  # [1 or B, rows, channels]
    point: Pointer  # [B, H, W, k]
    alphas: Pointer  # [B, H, W, k]
    stride: int  # rows of features from one view to the next
    k: int
    rows: int
    channels: tl.constexpr
    mode: tl.constexpr


def _layers(options: Options, features: Tensor, point: Tensor, alphas: Tensor) -> Layers:
    (rows, channels), stride, k = features.shape[-2:], feature_stride(features), point.shape[3]
    return Layers(features, point, alphas, stride, k, rows, channels, options.mode)


def forward(options: Options, features: Tensor, point: Tensor, alphas: Tensor) -> Tensors:
    layers = _layers(options, features, point, alphas)
    image = alphas.new_empty(*point.shape[:3], layers.channels)
    _composite(tiles_over(point.shape, layers.channels), image, layers)
    return (image,)


def backward(options: Options, call: Backward) -> Tensors:
    layers, (features, _, alphas), (grad,) = _layers(options, *call.inputs), call.wanted, call.grads
    padded, grad_alphas = padded_like(layers.features), empty_like(alphas)
    scratch = empty_like(layers.alphas) if options.mode == "alpha" else None
    tiles, like = tiles_over(grad.shape, layers.channels), [None if features is None else padded]
    (grad_features,) = launch_scatter(
        _composite_backward, tiles, like, grad_alphas, scratch, grad, layers, padded.shape[-1]
    )
    return unpadded(grad_features, features), None, grad_alphas


class Slots(NamedTuple):
    """A tile's part of the `Layers`."""

    point: Pointer  # [N] at each pixel's first slot
    alphas: Pointer  # [N]
    inside: tl.tensor  # [N]
    first_row: tl.tensor  # of the view's features


@triton.jit
def _own_slots(layers: Layers, tile: Tile) -> Slots:
    first, first_row = tile.index * layers.k, tile.view * layers.stride
    return Slots(layers.point + first, layers.alphas + first, tile.inside, first_row)


@triton.jit
def _used_slots(layers: Layers, slots: Slots) -> tl.tensor:
    """The number of slots after which all of the tile's are empty."""
    used, k = tl.zeros([slots.inside.shape[0], RUN], tl.int32), layers.k
    for first in range(0, k, RUN):
        slot = first + tl.arange(0, RUN)[None, :]
        point = tl.load(slots.point[:, None] + slot, slots.inside[:, None] & (slot < k), other=-1)
        tl.device_assert(point < layers.rows, "a fragment's point is out of range")
        used = tl.where(point >= 0, slot + 1, used)
    return tl.max(used)


@triton.jit
def _layer(layers: Layers, slots: Slots, slot: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Whether each pixel's slot is filled, its row of the features, and its alpha or 0."""
    point = tl.load(slots.point + slot, slots.inside, other=-1)
    alpha = tl.load(slots.alphas + slot, slots.inside, other=0.0)
    filled = (point >= 0) & (point < layers.rows)
    return filled, slots.first_row + point, tl.where(filled, alpha, 0.0)


@triton.jit
def _clear_slots(array: Pointer, tile: Tile, start: tl.tensor, k: tl.tensor) -> None:
    for first in range(start, k, RUN):
        slot = first + tl.arange(0, RUN)[None, :]
        tl.store(array + tile.index[:, None] * k + slot, 0.0, tile.inside[:, None] & (slot < k))


@kernel
def _composite(tiles: Tiles, image: Pointer, layers: Layers) -> None:
    tile, total = own_tile(tiles), tl.zeros([tiles.pixels], tl.float32)
    color = tl.zeros([tiles.pixels, lanes_for(layers.channels)], tl.float32)
    slots, transmittance = _own_slots(layers, tile), total + 1
    for slot in range(_used_slots(layers, slots)):
        filled, row, alpha = _layer(layers, slots, slot)
        weight = (alpha * transmittance)[:, None]
        color += weight * load_rows(layers.features, row, filled, layers.channels)
        total += alpha
        if layers.mode == "alpha":
            transmittance *= 1 - alpha
    if layers.mode == "normalized":
        color /= tl.maximum(total, LEAST_TOTAL)[:, None]
    store_rows(image, tile.index, color, tile.inside, layers.channels)


@kernel
def _composite_backward(
    tiles: Tiles,
    grad_features: Pointer,  # [*, PADDED]
    grad_alphas: Pointer,
    scratch: Pointer,  # room for the transmittance in front of each fragment, as [B, K, H, W]
    grad_image: Pointer,
    layers: Layers,
    PADDED: tl.constexpr,
) -> None:
    tile = own_tile(tiles)
    slots = _own_slots(layers, tile)
    used, plane = _used_slots(layers, slots), tile.height.to(tl.int64) * tile.width
    wanted = tl.where(used > 0, tile.inside, False)
    grad = load_rows(grad_image, tile.index, wanted, layers.channels)
    # In every mode a weight is `alpha * scale`, and `over_vjp` gives the alpha's gradient.
    scale, behind = tl.full([tiles.pixels], 1.0, tl.float32), tl.zeros([tiles.pixels], tl.float32)
    if layers.mode == "alpha":
        transmittances = scratch + tile.view * (layers.k - 1) * plane + tile.index
        for slot in range(used):
            tl.store(transmittances + slot * plane, scale, tile.inside)
            scale *= 1 - _layer(layers, slots, slot)[2]
        tl.debug_barrier()
    elif layers.mode == "normalized":
        total = tl.zeros([tiles.pixels], tl.float32)
        for slot in range(used):
            filled, row, alpha = _layer(layers, slots, slot)
            features = load_rows(layers.features, row, filled, layers.channels)
            behind += alpha * tl.sum(grad * features, 1)
            total += alpha
        scale = 1 / tl.maximum(total, LEAST_TOTAL)
        behind = tl.where(total >= LEAST_TOTAL, behind * scale, 0.0)

    for step in range(used):
        slot = used - 1 - step
        filled, row, alpha = _layer(layers, slots, slot)
        if layers.mode == "alpha":
            scale = tl.load(transmittances + slot * plane, tile.inside, other=0.0)
        if grad_alphas is not None:
            grad_weight = tl.sum(grad * load_rows(layers.features, row, filled, layers.channels), 1)
            grad_alpha, blend = discs.over_vjp(alpha, scale, grad_weight, behind)
            target = grad_alphas + tile.index * layers.k + slot
            tl.store(target, tl.where(filled, grad_alpha, 0.0), tile.inside)
            if layers.mode == "alpha":
                behind = blend
        if grad_features is not None:
            scatter_rows(grad_features, row, (alpha * scale)[:, None] * grad, filled, PADDED)
    if grad_alphas is not None:
        _clear_slots(grad_alphas, tile, used, layers.k)
