"""Brings a few of the program's own numbers to a device."""

import torch
from torch import Tensor


def is_capturing(device: torch.device) -> bool:
    """Whether work on the device is being recorded as a CUDA graph."""
    if device.type != "cuda" or torch.compiler.is_compiling():
        return False
    return torch.cuda.is_current_stream_capturing()


def upload(values: Tensor, device: torch.device | str) -> Tensor:
    """Constant CPU `values` on `device`, without waiting for it."""
    device = torch.device(device)
    if not is_capturing(device):
        return values.to(device, non_blocking=device.type != "cpu")
    # A replay would copy from host memory that is long gone, but a fill carries its number along.
    result = torch.empty_like(values, device=device, memory_format=torch.contiguous_format)
    for cell, value in zip(result.view(-1), values.flatten().tolist(), strict=True):
        cell.fill_(value)
    return result
