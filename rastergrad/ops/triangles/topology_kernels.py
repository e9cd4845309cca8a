"""How faces join, on CUDA: each corner enters the edge opposite it in a hash table."""

import torch
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.row_blocks import block_programs, own_rows
from rastergrad.ops.blocks.tiles import any_lane
from rastergrad.ops.runtime.definition import NoOptions, Tensors
from rastergrad.ops.runtime.launch import Pointer, kernel

# Slots start as zeros, so the least corner of an edge is kept with its bits inverted.
ALL_BITS = tl.constexpr(2**31 - 1)


def forward(options: NoOptions, faces: Tensor) -> Tensors:
    corners = faces.numel()
    slots = 2 * corners + 1
    # Each slot has an edge's two vertices, and its first and last corner.
    table = faces.new_zeros(slots, 4, dtype=torch.int32)
    result = faces.new_empty(faces.shape, dtype=torch.int32)
    _enter_edges(block_programs(1, corners), result, table, faces, corners, slots)
    _read_partners(block_programs(1, corners), result, table, faces, corners)
    return (result,)


@kernel
def _enter_edges(
    slots: Pointer, table: Pointer, faces: Pointer, corners: tl.int32, slot_count: tl.int32
) -> None:
    corner, exists = own_rows(corners)
    # A compare-and-swap takes no mask, so spare lanes enter the last edge once more.
    corner = tl.minimum(corner, corners - 1)
    face = faces + corner // 3 * 3
    start, end = tl.load(face + (corner + 1) % 3), tl.load(face + (corner + 2) % 3)
    low, high = tl.minimum(start, end).to(tl.int64), tl.maximum(start, end).to(tl.int64)
    key = (low << 32 | high) + 1
    slot = ((low * 0x3C6EF35F + high * 0x5851F42D) * 0x2545F491 >> 24 & ALL_BITS) % slot_count
    keys, searching = table.to(tl.pointer_type(tl.int64)), corners > 0
    while searching:
        found = tl.atomic_cas(keys + 2 * slot, tl.zeros_like(key), key, sem="relaxed")
        taken = (found != 0) & (found != key)
        slot, searching = tl.where(slot + taken == slot_count, 0, slot + taken), any_lane(taken)
    tl.atomic_max(table + 4 * slot + 2, corner.to(tl.int32) ^ ALL_BITS, sem="relaxed")
    tl.atomic_max(table + 4 * slot + 3, corner.to(tl.int32), sem="relaxed")
    tl.store(slots + corner, slot, exists)


@kernel
def _read_partners(
    result: Pointer,  # holds each corner's slot at first
    table: Pointer,
    faces: Pointer,
    corners: tl.int32,
) -> None:
    corner, exists = own_rows(corners)
    slot = table + 4 * tl.load(result + corner, exists, other=0).to(tl.int64)
    first, last = tl.load(slot + 2) ^ ALL_BITS, tl.load(slot + 3)
    far = tl.load(
        faces + tl.where(first != corner, first, last), exists & (first != last), other=-1
    )
    tl.store(result + corner, far, exists)
