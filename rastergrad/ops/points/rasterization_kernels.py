"""Point rasterization on CUDA. Tiles walk their bins from front to back until each pixel is full.

For a few small points, sorting would take longer to launch than all the work takes. There each
point enters itself in its pixels' slots by atomic minima, whose cost grows with K squared.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.core.launch import Pointer, batch_stride, blocks, exact_kernel, kernel
from rastergrad.ops.core.op import Tensors
from rastergrad.ops.core.scatter import launch_scatter
from rastergrad.ops.core.tiles import any_lane, load_or, pixel_tile
from rastergrad.ops.points.binning_kernels import (
    BATCH,
    UNUSED,
    bin_points,
    covering,
    depth_bound,
    pop_lowest,
    tile_launch,
    tile_span,
)
from rastergrad.ops.points.coverage import Coverage, Geometry
from rastergrad.ops.points.disc_kernels import (
    Cloud,
    cloud_scalars,
    crowd_of,
    depth_rank,
    discs,
    load_point,
    own_discs,
    scatter_clip,
)
from rastergrad.ops.points.discs import Disc, Frame

SLOTS = tl.constexpr(512)
WARP = tl.constexpr(32)
# Up to these sizes points insert themselves.
FEW_INSERTIONS, SMALL_RADIUS, SMALL_K = 1 << 24, 3.0, 16


def forward(options: Coverage, clip: Tensor, *others: Tensor | None) -> Tensors:
    geometry, (height, width, _) = Geometry(clip, *others), options.frame
    shape, cloud = (len(clip), height, width, options.k), cloud_scalars(options, geometry)
    if _few_and_small(options, geometry):
        keys = clip.new_full(shape, UNUSED.value, dtype=torch.int64)
        programs = len(clip) * blocks(clip.shape[1], WARP.value)
        bounds = options.near, options.far
        _insert(programs, keys, clip, *cloud, *bounds, options.k, num_warps=1)
        point = clip.new_empty(shape, dtype=torch.int32)
    else:
        keys, point = None, clip.new_full(shape, -1, dtype=torch.int32)
        programs, constants = tile_launch(options, len(clip))
        _take_nearest(
            programs,
            *(point, *bin_points(options, geometry), *geometry, *cloud),
            *(batch_stride(geometry.near), batch_stride(geometry.far), options.k),
            **constants,
        )
    depth, distance = clip.new_empty(shape), clip.new_empty(shape)
    _measure(_slot_programs(point), depth, distance, point, keys, clip, *_slot_sizes(point, clip))
    return point, depth, distance


def backward(
    options: Coverage,
    needed: Sequence[bool],
    inputs: Sequence[Tensor],
    kept: Sequence[Tensor],
    grads: Tensors,
) -> Tensors:
    clip, point = inputs[0], kept[0]
    arguments = *grads[1:], point, clip, *_slot_sizes(point, clip)
    return launch_scatter(_measure_backward, _slot_programs(point), [clip], *arguments)


def _few_and_small(options: Coverage, geometry: Geometry) -> bool:
    clip, *maps = geometry
    assert clip is not None
    if options.frame.perspective or any(tensor is not None for tensor in maps):
        return False
    if options.radius > SMALL_RADIUS or options.k > SMALL_K:
        return False
    insertions = clip.shape[0] * clip.shape[1] * options.k * max(2 * options.radius, 1) ** 2
    slots = clip.shape[0] * options.frame.height * options.frame.width * options.k
    return insertions <= FEW_INSERTIONS and slots <= FEW_INSERTIONS


@exact_kernel
def _insert(
    keys: Pointer,  # [B, H, W, K] depth, then point
    clip: Pointer,
    count: tl.int32,
    radii_stride: tl.int32,
    radius: tl.float32,
    height: tl.int32,
    width: tl.int32,
    perspective: tl.float32,
    near: tl.float32,
    far: tl.float32,
    k: tl.int32,
) -> None:
    cloud = Cloud(clip, None, count, radii_stride, radius, Frame(height, width, perspective))
    view, index, disc, box = own_discs(cloud, near, far, WARP)
    own_key = (depth_rank(disc.depth) << 32) + index
    for down in range(tl.max(box.bottom - box.top)):
        for across in range(0, tl.max(box.right - box.left), 4):
            row, column = box.top[:, None] + down, box.left[:, None] + across + tl.arange(0, 4)
            lanes = Disc(disc.x[:, None], disc.y[:, None], disc.radius[:, None], disc.depth)
            in_box = (row < box.bottom[:, None]) & (column < box.right[:, None])
            key = tl.where(in_box & discs.covers(lanes, row, column), own_key[:, None], UNUSED)
            slots, slot = keys + ((view * height + row) * width + column) * k, 0
            # Each slot keeps the lesser key and passes on the greater, which sorts in any order.
            while (slot < k) & any_lane(key != UNUSED):
                held = tl.atomic_min(slots + slot, key, key != UNUSED, sem="relaxed")
                key = tl.where(key != UNUSED, tl.maximum(held, key), key)
                slot += 1


@exact_kernel
def _take_nearest(
    out_point: Pointer,
    entries: Pointer,
    spans: Pointer,
    clip: Pointer,
    radii: Pointer,
    near_map: Pointer,
    far_map: Pointer,
    count: tl.int32,
    radii_stride: tl.int32,
    radius: tl.float32,
    height: tl.int32,
    width: tl.int32,
    perspective: tl.float32,
    near_stride: tl.int32,
    far_stride: tl.int32,
    k: tl.int32,
    TILE: tl.constexpr,
) -> None:
    cloud = Cloud(clip, radii, count, radii_stride, radius, Frame(height, width, perspective))
    tile = pixel_tile(height, width, TILE)
    first, end = tile_span(spans, tile, cloud.frame, TILE)
    near = depth_bound(near_map, near_stride, tile, cloud.frame, float("-inf"))
    far = depth_bound(far_map, far_stride, tile, cloud.frame, float("inf"))
    taken = tl.where(tile.inside, 0, k)
    while (first < end) & any_lane(taken < k):
        hits = covering(cloud, tile, entries + first, end - first, 1)
        while any_lane((hits != 0) & (taken < k)):
            drawn = (hits != 0) & (taken < k)
            bit, hits = pop_lowest(hits)
            index = tl.load(entries + first + bit, drawn, other=0)
            if near_map is not None or far_map is not None:
                depth = discs.project(load_point(cloud, tile.view, index, drawn), cloud.frame).depth
                taken = tl.where(drawn & (depth > far), k, taken)
                drawn &= (depth >= near) & (depth <= far)
            tl.store(out_point + tile.index * k + taken, index, drawn)
            taken += drawn.to(tl.int32)
        first += BATCH


class Slots(NamedTuple):
    """One program's share of one row of [B, H, W, K]."""

    view: tl.tensor
    row: tl.tensor
    column: tl.tensor
    index: tl.tensor
    inside: tl.tensor


