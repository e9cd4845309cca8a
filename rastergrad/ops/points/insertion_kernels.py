"""The K nearest of a few small points, for which a sort takes longer to launch than to run.

Each point enters itself in its pixels' slots by atomic minima, whose cost grows with K squared.
"""

import torch
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.tiles import any_lane
from rastergrad.ops.points.coverage import Coverage, Geometry
from rastergrad.ops.points.disc_kernels import (
    UNUSED,
    Cloud,
    cloud_scalars,
    depth_rank,
    discs,
    own_discs,
)
from rastergrad.ops.points.discs import Disc, Frame
from rastergrad.ops.runtime.launch import Pointer, blocks, exact_kernel

WARP = tl.constexpr(32)
MOST_INSERTIONS, MOST_SLOTS, LARGEST_RADIUS, LARGEST_K = 1 << 24, 1 << 23, 3.0, 16


def few_and_small(options: Coverage, geometry: Geometry) -> bool:
    (height, width, perspective), (batch, count, _) = options.frame, geometry.clip.shape
    return (
        all(tensor is None for tensor in geometry[1:])
        and not perspective
        and options.radius <= LARGEST_RADIUS
        and options.k <= LARGEST_K
        and batch * height * width * options.k <= MOST_SLOTS
        and batch * count * options.k * max(2 * options.radius, 1) ** 2 <= MOST_INSERTIONS
    )


def insert_points(options: Coverage, geometry: Geometry) -> Tensor:  # [B, H, W, K] int64
    """Keys in depth order, whose low 32 bits are the point, or -1."""
    clip, (height, width, _) = geometry.clip, options.frame
    batch, count, _ = clip.shape
    keys = clip.new_full((batch, height, width, options.k), UNUSED.value, dtype=torch.int64)
    scalars = *cloud_scalars(options, geometry), options.near, options.far, options.k
    _insert(batch * blocks(count, WARP.value), keys, clip, *scalars, num_warps=1)
    return keys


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
