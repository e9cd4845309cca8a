"""Small filters on images that are stored as planes: [C, H, W], or [C, B, H, W] for B views."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

TINY = 1e-20


def downsample(planes: Tensor, size: tuple[int, int]) -> Tensor:
    """The mean of each cell."""
    if planes.shape[-2:] == size:
        return planes
    short = _with_rows(planes, size[0], F.adaptive_avg_pool2d)
    columns = _with_rows(short.flatten(0, -2).T, size[1], F.adaptive_avg_pool2d)
    return columns.T.contiguous().view(*planes.shape[:-2], *size)


def upsample(planes: Tensor, size: tuple[int, ...]) -> Tensor:
    """Bilinearly."""
    bilinear = partial(F.interpolate, mode="bilinear")
    columns = _with_rows(planes.flatten(0, -2).T, size[1], bilinear)
    return _with_rows(columns.T.reshape(*planes.shape[:-1], size[1]), size[0], bilinear)


def _with_rows(planes: Tensor, count: int, resize: Callable[..., Tensor]) -> Tensor:
    """Resized to `count` rows. PyTorch vectorises over channels, so the columns become those."""
    *batch, height, width = planes.shape
    as_channels = planes.contiguous().view(-1, height, 1, width).permute(0, 3, 1, 2)
    return resize(as_channels, (count, 1)).permute(0, 2, 3, 1).reshape(*batch, count, width)


def warped(planes: Tensor, grid: Tensor, mode: str = "bilinear", padding: str = "border") -> Tensor:
    """`planes` [C, B, H, W] read at `grid` [B, H, W, 2], which spans them from -1 to 1."""
    samples = F.grid_sample(planes.transpose(0, 1), grid, mode, padding, align_corners=False)
    return samples.transpose(0, 1).contiguous()


def blur(planes: Tensor) -> Tensor:
    """A 3×3 tent filter."""
    padded = F.pad(planes, (1, 1, 1, 1), mode="replicate")
    rows = (padded[..., :-2, :] + padded[..., 2:, :]).add_(padded[..., 1:-1, :], alpha=2)
    return (rows[..., :-2] + rows[..., 2:]).add_(rows[..., 1:-1], alpha=2).div_(16)


def dilated(planes: Tensor) -> Tensor:
    """The greatest of each 3×3 pixels, of values that are at least -1."""
    padded = F.pad(planes, (1, 1, 1, 1), value=-1)
    rows = padded[..., :-2, :].maximum(padded[..., 2:, :]).maximum(padded[..., 1:-1, :])
    return rows[..., :-2].maximum(rows[..., 2:]).maximum(rows[..., 1:-1])


def weighted_blur(planes: Tensor, weight: Tensor, cells: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The mean under `weight` [B, H, W] around each of `cells`, and the mean weight there."""
    total, share = blur(downsample(planes * weight, cells)), blur(downsample(weight, cells))
    return total / (share + TINY), share


def local_mean(planes: Tensor, weight: Tensor, cells: tuple[int, int]) -> Tensor:
    """The mean under `weight` [B, H, W] around each pixel, as smooth as an image of `cells`."""
    mean, _ = weighted_blur(planes, weight, cells)
    return upsample(mean, weight.shape[1:])


def median(values: Tensor, dim: int) -> Tensor:
    """Of those that are not NaN, keeping `dim`. Deterministic mode refuses `nanmedian` on CUDA."""
    if values.is_cpu:
        return values.nanmedian(dim, keepdim=True).values
    return values.nanquantile(0.5, dim, keepdim=True, interpolation="lower")


def squared_radii(like: Tensor) -> Tensor:
    """Each pixel's squared distance from the middle, in heights, with the shape of `like`."""
    height, width = like.shape[-2:]
    y, x = (torch.arange(n, device=like.device) - (n - 1) / 2 for n in (height, width))
    return ((y[:, None] ** 2 + x**2) / height**2).expand_as(like)


def central_differences(planes: Tensor) -> Tensor:  # [B, H, W] to [2, B, H, W]
    """Twice the change per column, and per row."""
    padded = F.pad(planes, (1, 1, 1, 1), mode="replicate")
    across, down = padded[:, 1:-1], padded[..., 1:-1]
    return torch.stack([across[..., 2:] - across[..., :-2], down[:, 2:] - down[:, :-2]])


def distance_transform(inside: Tensor, reach: int) -> Tensor:
    """The steps [B, H, W], up to `reach`, to the border or a pixel that is not `inside`."""
    distance = F.pad(inside.to(torch.int16) * reach, (1, 1, 1, 1))
    for lines in distance.movedim(1, 0), distance.movedim(2, 0):
        for step in (1 << power for power in range(reach.bit_length())):
            if step < len(lines):
                further = lines + step
                lines[step:].clamp_(max=further[:-step])
                lines[:-step].clamp_(max=further[step:])
    return distance[:, 1:-1, 1:-1]
