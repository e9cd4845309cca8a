"""Tables of neighbours, arranged in the tiles that a convolution multiplies."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

TILE_ROWS = 128
# Rows are reordered only within runs of this many, whose features stay in the cache.
RUN_ROWS = 1 << 18
_PATTERN_BITS = 32


class Plan(NamedTuple):
    """What each result row reads. Rows that use the same offsets share a tile, to skip the rest."""

    results: Tensor  # [tiles, TILE_ROWS] int32: the row that each place computes; -1 past the last
    sources: Tensor  # [Q, tiles, TILE_ROWS] int32: the row that it reads at each offset, or -1
    used: Tensor  # [Q, tiles] bool

    def table(self, count: int) -> Tensor:  # [Q, count] int32
        """The table of `count` rows that this plan was made from."""
        return self.sources.flatten(1)[:, self.results.flatten()[:count].argsort()]


def plan_for(table: Tensor) -> Plan:
    """`table` [Q, M] has the row that each result reads at each offset, or -1."""
    (offsets, count), device = table.shape, table.device
    pattern = torch.arange(count, device=device) // RUN_ROWS << _PATTERN_BITS
    # A larger kernel is judged by an even sample of its offsets.
    present = table[:: -(-offsets // (_PATTERN_BITS - 1))] >= 0
    bits = 1 << torch.arange(len(present), dtype=torch.int32, device=device)
    order = (pattern + (present * bits[:, None]).sum(0, dtype=torch.int32)).argsort(stable=True)
    tiles = -(-count // TILE_ROWS)
    padding = (0, tiles * TILE_ROWS - count)
    results = F.pad(order.int(), padding, value=-1).view(tiles, TILE_ROWS)
    sources = F.pad(table[:, order], padding, value=-1).view(offsets, tiles, TILE_ROWS)
    return Plan(results, sources, sources.amax(2) >= 0)


def table_of_pairs(
    offset: Tensor, result: Tensor, source: Tensor, offsets: int, count: int
) -> Tensor:  # [offsets, count] int32
    """The table in which each `result` [N] reads its `source` [N] at its `offset` [N]."""
    table = source.new_full((offsets, count), -1, dtype=torch.int32)
    return table.index_put_((offset, result), source.int())


class Wiring(NamedTuple):
    """Which rows a convolution joins, in both directions."""

    outputs: int
    forward: Plan
    # None if the inputs are the outputs, and `forward` serves with its offsets reversed.
    backward: Plan | None


def wiring_of_pairs(
    offset: Tensor, input: Tensor, output: Tensor, offsets: int, inputs: int, outputs: int
) -> Wiring:
    """From pairs of an `input` row [N] and an `output` row [N], each at an `offset` [N]."""
    forward = plan_for(table_of_pairs(offset, output, input, offsets, outputs))
    backward = plan_for(table_of_pairs(offset, input, output, offsets, inputs))
    return Wiring(outputs, forward, backward)
