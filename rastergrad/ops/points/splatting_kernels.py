"""The fused point op on CUDA. Tiles walk their bins, and each pixel blends the points it meets.

Backward walks the same entries in reverse, from each pixel's last. It recovers the light in front
of a point by dividing out the point's clearness, which is never 0.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.scatter import (
    aggregate,
    launch_scatter,
    padded_like,
    scatter_add,
    unpadded,
)
from rastergrad.ops.blocks.tiles import (
    Tile,
    any_lane,
    load_or,
    load_rows,
    pixel_tile,
    stack4,
    store_rows,
    unstack4,
)
from rastergrad.ops.points.binning_kernels import (
    BATCH,
    bin_points,
    covering,
    depth_bound,
    pop_lowest,
    tile_launch,
    tile_span,
)
from rastergrad.ops.points.coverage import Geometry
from rastergrad.ops.points.disc_kernels import (
    Cloud,
    cloud_scalars,
    crowd_of,
    discs,
    feature_stride,
    load_point,
    scatter_clip,
    scatter_pooled,
    value_row,
    value_stride,
)
from rastergrad.ops.points.discs import Disc, Frame, Point
from rastergrad.ops.points.insertion_kernels import few_and_small, insert_points
from rastergrad.ops.points.splatting import Options
from rastergrad.ops.runtime.definition import Backward, Tensors
from rastergrad.ops.runtime.launch import Pointer, batch_stride, exact_kernel, power_of_two

# A warp's registers hold this many channels of its tile. It walks again for each further group.
MOST_LANES = 32


def forward(options: Options, clip: Tensor, *others: Any) -> Tensors:
    shape, features = (len(clip), *options.coverage.frame[:2]), others[3]
    scene = options.coverage, Geometry(clip, *others[:3])
    # Without spans, each pixel has entries of its own.
    bins = (insert_points(*scene), None) if few_and_small(*scene) else bin_points(*scene)
    color, alpha = clip.new_empty(*shape, features.shape[-1]), clip.new_empty(*shape, 1)
    depth, ends = clip.new_empty(*shape), clip.new_empty(*shape, 4)
    point = clip.new_empty(*shape, dtype=torch.int32)
    programs, arguments, constants = _layout(options, clip, *others)
    _splat(programs, color, alpha, depth, point, ends, *bins, *arguments, **constants)
    return color, alpha, depth, point, ends, *bins


def backward(options: Options, call: Backward) -> Tensors:
    clip, radii, _, _, features, opacities = call.inputs
    padded = padded_like(features)
    targets = zip(
        (clip, radii, padded, opacities), (*call.needed[:2], *call.needed[4:]), strict=True
    )
    programs, arguments, constants = _layout(options, *call.inputs)
    grad_clip, grad_radii, grad_features, grad_opacities = launch_scatter(
        _splat_backward,
        programs,
        [target if need else None for target, need in targets],
        *(*call.grads[:3], *call.kept, *arguments),
        PADDED=padded.shape[-1],
        **constants,
    )
    return grad_clip, grad_radii, None, None, unpadded(grad_features, features), grad_opacities


def _layout(options: Options, *inputs: Any) -> tuple[int, tuple[Any, ...], dict[str, Any]]:
    geometry, (features, opacities) = Geometry(*inputs[:4]), inputs[4:]
    programs, tile = tile_launch(options.coverage, len(geometry.clip))
    arguments = (
        *(*inputs, *cloud_scalars(options.coverage, geometry)),
        *(batch_stride(geometry.near), batch_stride(geometry.far), feature_stride(features)),
        *(value_stride(opacities), options.opacity, options.coverage.k),
    )
    channels = features.shape[-1]
    lanes = min(power_of_two(channels), MOST_LANES)
    return programs, arguments, {"CHANNELS": channels, "LANES": lanes, **tile}


class Opacities(NamedTuple):
    each: Pointer
    stride: tl.tensor  # from one view to the next
    common: tl.tensor


class Fragment(NamedTuple):
    """A point at each of a tile's pixels."""

    index: tl.tensor  # -1 for none
    point: Point
    disc: Disc
    opacity: tl.tensor
    alpha: tl.tensor


@triton.jit
def _own_entries(
    entries: Pointer, spans: Pointer, tile: Tile, frame: Frame, k: tl.tensor, TILE: tl.constexpr
) -> tuple[Pointer, tl.tensor, tl.tensor]:
    """The tile's list, or each pixel's, and the start and end of its entries."""
    if spans is None:
        return entries + tile.index * k, k * 0, k
    else:
        start, end = tile_span(spans, tile, frame, TILE)
        return entries, start, end


@triton.jit
def _hits(
    cloud: Cloud, tile: Tile, spans: Pointer, entries: Pointer, left: tl.tensor, STEP: tl.constexpr
) -> tl.tensor:
    """As `covering`. A pixel's own entries all cover it."""
    if spans is None:
        return tl.where(tile.inside, (1 << left) - 1, 0)
    else:
        return covering(cloud, tile, entries, left, STEP)


