"""The portable list of neighbouring pixels that see different faces."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rastergrad.ops.triangles.boundaries import Step


class Pairs(NamedTuple):
    """Each pair [N] appears once from each of its pixels that is covered."""

    own: Tensor  # positions in the flattened [B, H, W]
    other: Tensor
    step: Step


def differing_pairs(face: Tensor, skip_last: bool = False) -> Pairs:
    """With `skip_last`, no pair has its left or upper pixel in the last row or column."""
    width = face.shape[2]
    across = F.pad(face[:, :, 1:] != face[:, :, :-1], (0, 1))
    down = F.pad(face[:, 1:] != face[:, :-1], (0, 0, 0, 1))
    if skip_last:
        across[:, -1], down[:, :, -1] = False, False
    left, upper = across.flatten().nonzero()[:, 0], down.flatten().nonzero()[:, 0]
    own = torch.cat([left, left + 1, upper, upper + width])
    counts = torch.tensor([len(left)] * 2 + [len(upper)] * 2, device=face.device)
    steps = torch.tensor([[1, 0], [-1, 0], [0, 1], [0, -1]], device=face.device)
    covered = face.take(own) >= 0
    own, (x, y) = own[covered], steps.repeat_interleave(counts, 0)[covered].T.contiguous()
    return Pairs(own, own + y * width + x, Step(x, y))
