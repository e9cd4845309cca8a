"""Point rasterization on CUDA. Tiles walk their bins from the front until each pixel is full."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from rastergrad.ops.blocks.arrays import load_or, stack4
from rastergrad.ops.blocks.scatter import launch_scatter
from rastergrad.ops.blocks.tiles import Tiles, any_lane, own_tile
from rastergrad.ops.points import binning_kernels as binning
from rastergrad.ops.points.binning_kernels import BATCH, Bins
from rastergrad.ops.points.coverage import Coverage, Geometry
from rastergrad.ops.points.disc_kernels import (
    INF,
    Cloud,
    DepthMaps,
    cloud_of,
    depth_maps,
    discs,
    group_of,
    load_depth_bounds,
    load_point,
    scatter_grouped,
)
from rastergrad.ops.points.discs import Disc, Frame
from rastergrad.ops.points.insertion_kernels import few_and_small, insert_points
from rastergrad.ops.points.rasterization import PointFragments
from rastergrad.ops.runtime.definition import Backward, Tensors
from rastergrad.ops.runtime.launch import Pointer, blocks, exact_kernel, kernel

SLOTS = tl.constexpr(512)


def forward(options: Coverage, *inputs: Any) -> Tensors:
    geometry, (height, width, _) = Geometry(*inputs), options.frame
    clip, cloud, maps = geometry.clip, cloud_of(options, geometry), depth_maps(geometry)
    shape = clip.shape[0], height, width, options.k
    if few_and_small(cloud, maps):
        keys, point = insert_points(cloud), clip.new_empty(shape, dtype=torch.int32)
    else:
        keys, point = None, clip.new_full(shape, -1, dtype=torch.int32)
        tiles = binning.warp_tiles(shape)
        _take_nearest(tiles, point, cloud, binning.bin_points(cloud, tiles), maps)
    out = PointFragments(point, clip.new_empty(shape), clip.new_empty(shape))
    _measure(_slot_programs(cloud), out, keys, cloud)
    return tuple(out)


def backward(options: Coverage, call: Backward) -> Tensors:
    (clip, *_), (point,), grad = call.inputs, call.kept, PointFragments(*call.grads)
    cloud = cloud_of(options, Geometry(clip, None, None, None))  # radii have done their part
    return launch_scatter(_measure_backward, _slot_programs(cloud), [clip], grad, point, cloud)


@exact_kernel
def _take_nearest(tiles: Tiles, point: Pointer, cloud: Cloud, bins: Bins, maps: DepthMaps) -> None:
    tile, k = own_tile(tiles), cloud.k
    first, end = binning.tile_span(bins, tile, tiles.columns)
    near, far = load_depth_bounds(maps, tile)
    taken = tl.where(tile.inside, 0, k)
    while (first < end) & any_lane(taken < k):
        hits = binning.covering(cloud, tile, bins.entries + first, end - first, 1)
        while any_lane((hits != 0) & (taken < k)):
            drawn = (hits != 0) & (taken < k)
            bit, hits = binning.pop_lowest(hits)
            index = tl.load(bins.entries + first + bit, drawn, other=0)
            if maps.near is not None or maps.far is not None:
                depth = discs.project(load_point(cloud, tile.view, index, drawn), cloud.frame).depth
                taken = tl.where(drawn & (depth > far), k, taken)
                drawn &= (depth >= near) & (depth <= far)
            tl.store(point + tile.index * k + taken, index, drawn)
            taken += drawn.to(tl.int32)
        first += BATCH


class Slots(NamedTuple):
    """One program's share of one row of [B, H, W, K]."""

    view: tl.tensor
    row: tl.tensor
    column: tl.tensor
    index: tl.tensor
    inside: tl.tensor


def _slot_programs(cloud: Cloud) -> int:
    rows: int = cloud.clip.shape[0] * cloud.frame.height
    return rows * blocks(cloud.frame.width * cloud.k, SLOTS.value)


@triton.jit
def _own_slots(cloud: Cloud) -> Slots:
    height, length = cloud.frame.height, cloud.frame.width * cloud.k
    line = tl.program_id(0) // tl.cdiv(length, SLOTS)
    place = tl.program_id(0) % tl.cdiv(length, SLOTS) * SLOTS + tl.arange(0, SLOTS)
    view, index = (line // height).to(tl.int64), line.to(tl.int64) * length + place
    return Slots(view, line % height, place // cloud.k, index, place < length)


@exact_kernel
def _measure(out: PointFragments, keys: Pointer, cloud: Cloud) -> None:
    """The points are in `out` already, unless there are `keys`."""
    slots = _own_slots(cloud)
    if keys is None:
        index = tl.load(out.point + slots.index, slots.inside, other=-1)
    else:
        index = tl.load(keys + slots.index, slots.inside, other=-1).to(tl.int32)
        tl.store(out.point + slots.index, index, slots.inside)
    disc = discs.project(load_point(cloud, slots.view, index, index >= 0), cloud.frame)
    distance = discs.squared_distance(disc, slots.row, slots.column)
    tl.store(out.depth + slots.index, tl.where(index >= 0, disc.depth, INF), slots.inside)
    tl.store(out.squared_distance + slots.index, tl.where(index >= 0, distance, 0.0), slots.inside)


@kernel
def _measure_backward(
    grad_clip: Pointer, grad: PointFragments, points: Pointer, cloud: Cloud
) -> None:
    slots = _own_slots(cloud)
    index = tl.load(points + slots.index, slots.inside, other=-1)
    filled = index >= 0
    if any_lane(filled):
        point = load_point(cloud, slots.view, index, filled)
        disc = discs.project(point, cloud.frame)
        grad_distance = load_or(grad.squared_distance, slots.index, filled, 0.0)
        grad_disc = discs.squared_distance_vjp(disc, slots.row, slots.column, grad_distance)
        grad_depth = load_or(grad.depth, slots.index, filled, 0.0)
        grad_disc = Disc(grad_disc.x, grad_disc.y, grad_disc.radius, grad_depth)
        # Radii get no gradient, so their share of w's is left out.
        frame = Frame(cloud.frame.height, cloud.frame.width, 0.0)
        x, y, z, w, _ = discs.project_vjp(point, frame, grad_disc)
        row = slots.view * cloud.size + index
        scatter_grouped(grad_clip, row, stack4(x, y, z, w), filled, group_of(index, filled))
