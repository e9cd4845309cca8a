"""Point rasterization on CUDA. Tiles walk their bins from the front until each pixel is full."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.scatter import launch_scatter
from rastergrad.ops.blocks.tiles import any_lane, load_or, pixel_tile
from rastergrad.ops.points.binning_kernels import (
    BATCH,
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
    discs,
    load_point,
    scatter_clip,
)
from rastergrad.ops.points.discs import Disc, Frame
from rastergrad.ops.points.insertion_kernels import few_and_small, insert_points
from rastergrad.ops.runtime.definition import Backward, Tensors
from rastergrad.ops.runtime.launch import Pointer, batch_stride, blocks, exact_kernel, kernel

SLOTS = tl.constexpr(512)


def forward(options: Coverage, clip: Tensor, *others: Tensor | None) -> Tensors:
    geometry, (height, width, _) = Geometry(clip, *others), options.frame
    shape, cloud = (len(clip), height, width, options.k), cloud_scalars(options, geometry)
    if few_and_small(options, geometry):
        keys = insert_points(options, geometry)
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


def backward(options: Coverage, call: Backward) -> Tensors:
    clip, point = call.inputs[0], call.kept[0]
    arguments = *call.grads[1:], point, clip, *_slot_sizes(point, clip)
    return launch_scatter(_measure_backward, _slot_programs(point), [clip], *arguments)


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
        index = tl.load(keys + slots.index, slots.inside, other=-1).to(tl.int32)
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