def _slot_programs(point: Tensor) -> int:
    batch, height, width, k = point.shape
    return batch * height * blocks(width * k, SLOTS.value)


def _slot_sizes(point: Tensor, clip: Tensor) -> tuple[int, ...]:
    return clip.shape[1], *point.shape[1:]


@triton.jit
def _own_slots(height: tl.tensor, width: tl.tensor, k: tl.tensor) -> Slots:
    per_row = tl.cdiv(width * k, SLOTS)
    line = tl.program_id(0) // per_row
    place = tl.program_id(0) % per_row * SLOTS + tl.arange(0, SLOTS)
    index = line.to(tl.int64) * (width * k) + place
    return Slots((line // height).to(tl.int64), line % height, place // k, index, place < width * k)


@exact_kernel
def _measure(
    out_depth: Pointer,
    out_distance: Pointer,
    point: Pointer,  # written here if there are `keys`
    keys: Pointer,
    clip: Pointer,
    count: tl.int32,
    height: tl.int32,
    width: tl.int32,
    k: tl.int32,
) -> None:
    cloud = Cloud(clip, None, count, 0, 1.0, Frame(height, width, 0.0))
    slots = _own_slots(height, width, k)
    if keys is None:
        index = tl.load(point + slots.index, slots.inside, other=-1)
    else:
        key = tl.load(keys + slots.index, slots.inside, other=UNUSED)
        index = tl.where(key == UNUSED, -1, key.to(tl.int32))
        tl.store(point + slots.index, index, slots.inside)
    disc = discs.project(load_point(cloud, slots.view, index, index >= 0), cloud.frame)
    distance = discs.squared_distance(disc, slots.row, slots.column)
    tl.store(out_depth + slots.index, tl.where(index >= 0, disc.depth, float("inf")), slots.inside)
    tl.store(out_distance + slots.index, tl.where(index >= 0, distance, 0.0), slots.inside)


@kernel
def _measure_backward(
    grad_clip: Pointer,
    grad_depth: Pointer,
    grad_distance: Pointer,
    point: Pointer,
    clip: Pointer,
    count: tl.int32,
    height: tl.int32,
    width: tl.int32,
    k: tl.int32,
) -> None:
    cloud = Cloud(clip, None, count, 0, 1.0, Frame(height, width, 0.0))
    slots = _own_slots(height, width, k)
    index = tl.load(point + slots.index, slots.inside, other=-1)
    filled = index >= 0
    if any_lane(filled):
        own = load_point(cloud, slots.view, index, filled)
        grad = discs.squared_distance_vjp(
            discs.project(own, cloud.frame),
            slots.row,
            slots.column,
            load_or(grad_distance, slots.index, filled, 0.0),
        )
        grad = Disc(grad.x, grad.y, grad.radius, load_or(grad_depth, slots.index, filled, 0.0))
        grad_point = discs.project_vjp(own, cloud.frame, grad)
        row = slots.view * count + index
        scatter_clip(grad_clip, row, grad_point, filled, crowd_of(index, filled))
