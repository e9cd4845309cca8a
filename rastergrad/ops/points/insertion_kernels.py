"""The K nearest of a few small points, for which a sort takes longer to launch than to run.

Each point enters itself in its pixels' slots by atomic minima, whose cost grows with K squared.
"""

import torch
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.tiles import any_lane
from rastergrad.ops.points.disc_kernels import (
    UNUSED,
    Cloud,
    DepthMaps,
    as_column,
    depth_rank,
    discs,
    own_discs,
)
from rastergrad.ops.runtime.launch import Pointer, blocks, exact_kernel

WARP = tl.constexpr(32)
MOST_INSERTIONS, MOST_SLOTS, LARGEST_RADIUS, LARGEST_K = 1 << 24, 1 << 23, 3.0, 16


def few_and_small(cloud: Cloud, maps: DepthMaps) -> bool:
    (height, width, perspective), batch, radius = (
        cloud.frame,
        cloud.clip.shape[0],
        cloud.radii.common,
    )
    return (
        all(tensor is None for tensor in (cloud.radii.each, maps.near, maps.far))
        and not perspective
        and radius <= LARGEST_RADIUS
        and cloud.k <= LARGEST_K
        and batch * height * width * cloud.k <= MOST_SLOTS
        and batch * cloud.size * cloud.k * max(2 * radius, 1) ** 2 <= MOST_INSERTIONS
    )


def insert_points(cloud: Cloud) -> Tensor:  # [B, H, W, K] int64
    """Keys in depth order, whose low 32 bits are the point, or -1."""
    (height, width, _), batch = cloud.frame, cloud.clip.shape[0]
    shape = batch, height, width, cloud.k
    keys: Tensor = cloud.clip.new_full(shape, UNUSED.value, dtype=torch.int64)
    _insert(batch * blocks(cloud.size, WARP.value), keys, cloud, num_warps=1)
    return keys


@exact_kernel
def _insert(keys: Pointer, cloud: Cloud) -> None:
    view, index, disc, box = own_discs(cloud, WARP)
    own_key = (depth_rank(disc.depth) << 32) + index
    for down in range(tl.max(box.bottom - box.top)):
        for across in range(0, tl.max(box.right - box.left), 4):
            row, column = box.top[:, None] + down, box.left[:, None] + across + tl.arange(0, 4)
            in_box = (row < box.bottom[:, None]) & (column < box.right[:, None])
            covered = in_box & discs.covers(as_column(disc), row, column)
            key = tl.where(covered, own_key[:, None], UNUSED)
            pixel = (view * cloud.frame.height + row) * cloud.frame.width + column
            slots, slot = keys + pixel * cloud.k, 0
            # Each slot keeps the lesser key and passes on the greater, which sorts in any order.
            while (slot < cloud.k) & any_lane(key != UNUSED):
                held = tl.atomic_min(slots + slot, key, key != UNUSED, sem="relaxed")
                key = tl.where(key != UNUSED, tl.maximum(held, key), key)
                slot += 1
