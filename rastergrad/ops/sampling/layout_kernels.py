"""Arrays of items with channels, stored as planes or as rows, and copies from one to the other."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.runtime.launch import Pointer, blocks, kernel, power_of_two
from rastergrad.ops.sampling.pyramid import padded_channels

COPY_BLOCK = 2048


class Layout(NamedTuple):
    """[B, channels, items] if `row` is 0, or else [B, items, row] with the channels first."""

    channels: int
    row: int

    def padded(self) -> "Layout":
        """Rows that move as whole vectors."""
        return Layout(self.channels, padded_channels(self.channels))

    def lanes(self) -> int:
        """How many channels a kernel takes at once."""
        return min(power_of_two(self.row), 64)


@triton.jit
def addresses(
    view: tl.tensor, items: tl.tensor, item: tl.tensor, channel: tl.tensor, LAYOUT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Offsets [N, C] of `item` [N] and `channel` [C], and which channels [1, C] are stored."""
    if LAYOUT.row == 0:
        planes = (view * LAYOUT.channels + channel) * items
        return planes[None, :] + item[:, None], channel[None, :] < LAYOUT.channels
    else:
        rows = (view * items + item) * LAYOUT.row
        return rows[:, None] + channel[None, :], channel[None, :] < LAYOUT.row


@triton.jit
def load_channels(
    array: Pointer,
    view: tl.tensor,
    items: tl.tensor,
    item: tl.tensor,
    channel: tl.tensor,
    mask: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """[N, C] in float32; 0 outside `mask` [N] and past the last channel."""
    offsets, stored = addresses(view, items, item, channel, LAYOUT)
    return tl.load(array + offsets, mask[:, None] & stored, other=0.0).to(tl.float32)


def rearranged(
    source: Tensor, items: int, old: Layout, new: Layout, dtype: torch.dtype
) -> Tensor:  # [B, items × values per item]
    batch, lanes = source.shape[0], old.padded().lanes()
    target = source.new_empty(batch, items * (new.row or new.channels), dtype=dtype)
    block = COPY_BLOCK // lanes
    _copy(batch * blocks(items, block), target, source, items, old, new, block, lanes)
    return target


@kernel
def _copy(
    target: Pointer,
    source: Pointer,
    items: tl.int64,
    OLD: tl.constexpr,
    NEW: tl.constexpr,
    ITEMS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    per_view = tl.cdiv(items, ITEMS).to(tl.int32)
    view = (tl.program_id(0) // per_view).to(tl.int64)
    item = tl.program_id(0) % per_view * ITEMS + tl.arange(0, ITEMS)
    for first in range(0, OLD.channels, LANES):
        channel = first + tl.arange(0, LANES)
        values = load_channels(source, view, items, item, channel, item < items, OLD)
        offsets, stored = addresses(view, items, item, channel, NEW)
        tl.store(target + offsets, values, (item < items)[:, None] & stored)
