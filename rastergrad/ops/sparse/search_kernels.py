"""The search for neighbours on CUDA."""

import triton.language as tl
from torch import Tensor

from rastergrad.ops.runtime.definition import NoOptions, Tensors
from rastergrad.ops.runtime.launch import Pointer, blocks, kernel

BLOCK = tl.constexpr(512)


def forward(options: NoOptions, keys: Tensor, rows: Tensor, shifts: Tensor) -> Tensors:
    count, offsets = keys.shape[0], shifts.shape[0]
    table = rows.new_empty(offsets, count)
    _search(blocks(count, BLOCK.value) * offsets, table, keys, rows, shifts, count, offsets)
    return (table,)


@kernel
def _search(
    table: Pointer, keys: Pointer, rows: Pointer, shifts: Pointer, count: int, offsets: int
) -> None:
    """A bisection. Lanes hold consecutive keys, so they mostly take one path through memory."""
    offset = tl.program_id(0) % offsets
    site = tl.program_id(0) // offsets * BLOCK + tl.arange(0, BLOCK)
    inside = site < count
    wanted = tl.load(keys + site, inside, other=0) + tl.load(shifts + offset)
    place, span = tl.zeros([BLOCK], tl.int32), count
    while span > 1:
        middle = place + span // 2
        place = tl.where(tl.load(keys + middle) <= wanted, middle, place)
        span -= span // 2
    neighbour = tl.where(tl.load(keys + place) == wanted, tl.load(rows + place), -1)
    row = tl.load(rows + site, inside, other=0)
    tl.store(table + offset.to(tl.int64) * count + row, neighbour, inside)
