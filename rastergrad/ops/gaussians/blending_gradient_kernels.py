"""The backward pass of the blend: a program for each segment, from front to back.

Sums over a tile's pixels are products of matrices, which tensor cores make in place of a warp's
shuffles. Six moments of an alpha's gradient give those of the centre and the footprint.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from rastergrad.ops.blocks.arrays import load_or, stack4, unstack4
from rastergrad.ops.blocks.broadcasts import Published, from_lanes, publish
from rastergrad.ops.blocks.scatter import scatter_add, scatter_rows
from rastergrad.ops.formulas.xp_triton import quotient
from rastergrad.ops.gaussians import footprints
from rastergrad.ops.gaussians.footprints import Footprint, Moments
from rastergrad.ops.gaussians.group_kernels import (
    FEW_CHANNELS,
    GROUP,
    Batch,
    Blend,
    Group,
    Image,
    Tile,
    alphas,
    first_batch,
    for_all_pixels,
    group_of,
    is_disc,
    load_ahead,
    load_features,
    pixel_offsets,
    row_of,
    size_of,
    tile_of,
    weights,
)
from rastergrad.ops.gaussians.list_kernels import formulas
from rastergrad.ops.gaussians.segment_kernels import Segments, load_span, state_of
from rastergrad.ops.runtime.launch import Pointer, kernel

MAX_ALPHA, DISC_SLOPE = tl.constexpr(footprints.MAX_ALPHA), tl.constexpr(footprints.DISC_SLOPE)
# Triton's interpreter cannot multiply bfloat16.
_FACTOR_TYPE = tl.constexpr(tl.float32 if triton.knobs.runtime.interpret else tl.bfloat16)


class Upstream(NamedTuple):
    """The gradient of a tile's colours, in the forms that the products take."""

    color: tl.tensor  # [lanes, P]
    channels: tl.tuple  # [P], if they are few
    high: tl.tensor  # [P, lanes], as `_paired` and `_in_two` give it
    low: tl.tensor


