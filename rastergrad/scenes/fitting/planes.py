"""Small filters on images that are stored as planes, [C, H, W]."""

import torch
import torch.nn.functional as F
from torch import Tensor

TINY = 1e-20


def shrink(planes: Tensor, size: tuple[int, int]) -> Tensor:
    return F.adaptive_avg_pool2d(planes, size)


def stretch(planes: Tensor, size: tuple[int, ...]) -> Tensor:
    return F.interpolate(planes[None], size, mode="bilinear")[0]


def blur(planes: Tensor) -> Tensor:
    """A 3×3 tent filter."""
    padded = F.pad(planes, (1, 1, 1, 1), mode="replicate")
    rows = torch.add(padded[:, :-2] + padded[:, 2:], padded[:, 1:-1], alpha=2)
    return torch.add(rows[..., :-2] + rows[..., 2:], rows[..., 1:-1], alpha=2) / 16


def local_mean(planes: Tensor, weight: Tensor, cells: tuple[int, int]) -> Tensor:
    """The mean under `weight` [H, W] around each pixel, as smooth as an image of `cells` pixels."""
    total, share = blur(shrink(planes * weight, cells)), blur(shrink(weight[None], cells))
    return stretch(total / (share + TINY), weight.shape)


def slopes(planes: Tensor) -> tuple[Tensor, Tensor]:
    """Twice the change per column, and per row."""
    padded = F.pad(planes, (1, 1, 1, 1), mode="replicate")
    return padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2], padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1]


def distance_inside(inside: Tensor, reach: int) -> Tensor:
    """The steps [H, W], up to `reach`, to the border or a pixel that is not `inside`."""
    distance = F.pad(inside.to(torch.int16) * reach, (1, 1, 1, 1))
    for lines in distance, distance.T:
        for step in (1 << power for power in range(reach.bit_length())):
            if step < len(lines):
                further = lines + step
                lines[step:].clamp_(max=further[:-step])
                lines[:-step].clamp_(max=further[step:])
    return distance[1:-1, 1:-1]