@triton.jit
def _fragment(
    cloud: Cloud, opacities: Opacities, tile: Tile, entry: Pointer, mask: tl.tensor
) -> Fragment:
    index = tl.load(entry, mask, other=-1).to(tl.int32)
    mask = index >= 0
    point = load_point(cloud, tile.view, index, mask)
    disc = discs.project(point, cloud.frame)
    opacity = load_or(
        opacities.each, value_row(opacities.stride, tile.view, index), mask, opacities.common
    )
    return Fragment(index, point, disc, opacity, discs.alpha(disc, opacity, tile.row, tile.column))


@triton.jit
def _channels(
    row: tl.tensor, mask: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Offsets and mask [N, LANES] of the channels from `first` on, in a [*, COUNT] array."""
    channel = tl.multiple_of(first, LANES) + tl.arange(0, LANES)[None, :]
    return row[:, None] * COUNT + channel, mask[:, None] & (channel < COUNT)


@exact_kernel
def _splat(
    out_color: Pointer,
    out_alpha: Pointer,
    out_depth: Pointer,
    out_point: Pointer,
    out_ends: Pointer,  # [B, H, W, 4] light passed, sums of z and w, and the last entry's bits
    entries: Pointer,
    spans: Pointer,
    clip: Pointer,
    radii: Pointer,
    near_map: Pointer,
    far_map: Pointer,
    features: Pointer,
    each_opacity: Pointer,
    count: tl.int32,
    radii_stride: tl.int32,
    radius: tl.float32,
    height: tl.int32,
    width: tl.int32,
    perspective: tl.float32,
    near_stride: tl.int32,
    far_stride: tl.int32,
    features_stride: tl.int32,
    opacity_stride: tl.int32,
    opacity: tl.float32,
    k: tl.int32,
    CHANNELS: tl.constexpr,
    LANES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    cloud = Cloud(clip, radii, count, radii_stride, radius, Frame(height, width, perspective))
    opacities = Opacities(each_opacity, opacity_stride, opacity)
    tile = pixel_tile(height, width, TILE)
    listed, start, end = _own_entries(entries, spans, tile, cloud.frame, k, TILE)
    near = depth_bound(near_map, near_stride, tile, cloud.frame, float("-inf"))
    far = depth_bound(far_map, far_stride, tile, cloud.frame, float("inf"))
    zero, none = tl.zeros([TILE.pixels], tl.float32), tl.full([TILE.pixels], -1, tl.int32)
    for channel in range(0, max(CHANNELS, 1), LANES):
        color, total, z, w = tl.zeros([TILE.pixels, LANES], tl.float32), zero, zero, zero
        light, least_clearness, nearest, last = zero + 1, zero + 1, none, none
        room, first = tl.where(tile.inside, k, 0), start
        while (first < end) & any_lane(room > 0):
            hits = _hits(cloud, tile, spans, listed + first, end - first, 1)
            while any_lane((hits != 0) & (room > 0)):
                met = (hits != 0) & (room > 0)
                bit, hits = pop_lowest(hits)
                own = _fragment(cloud, opacities, tile, listed + first + bit, met)
                past_end = met & ((own.index < 0) | (own.disc.depth > far))
                drawn = met & ~past_end & (own.disc.depth >= near)
                alpha = tl.where(drawn, own.alpha, 0.0)
                weight = alpha * discs.visible(light)

                row = tile.view * features_stride + own.index
                offsets, mask = _channels(row, drawn, channel, CHANNELS, LANES)
                values = tl.load(features + offsets, mask, other=0.0).to(tl.float32)
                color += weight[:, None] * values
                total, z, w = total + weight, z + weight * own.point.z, w + weight * own.point.w
                nearest = tl.where((nearest < 0) & drawn & (own.opacity > 0), own.index, nearest)
                last = tl.where(drawn, first + bit, last)

                light *= discs.clearness(alpha)
                least_clearness = tl.minimum(least_clearness, discs.clearness(alpha))
                done = discs.is_opaque(light, least_clearness) | past_end
                room = tl.where(done, 0, room - drawn.to(tl.int32))
            first += BATCH
        offsets, mask = _channels(tile.index, tile.inside, channel, CHANNELS, LANES)
        tl.store(out_color + offsets, color, mask)
        if channel == 0:
            depth = tl.where(w > 0, z / tl.where(w > 0, w, 1.0), float("inf"))
            tl.store(out_alpha + tile.index, total, tile.inside)
            tl.store(out_depth + tile.index, depth, tile.inside)
            tl.store(out_point + tile.index, nearest, tile.inside)
            ends = stack4(light, z, w, (last + 1).to(tl.float32, bitcast=True))
            store_rows(out_ends, tile.index, ends, tile.inside, 4)


@exact_kernel
def _splat_backward(
    grad_clip: Pointer,
    grad_radii: Pointer,
    grad_features: Pointer,  # [*, PADDED]
    grad_opacities: Pointer,
    grad_color: Pointer,
    grad_alpha: Pointer,
    grad_depth: Pointer,
    ends: Pointer,
    entries: Pointer,
    spans: Pointer,
    clip: Pointer,
    radii: Pointer,
    near_map: Pointer,
    far_map: Pointer,
    features: Pointer,
    each_opacity: Pointer,
    count: tl.int32,
    radii_stride: tl.int32,
    radius: tl.float32,
    height: tl.int32,
    width: tl.int32,
    perspective: tl.float32,
    near_stride: tl.int32,
    far_stride: tl.int32,
    features_stride: tl.int32,
    opacity_stride: tl.int32,
    opacity: tl.float32,
    k: tl.int32,
    PADDED: tl.constexpr,
    CHANNELS: tl.constexpr,
    LANES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    cloud = Cloud(clip, radii, count, radii_stride, radius, Frame(height, width, perspective))
    opacities = Opacities(each_opacity, opacity_stride, opacity)
    tile = pixel_tile(height, width, TILE)
    passed, z, w, bits = unstack4(load_rows(ends, tile.index, tile.inside, 4))
    last = bits.to(tl.int32, bitcast=True) - 1  # entry that was blended
    if tl.max(last) < 0:
        return
    listed, start, _ = _own_entries(entries, spans, tile, cloud.frame, k, TILE)
    near = depth_bound(near_map, near_stride, tile, cloud.frame, float("-inf"))
    inverse_w = 1 / tl.where(w > discs.FAINT, w, 1.0)
    # The loss is linear in each group of channels, so each walk adds its own part of all gradients.
    for channel in range(0, max(CHANNELS, 1), LANES):
        once = tl.where(channel == 0, last >= 0, False)
        by_total = load_or(grad_alpha, tile.index, once, 0.0)
        by_z = load_or(grad_depth, tile.index, once & (w > discs.FAINT), 0.0) * inverse_w
        by_w = -by_z * z * inverse_w
        if grad_color is not None:
            offsets, mask = _channels(tile.index, last >= 0, channel, CHANNELS, LANES)
            by_color = tl.load(grad_color + offsets, mask, other=0.0)
        light, behind, first = passed, tl.zeros([TILE.pixels], tl.float32), tl.max(last)
        while first >= start:
            hits = _hits(cloud, tile, spans, listed + first, first - start + 1, -1)
            unreached = tl.maximum(first - last, 0)
            hits &= tl.where((unreached < BATCH) & (last >= 0), -1 << (unreached % BATCH), 0)
            while any_lane(hits != 0):
                met = hits != 0
                bit, hits = pop_lowest(hits)
                own = _fragment(cloud, opacities, tile, listed + first - bit, met)
                drawn = met & (own.disc.depth >= near)
                alpha = tl.where(drawn, own.alpha, 0.0)
                light = tl.where(drawn, light / discs.clearness(alpha), light)
                weight, group = alpha * discs.visible(light), crowd_of(own.index, drawn)

                gain = by_total + by_z * own.point.z + by_w * own.point.w
                if grad_color is not None:
                    row = tile.view * features_stride + own.index
                    offsets, mask = _channels(row, drawn, channel, CHANNELS, LANES)
                    values = tl.load(features + offsets, mask, other=0.0).to(tl.float32)
                    gain += tl.sum(by_color * values, 1)
                    if grad_features is not None:
                        offsets, mask = _channels(
                            row, drawn & ~group.followers, channel, PADDED, LANES
                        )
                        terms = aggregate(weight[:, None] * by_color, group)
                        scatter_add(grad_features, offsets, terms, mask)

                by_alpha, behind = discs.over_vjp(alpha, discs.visible(light), gain, behind)
                by_disc, by_opacity = discs.alpha_vjp(
                    own.disc, own.opacity, tile.row, tile.column, by_alpha
                )
                by = discs.project_vjp(own.point, cloud.frame, by_disc)
                if grad_clip is not None:
                    moved = Point(by.x, by.y, weight * by_z, by.w + weight * by_w, by.radius)
                    scatter_clip(grad_clip, tile.view * count + own.index, moved, drawn, group)
                if grad_radii is not None:
                    row = value_row(radii_stride, tile.view, own.index)
                    scatter_pooled(grad_radii, row, by.radius[:, None], drawn, group, 1)
                if grad_opacities is not None:
                    row = value_row(opacity_stride, tile.view, own.index)
                    scatter_pooled(grad_opacities, row, by_opacity[:, None], drawn, group, 1)
            first -= BATCH