@triton.jit
def _paired(block: tl.tensor) -> tl.tensor:
    """[*, P] with a thread's two pixels side by side, so that they move as one word."""
    halves = tl.reshape(block, [block.shape[0], 2, block.shape[1] // 2])
    return tl.reshape(tl.permute(halves, 0, 2, 1), block.shape)


@triton.jit
def _truncated(values: tl.tensor) -> tl.tensor:
    """To bfloat16, by dropping bits. Rounding would take an instruction of a quarter the rate."""
    upper = (values.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16)
    return upper.to(tl.bfloat16, bitcast=True).to(_FACTOR_TYPE)


@triton.jit
def _in_two(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two terms that tensor cores take, and whose sum has the leading 16 bits."""
    leading = (values.to(tl.uint32, bitcast=True) & 0xFFFF0000).to(tl.float32, bitcast=True)
    return _truncated(values), _truncated(values - leading)


@triton.jit
def _monomials(SIDE: tl.constexpr) -> tl.tensor:
    """[P, 8] the factors of `Moments`, about the middle of a tile, and two columns to spare."""
    x, y = pixel_offsets(SIDE)
    x, y, column = x[None, :], y[None, :], tl.arange(0, 8)[:, None]
    first = tl.where(column == 0, 1.0, tl.where((column == 2) | (column == 5), y, x))
    second = tl.where(column < 3, 1.0, tl.where(column == 3, x, y))
    return tl.trans(_paired(first * second).to(_FACTOR_TYPE))


@triton.jit
def _moments(values: tl.tensor, monomials: tl.tensor) -> Moments:
    """[G] of `values` [G, P]."""
    high, low = _in_two(_paired(values))
    sums = tl.dot(high, monomials, tl.dot(low, monomials))
    even, odd = tl.split(tl.reshape(sums, [GROUP, 4, 2]))
    total, y, xy, _ = unstack4(even)
    x, xx, yy, _ = unstack4(odd)
    return Moments(total, x, y, xx, xy, yy)


@triton.jit
def _channel_of(image: Pointer, blend: Blend, tile: Tile, channel: tl.tensor) -> tl.tensor:
    """[P], or zeros if there is no `image`."""
    return load_or(image, tile.pixel * blend.splats.channels + channel, tile.inside, 0.0)


@triton.jit
def _load_upstream(grad: Pointer, blend: Blend, tile: Tile) -> Upstream:
    channel = tl.arange(0, blend.lanes)[:, None]
    present = tile.inside[None, :] & (channel < blend.splats.channels)
    color = load_or(grad, tile.pixel[None, :] * blend.splats.channels + channel, present, 0.0)
    channels: tl.tuple = ()
    if blend.lanes == FEW_CHANNELS:
        for each in tl.static_range(blend.splats.channels):
            channels += (_channel_of(grad, blend, tile, each),)
    high, low = _in_two(_paired(color))
    return Upstream(color, channels, tl.trans(high), tl.trans(low))


@triton.jit
def _state_before(
    segments: Segments, segment: tl.tensor, blend: Blend, tile: Tile, image: Image, grad: Image
) -> tuple[tl.tensor, tl.tensor]:
    """The transmittance [P], and what the Gaussians from there on add to the loss."""
    state, transmittance = state_of(segments, segment, blend), tile.inside.to(tl.float32)
    has_note = tl.zeros_like(tile.pixel) + segment >= segments.tiles
    transmittance = tl.load(state + blend.splats.channels * state.shape[0], has_note, transmittance)
    rest = tl.zeros_like(transmittance)
    for channel in range(blend.splats.channels):
        color = _channel_of(image.color, blend, tile, channel)
        color -= tl.load(state + channel * state.shape[0], has_note, other=0.0)
        rest += color * _channel_of(grad.color, blend, tile, channel)
    if grad.alpha is not None:
        coverage = tl.load(image.alpha + tile.pixel, tile.inside, other=0.0) - (1 - transmittance)
        rest += coverage * tl.load(grad.alpha + tile.pixel, tile.inside, other=0.0)
    return transmittance, rest


@triton.jit
def _features_vjp(weight: tl.tensor, grad: Upstream) -> tl.tensor:
    """[G, lanes] from weights [G, P]."""
    high, low = _in_two(_paired(weight))
    return tl.dot(high, grad.high, tl.dot(low, grad.high, tl.dot(high, grad.low)))


@triton.jit
def _weights_vjp(blend: Blend, tile: Tile, group: Group, grad: Upstream) -> tl.tensor:
    """[G, P] for the colours alone."""
    if blend.lanes == FEW_CHANNELS:
        total = group.channels[0] * grad.channels[0][None, :]
        for channel in tl.static_range(1, blend.splats.channels):
            total += group.channels[channel] * grad.channels[channel][None, :]
        return total
    else:
        features = load_features(blend, tile, group)
        return tl.dot(features, grad.color, input_precision=blend.precision)


@triton.jit
def _alphas_vjp(
    blend: Blend, group: Group, alpha: tl.tensor, live: tl.tensor, added: tl.tensor, rest: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Of their logarithms [G, P], from what each has `added` to the loss; and the new `rest`.

    `rest` [P] is what the Gaussians still to come add. An alpha in front of them scales it.
    """
    is_first = tl.arange(0, GROUP)[:, None] == 0
    minus_rest = tl.cumsum(tl.where(is_first, added - rest[None, :], added), 0)
    grad = tl.where(alpha < MAX_ALPHA, added + minus_rest * quotient(live, 1 - alpha), 0.0)
    if blend.has_discs:
        grad *= tl.where(is_disc(blend, group) & (alpha > 0), 1 / alpha * DISC_SLOPE, 1.0)
    return grad, -row_of(minus_rest, GROUP - 1)


@triton.jit
def _ellipses_of(batch: Batch, tile: Tile) -> Published:
    """Their centres, from the tile's middle, and their footprints."""
    center = batch.x - tile.x, batch.y - tile.y
    return Published(*publish(center + batch.footprint))


@triton.jit
def _footprints_vjp(
    ellipses: Published, first: tl.tensor, moments: Moments
) -> tuple[tl.tensor, tl.tensor]:
    """Of a group's centres [G, 2] and footprints [G, 4]."""
    x, y, a, b, c, opacity = from_lanes(ellipses, first + tl.arange(0, GROUP))
    about_centers = formulas.moments_about(moments, x, y)
    grad_x, grad_y, grad = formulas.alpha_vjp(Footprint(a, b, c, opacity), about_centers)
    return tl.join(grad_x, grad_y), stack4(*grad)


@triton.jit
def _absolute_gradients(
    blend: Blend, group: Group, grad_log_alpha: tl.tensor, monomials: tl.tensor
) -> tl.tensor:
    """[G, 2] of the centres."""
    x, y = pixel_offsets(blend.screen.tile)
    slope_x, slope_y = formulas.log_alpha_slopes(group.falloff, x[None, :], y[None, :])
    along_x = _moments(tl.abs(grad_log_alpha * slope_x), monomials).total
    return tl.join(along_x, _moments(tl.abs(grad_log_alpha * slope_y), monomials).total)


@kernel
def blend_backward(
    grad_centers: Pointer,
    grad_footprints: Pointer,
    grad_features: Pointer,
    grad_absolute: Pointer,
    grad: Image,
    image: Image,
    segments: Segments,
    blend: Blend,
) -> None:
    channels: tl.constexpr = blend.splats.channels
    segment = tl.program_id(0)
    number, start, end = load_span(segments, segment)
    if start == end:
        return
    tile, channel = tile_of(blend, number), tl.arange(0, blend.lanes)
    batch, pick = first_batch(blend, tile, start, end)
    transmittance, rest = _state_before(segments, segment, blend, tile, image, grad)
    upstream, monomials = _load_upstream(grad.color, blend, tile), _monomials(blend.screen.tile)
    grad_alpha = load_or(grad.alpha, tile.pixel, tile.inside, 0.0)

    while size_of(batch) > 0:
        coming, pick = load_ahead(blend, tile, pick, end)
        slot, size, published = 0, size_of(batch), for_all_pixels(batch, tile)
        ellipses = _ellipses_of(batch, tile)
        while slot < size:
            group = group_of(batch, published, slot)
            alpha = alphas(blend, tile, group)
            live, weight, transmittance = weights(alpha, transmittance)
            grad_weight = _weights_vjp(blend, tile, group, upstream)
            if grad.alpha is not None:
                grad_weight += grad_alpha[None, :]
            grad_log_alpha, rest = _alphas_vjp(
                blend, group, alpha, live, weight * grad_weight, rest
            )
            # Before any atomic, whose branch would keep their terms in registers.
            moments = _moments(grad_log_alpha, monomials)
            if grad_absolute is not None:
                sizes = _absolute_gradients(blend, group, grad_log_alpha, monomials)
            index, exists = group.index, group.index >= 0
            if grad_features is not None:
                sums = _features_vjp(weight, upstream)
                rows = (tile.view * blend.splats.feature_stride + index)[:, None]
                mask = (index[:, None] >= 0) & (channel[None, :] < channels)
                scatter_add(grad_features, rows * channels + channel[None, :], sums, mask)
            row = tile.view * blend.splats.per_view + index
            if grad_absolute is not None:
                scatter_rows(grad_absolute, row, sizes, exists, 2)
            grad_center, grad_footprint = _footprints_vjp(ellipses, slot, moments)
            if grad_centers is not None:
                scatter_rows(grad_centers, row, grad_center, exists, 2)
            if grad_footprints is not None:
                scatter_rows(grad_footprints, row, grad_footprint, exists, 4)
            slot += GROUP
        batch = coming
