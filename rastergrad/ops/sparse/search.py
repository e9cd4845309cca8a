"""Finds each site's neighbours among the sites' sorted keys."""

import torch
from torch import Tensor

from rastergrad.ops.runtime.definition import NoOptions
from rastergrad.ops.runtime.op import Op


def find_neighbours(
    keys: Tensor,  # [M] int64, ascending
    rows: Tensor,  # [M] int32, the row that has each key
    shifts: Tensor,  # [Q] int64
) -> Tensor:  # [Q, M] int32
    """For each shift and row, the row whose key is greater by that shift; -1 if there is none."""
    return _find(NoOptions(), keys, rows, shifts)[0]


def portable(options: NoOptions, keys: Tensor, rows: Tensor, shifts: Tensor) -> tuple[Tensor]:
    table = rows.new_empty(len(shifts), len(keys))
    for neighbours, shift in zip(table, shifts, strict=True):
        wanted = keys + shift
        place = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
        neighbours[rows] = rows[place].where(keys[place] == wanted, -1)
    return (table,)


_find = Op("find_neighbours", NoOptions, portable, f"{__name__}_kernels")
