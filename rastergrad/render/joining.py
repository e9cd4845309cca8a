"""Joins the arrays of many objects, in a number of launches that does not grow with theirs."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from rastergrad.ops.runtime.upload import upload


def join_rows(tensors: Sequence[Tensor]) -> Tensor:
    """Join [N, C] and [B, N, C] along N, repeating those that have no batch if any has one."""
    if len(tensors) == 1:
        return tensors[0]
    if any(tensor.dim() == 3 for tensor in tensors):
        batch = torch.broadcast_shapes(*(tensor.shape[:-2] for tensor in tensors))
        tensors = [tensor.expand(*batch, -1, -1) for tensor in tensors]
    return torch.cat(list(tensors), -2)


def integers_on(device: torch.device, values: Sequence[int]) -> Tensor:  # [N] int32
    """As `torch.tensor`, but without waiting for the device."""
    return upload(torch.tensor(values, dtype=torch.int32, device="cpu"), device)


def owners_of_rows(device: torch.device, counts: Sequence[int]) -> Tensor:  # [sum(counts)] int32
    """For runs of `counts` rows laid end to end, the run of each row."""
    if len(counts) == 1:
        return torch.zeros(counts[0], dtype=torch.int32, device=device)
    ends = list(accumulate(counts))
    rows = torch.arange(ends[-1], dtype=torch.int32, device=device)
    return torch.bucketize(rows, integers_on(device, ends), out_int32=True, right=True)
