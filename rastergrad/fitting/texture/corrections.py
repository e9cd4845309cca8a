"""What is estimated for each photo beside the texture: its gain, its warp and its outliers."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rastergrad.files.sizes import size_within
from rastergrad.fitting import planes
from rastergrad.render.srgb import OFFSET

GRID = 40, 40  # the cells of a photo's shading and warp
_OUTLIER_CELLS = 128  # along its longer side
# Shading is estimated from coarse to fine, each scale standing in where the next has no overlap.
_SHADING_CELLS, _SHADING_PRIOR = (2, 4, 8), 0.05
# All photos move at once, so full steps would swing past each other.
_GAIN_STEP, _WARP_STEP = 0.7, 0.7
_DARK = 0.3  # below this a colour says less and less about exposure
# What is left of shading and warps after each pass. They must not carry the texture away.
_KEPT = 0.9
_WARP_DAMPING = 0.05
_OUTLIER_SCALE = 3.0  # times the typical error
# A steeper fall would pick one photo wherever wrong geometry makes all of them disagree.
_OUTLIER_POWER = 1.75
_CLIPPED, _CLIPPED_WEIGHT = 0.99, 0.1


@dataclass(frozen=True)
class Corrections:
    """For B photos. Updates are made in place, so that those of a slice reach the whole."""

    # Gains act on sRGB values plus `OFFSET`, in which exposure is a factor.
    log_gain: Tensor  # [3, B, 1, 1]
    shading: Tensor  # [3, B, h, w] the gain's slow change across a photo: vignetting, shine, light
    warp: Tensor  # [2, B, h, w] x and y, where a photo spans -1 to 1

    @classmethod
    def none(cls, count: int, device: torch.device) -> "Corrections":
        shapes = (3, count, 1, 1), (3, count, *GRID), (2, count, *GRID)
        return cls(*(torch.zeros(geometry, device=device) for geometry in shapes))

    def __getitem__(self, span: slice) -> "Corrections":
        return Corrections(self.log_gain[:, span], self.shading[:, span], self.warp[:, span])

    def exposed(self, photos: Tensor) -> Tensor:
        """`photos` [3, B, H, W] at the texture's exposure."""
        gain = (-self.log_gain - self.shading).exp()
        return amplified(photos, planes.upsample(gain, photos.shape[2:]))

    def update_gain(
        self, residual: Tensor, render: Tensor, weight: Tensor, foreign: Tensor, *, shade: bool
    ) -> None:
        """`foreign` [B, H, W] is the share of the render that other photos decided.

        Where a photo is compared with itself it seems right, so only that share counts, and the
        rest follows the nearest overlap.
        """
        # A ratio of sums. A sum of ratios would be biased wherever the render is the softer.
        level = (render + OFFSET).clamp(min=_DARK)
        sums = planes.downsample(torch.cat([residual, level * foreign, level]) * weight, GRID)
        excess, leverage, whole = sums.mean((2, 3), keepdim=True).split(3)
        step = overall = excess / (torch.maximum(leverage, 0.1 * whole) + planes.TINY)
        self.log_gain.add_((_GAIN_STEP * overall).clamp(-0.5, 1).log1p())
        if shade:
            prior = _SHADING_PRIOR * whole + planes.TINY
            for count in _SHADING_CELLS:
                cells = size_within((weight.shape[1], weight.shape[2]), count)
                local = planes.blur(planes.downsample(sums[:6], cells))
                excess, leverage = planes.upsample(local, GRID).split(3)
                step = (excess + prior * step) / (leverage + prior)
            self.shading.mul_(_KEPT).add_((step - overall).clamp(-0.5, 0.5), alpha=_GAIN_STEP)

    def update_warp(
        self, photos: Tensor, render: Tensor, residual: Tensor, weight: Tensor, disparity: Tensor
    ) -> None:
        """One Gauss-Newton step. `disparity` [B, h, w] is the inverse depth on the warp's grid.

        To first order, an error of pose or focal length moves pixels by a quadratic in their
        position plus a multiple of inverse depth. A freer warp would bend the texture.
        """
        y, x = (torch.linspace(-1, 1, side, device=photos.device) for side in GRID)
        x, y = x.expand_as(disparity), y[:, None].expand_as(disparity)
        basis = torch.stack([torch.ones_like(x), x, y, x * x, x * y, y * y, disparity])
        slopes = planes.central_differences((photos + render).mean(0) / 4)
        terms = torch.cat([slopes, residual.mean(0, keepdim=True)])
        moments = planes.downsample(((slopes * weight)[:, None] * terms).flatten(0, 1), GRID)
        # i and j are axes of the image, k and l terms of the basis.
        weighted = moments.unflatten(0, (2, 1, 3)) * basis[:, None] / math.prod(GRID)
        normal = torch.einsum("ikjbhw,lbhw->bikjl", weighted[:, :, :2], basis)
        normal = normal.flatten(3).flatten(1, 2)
        gradient = weighted[:, :, 2].sum((3, 4)).flatten(0, 1).T
        diagonal = normal.diagonal(0, 1, 2)
        diagonal += _WARP_DAMPING * diagonal.mean(1, keepdim=True) + 1e-8
        solution = torch.linalg.solve_ex(normal, -gradient[..., None]).result
        pixels = torch.einsum("bik,kbhw->ibhw", solution.reshape(len(x), 2, -1), basis)
        self.warp.mul_(_KEPT)
        _, height, width = weight.shape
        for warp, step, side in zip(self.warp, pixels, (width, height), strict=True):
            warp.add_(step.clamp(-2, 2), alpha=_WARP_STEP * 2 / side)


def cell_grid(size: tuple[int, int], cells: int) -> tuple[int, int]:
    return size_within(size, min(cells, max(size) // 2 + 1))


def amplified(colors: Tensor, gain: Tensor) -> Tensor:
    """sRGB `colors` under a `gain` that broadcasts to them."""
    return torch.addcmul(OFFSET * (gain - 1), colors, gain)


def robust_weights(residual: Tensor, weight: Tensor, noise: float) -> tuple[Tensor, Tensor]:
    """Weights [B, H, W] that fall where a photo departs from the rest, and typical errors [B]."""
    cells = cell_grid((weight.shape[1], weight.shape[2]), _OUTLIER_CELLS)
    error, share = planes.weighted_blur(residual.square().mean(0), weight, cells)
    typical = planes.median(error.where(share > 0, torch.nan).flatten(1), 1)[:, 0].sqrt()
    error = torch.max_pool2d(error, 3, 1, 1)  # an occluder's rim is suspect too
    weights = (1 + error / (_OUTLIER_SCALE * noise) ** 2) ** -_OUTLIER_POWER
    return planes.upsample(weights, weight.shape[1:]), typical


def clipping_weights(stored: Tensor, residual: Tensor) -> Tensor:
    """Weights [B, H, W] that fall where the `stored` photos [3, B, H, W] clip below the render.

    Against anything darker, a clipped pixel is as good a witness as any.
    """
    falls_short = ((stored - 1).abs() < 1 - _CLIPPED) & (residual < 0)
    return torch.where(falls_short.amax(0), _CLIPPED_WEIGHT, 1)
