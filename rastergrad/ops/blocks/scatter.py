"""The one scatter helper: every atomic add of a gradient is made here.

Float atomics round differently with their order. Under `torch.use_deterministic_algorithms` a
kernel therefore runs twice. The first run finds each element's largest term, and the second adds
the terms as 64-bit integers in units of that size, which is exact in any order.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.accesses import add
from rastergrad.ops.blocks.arrays import row_offsets, store_rows
from rastergrad.ops.blocks.row_blocks import block_programs, own_rows
from rastergrad.ops.runtime.launch import Kernel, Pointer, blocks, kernel

# An element's largest term becomes this many units, which leaves room for 2³² terms.
_UNITS = tl.constexpr(2.0**30)
# Aggregating costs two reductions over the tile, which a few atomics do not repay.
_LEAST_GROUP = tl.constexpr(12)


def launch_scatter(
    adder: Kernel, grid: Any, like: Sequence[Tensor | None], *arguments: Any, **constants: Any
) -> list[Tensor | None]:
    """`scatter_sums` for one kernel, whose first arguments after the grid are the targets."""
    return scatter_sums(lambda *targets: adder(grid, *targets, *arguments, **constants), like)


def scatter_sums(launch: Callable[..., None], like: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Call `launch(*targets)`, whose kernels `scatter_add` into the targets, and return the sums.

    Each sum is float32, has the shape of its entry in `like`, and is None where that is None.
    `launch` may be called twice, so its other stores must not accumulate.
    """
    if torch.are_deterministic_algorithms_enabled():
        return ordered_sums(launch, like)
    sums = _zeros(like, torch.float32)
    launch(*sums)
    return sums


def _zeros(like: Sequence[Tensor | None], dtype: torch.dtype) -> list[Tensor | None]:
    return [t if t is None else t.new_zeros(t.shape, dtype=dtype) for t in like]


def ordered_sums(launch: Callable[..., None], like: Sequence[Tensor | None]) -> list[Tensor | None]:
    """`scatter_sums` in the deterministic mode."""
    peaks = _zeros(like, torch.int32)
    launch(*peaks)
    pairs = [peak if peak is None else _paired(peak) for peak in peaks]
    launch(*pairs)
    return [pair if pair is None else _unpaired(pair) for pair in pairs]


def _paired(peaks: Tensor) -> Tensor:
    """[..., 2] int64: each element's largest term, and room for the sum of its units."""
    pairs = peaks.new_empty(*peaks.shape, 2, dtype=torch.int64)
    _pair_with_zeros(block_programs(1, peaks.numel()), pairs, peaks, peaks.numel())
    return pairs


def _unpaired(pairs: Tensor) -> Tensor:
    sums = pairs.new_empty(pairs.shape[:-1], dtype=torch.float32)
    _from_units(block_programs(1, sums.numel()), sums, pairs, sums.numel())
    return sums


@kernel
def _pair_with_zeros(pairs: Pointer, peaks: Pointer, count: tl.int64) -> None:
    row, exists = own_rows(count)
    peak = tl.load(peaks + row, exists).to(tl.int64)
    store_rows(pairs, row, tl.join(peak, tl.zeros_like(peak)), exists, 2)


@kernel
def _from_units(sums: Pointer, pairs: Pointer, count: tl.int64) -> None:
    row, exists = own_rows(count)
    bits, units = tl.load(pairs + 2 * row, exists), tl.load(pairs + 2 * row + 1, exists)
    peak = bits.to(tl.int32).to(tl.float32, bitcast=True)
    tl.store(sums + row, units.to(tl.float32) * (1 / _UNITS) * peak, exists)


def padded_like(features: Tensor) -> Tensor:
    """A shape for their gradient, whose rows then take one atomic for every four channels."""
    *rows, channels = features.shape
    if channels < 3 or channels % 4 == 0:
        return features
    return features.new_empty(*rows, 4 * blocks(channels, 4))


def unpadded(grad: Tensor | None, features: Tensor) -> Tensor | None:
    if grad is None or grad.shape == features.shape:
        return grad
    return grad.narrow(-1, 0, features.shape[-1])


