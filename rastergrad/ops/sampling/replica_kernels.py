"""Spreads the gradient of a pyramid's last texels over several replicas.

A tiny texture, or the coarse levels of any, can be read by millions of pixels, and atomics on one
address run one after another.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.row_blocks import block_programs, own_rows
from rastergrad.ops.runtime.launch import Pointer, kernel

REPLICAS = tl.constexpr(32)
REPLICATED_VALUES = 4 * 5461  # as in the levels from 64² on
# For fewer lookups, the replicas cost more than the waiting does.
LEAST_LOOKUPS = 1 << 20


class Replicated(NamedTuple):
    """The texels that have replicas, which follow them."""

    first: tl.int64
    count: tl.int32


def with_replicas(texels: Tensor, lookups: int) -> tuple[Tensor, Replicated]:
    """A tensor with the shape to sum the gradient of `texels` [B, N, C] in, and no memory."""
    batch, count, channels = texels.shape
    last = min(batch * count, REPLICATED_VALUES // max(channels, 4)) * (lookups >= LEAST_LOOKUPS)
    shape = batch * count + (REPLICAS.value - 1) * last, channels
    return texels.new_empty_strided(shape, (0, 0)), Replicated(batch * count - last, last)


def without_replicas(
    sums: Tensor, texels: Tensor, replicated: Replicated
) -> Tensor:  # like `texels`
    channels = texels.shape[2]
    values = replicated.count * channels
    _add_replicas(block_programs(1, values), sums, replicated.first * channels, values)
    return sums.narrow(0, 0, replicated.first + replicated.count).view(texels.shape)


@triton.jit
def in_own_replica(texel: tl.tensor, replicated: Replicated) -> tl.tensor:
    replica = tl.program_id(0) % REPLICAS
    return texel + tl.where(texel >= replicated.first, replica * replicated.count, 0)


@kernel
def _add_replicas(sums: Pointer, first: tl.int64, count: tl.int32) -> None:
    index, exists = own_rows(count)
    total = tl.zeros(index.shape, tl.float32)
    for replica in tl.static_range(REPLICAS):
        total += tl.load(sums + first + replica * count + index, exists, other=0.0)
    tl.store(sums + first + index, total, exists)