def padded_sums(launch: Callable[..., None], tables: Sequence[Any]) -> list[Tensor | None]:
    """`scatter_sums` for the gradients of `tables`, whose rows are padded while they are summed."""
    sums = scatter_sums(launch, [each if each is None else padded_like(each) for each in tables])
    pairs = zip(sums, tables, strict=True)
    return [None if table is None else unpadded(grad, table) for grad, table in pairs]


@triton.jit
def scatter_add(target: Pointer, offsets: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """`target[offsets] += values`. The target's dtype tells which run of `scatter_sums` it is."""
    if target.dtype.element_ty == tl.float32:
        add(target + offsets, values, mask)
    elif target.dtype.element_ty == tl.int32:
        magnitude = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF  # NaN sorts last, and so stays
        tl.atomic_max(target + offsets, magnitude, mask, sem="relaxed")
    else:
        pair = target + 2 * offsets.to(tl.int64)
        peak = tl.load(pair, mask, other=0).to(tl.int32).to(tl.float32, bitcast=True)
        units = tl.where(peak > 0, values / peak * _UNITS, 0.0)
        tl.atomic_add(pair + 1, units.to(tl.int64), mask, sem="relaxed")


@triton.jit
def scatter_rows(
    target: Pointer, index: tl.tensor, values: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr
) -> None:
    """Add `values` [N, lanes_for(COUNT)] to the rows `index` [N] of a [*, COUNT] target."""
    offsets, mask = row_offsets(index, mask, COUNT)
    scatter_add(target, offsets, values, mask)


@triton.jit
def totals_of(blocks: tl.tuple, STEPS: tl.constexpr) -> tl.tensor:
    """The sums [2 ** STEPS] of as many `blocks` [N], in a quarter of the shuffles of one by one.

    At each step a lane keeps half of the blocks, and passes the others to a lane that keeps those.
    """
    lane = tl.arange(0, blocks[0].shape[0])
    for step in tl.static_range(STEPS):
        keeps_odd = lane & (1 << step) != 0
        kept: tl.tuple = ()
        for k in tl.static_range(0, len(blocks), 2):
            passed = tl.gather(tl.where(keeps_odd, blocks[k], blocks[k + 1]), lane ^ (1 << step), 0)
            kept += (tl.where(keeps_odd, blocks[k + 1], blocks[k]) + passed,)
        blocks = kept
    return tl.sum(tl.reshape(blocks[0], [lane.shape[0] >> STEPS, 1 << STEPS]), 0)


class Group(NamedTuple):
    """Lanes [N] that scatter to the same addresses, where atomics would run one after another."""

    is_large: tl.tensor  # []
    leader: tl.tensor  # the lane that will add for all
    followers: tl.tensor  # the others; none unless the group is large


@triton.jit
def elect(members: tl.tensor) -> Group:
    rank = tl.where(members, tl.arange(0, members.shape[0]), -1)
    is_large = tl.sum(members.to(tl.int32)) >= _LEAST_GROUP
    leader = members & (rank == tl.max(rank))
    return Group(is_large, leader, tl.where(is_large, members & ~leader, False))


@triton.jit
def aggregate(values: tl.tensor, group: Group) -> tl.tensor:
    """`values` [N, C], with the followers' rows added to the leader's."""
    if group.is_large:
        total = tl.sum(tl.where(group.followers[:, None], values, 0.0), 0)
        values += tl.where(group.leader[:, None], total[None, :], 0.0)
    return values


@triton.jit
def _sum_with_neighbour(values: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """Each row of [N, C] plus the one whose number differs in the bit `DISTANCE`."""
    pairs = tl.reshape(values, [values.shape[0] // (2 * DISTANCE), 2, DISTANCE, values.shape[1]])
    return tl.reshape(tl.broadcast_to(tl.sum(pairs, 1, keep_dims=True), pairs.shape), values.shape)


@triton.jit
def merge_neighbours(
    index: tl.tensor, values: tl.tensor, DISTANCE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where two lanes `DISTANCE` apart in a warp have one `index` [N], the first takes both rows.

    The second's index becomes -1. A shuffle costs far less than the atomic that it may save.
    """
    same = tl.reshape(_sum_with_neighbour(index[:, None], DISTANCE), index.shape) - index == index
    second = tl.arange(0, index.shape[0]) & DISTANCE != 0
    merged = tl.where(same[:, None], _sum_with_neighbour(values, DISTANCE), values)
    return tl.where(same & second, -1, index), merged
