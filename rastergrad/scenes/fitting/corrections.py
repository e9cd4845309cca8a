"""What is estimated for each photo beside the texture: its gain, its warp and its outliers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rastergrad.scenes.files.sizes import size_within
from rastergrad.scenes.files.srgb import OFFSET
from rastergrad.scenes.fitting import planes

# Cells along a photo's longer side: for its gain and warp, and for its outliers.
_CELLS, _OUTLIER_CELLS = 48, 128
# Shading is estimated from coarse to fine, each scale standing in where the next has no overlap.
_SHADING_CELLS, _SHADING_PRIOR = (2, 4, 8), 0.05
# All photos move at once, so full steps would swing past each other.
_GAIN_STEP, _WARP_STEP = 0.85, 0.7
_DARK = 0.3  # below this a colour says less and less about exposure
# What is left of shading and warps after each pass. They must not carry the texture away.
_KEPT = 0.9
_WARP_DAMPING = 0.05
_OUTLIER_SCALE = 3.0  # times the typical error
# A steeper fall would pick one photo wherever wrong geometry makes all of them disagree.
_OUTLIER_POWER = 1.75
_CLIPPED, _CLIPPED_TRUST = 0.99, 0.1


@dataclass
class Correction:
    # Gains act on sRGB values plus `OFFSET`, in which exposure is a factor.
    log_gain: Tensor  # [3]
    shading: Tensor  # [3, h, w] the gain's slow change across the photo: vignetting, shine, light
    warp: Tensor  # [2, h, w] x and y, where the photo spans -1 to 1

    @classmethod
    def none(cls, size: tuple[int, int], device: torch.device) -> "Correction":
        shading, warp = (torch.zeros(count, *cell_grid(size), device=device) for count in (3, 2))
        return cls(torch.zeros(3, device=device), shading, warp)

    def exposed(self, photo: Tensor) -> Tensor:
        """`photo` [3, H, W] at the texture's exposure."""
        log_gain = self.log_gain[:, None, None] + self.shading
        return amplified(photo, planes.stretch((-log_gain).exp(), photo.shape[1:]))

    def update_gain(
        self, photo: Tensor, render: Tensor, weight: Tensor, foreign: Tensor, *, shade: bool
    ) -> None:
        """`foreign` [H, W] is the share of the render that other photos decided.

        Where a photo is compared with itself it seems right, so only that share counts, and the
        rest follows the nearest overlap.
        """
        cells = self.shading.shape[1], self.shading.shape[2]
        # A ratio of sums. A sum of ratios would be biased wherever the render is the softer.
        level = (render + OFFSET).clamp(min=_DARK)
        sums = planes.shrink(torch.cat([photo - render, level * foreign, level]) * weight, cells)
        excess, leverage, whole = sums.mean((1, 2), keepdim=True).split(3)
        step = overall = excess / (torch.maximum(leverage, 0.1 * whole) + planes.TINY)
        self.log_gain = self.log_gain + (_GAIN_STEP * overall.flatten()).clamp(-0.5, 1).log1p()
        if shade:
            prior = _SHADING_PRIOR * whole + planes.TINY
            for count in _SHADING_CELLS:
                local = planes.blur(planes.shrink(sums[:6], size_within(cells, count)))
                excess, leverage = planes.stretch(local, cells).split(3)
                step = (excess + prior * step) / (leverage + prior)
            self.shading = _KEPT * self.shading + _GAIN_STEP * (step - overall).clamp(-0.5, 0.5)

    def update_warp(
        self, photo: Tensor, render: Tensor, residual: Tensor, weight: Tensor, nearness: Tensor
    ) -> None:
        """One Gauss-Newton step. `nearness` [h, w] is the inverse depth on the warp's grid.

        To first order, an error of pose or focal length moves pixels by a quadratic in their
        position plus a multiple of inverse depth. A freer warp would bend the texture.
        """
        cells = self.warp.shape[1], self.warp.shape[2]
        y, x = (torch.linspace(-1, 1, side, device=photo.device) for side in cells)
        x, y = torch.meshgrid(x, y, indexing="xy")
        basis = torch.stack([torch.ones_like(x), x, y, x * x, x * y, y * y, nearness]).flatten(1)
        slopes = torch.cat(planes.slopes((photo + render).mean(0, keepdim=True) / 4))
        terms = torch.cat([slopes, residual.mean(0, keepdim=True)])
        moments = planes.shrink(((slopes * weight)[:, None] * terms).flatten(0, 1), cells).view(
            2, 3, -1
        )
        normal = (
            (moments[:, None, :2, None] * (basis[:, None, None] * basis))
            .mean(-1)
            .flatten(2)
            .flatten(0, 1)
        )
        gradient = (moments[:, 2:] * basis).mean(-1).flatten()
        damping = _WARP_DAMPING * normal.diagonal().mean() + 1e-8
        normal = normal + damping * torch.eye(len(normal), device=photo.device)
        pixels = (torch.linalg.solve_ex(normal, -gradient).result.view(2, -1, 1) * basis).sum(1)
        across, down = pixels.clamp(-2, 2).view(2, *cells)
        step = torch.stack([across * (2 / photo.shape[2]), down * (2 / photo.shape[1])])
        self.warp = _KEPT * self.warp + _WARP_STEP * step


def cell_grid(size: tuple[int, int], cells: int = _CELLS) -> tuple[int, int]:
    return size_within(size, min(cells, max(size) // 2 + 1))


def amplified(colors: Tensor, gain: Tensor) -> Tensor:
    """sRGB `colors` under a `gain` that broadcasts to them."""
    return torch.addcmul(OFFSET * (gain - 1), colors, gain)


def inliers(residual: Tensor, weight: Tensor, noise: float) -> tuple[Tensor, Tensor]:
    """Weights [H, W] that fall where a photo departs from the rest, and its typical error."""
    cells = cell_grid((weight.shape[0], weight.shape[1]), _OUTLIER_CELLS)
    share = planes.blur(planes.shrink(weight[None], cells))
    error = planes.blur(planes.shrink(residual.square().mean(0, keepdim=True) * weight, cells)) / (
        share + planes.TINY
    )
    typical = error.where(share > 0, torch.nan).nanmedian().sqrt()
    error = torch.max_pool2d(error, 3, 1, 1)  # an intruder's rim is suspect too
    trusted = (1 + error / (_OUTLIER_SCALE * noise) ** 2) ** -_OUTLIER_POWER
    return planes.stretch(trusted, weight.shape)[0], typical


def unclipped(stored: Tensor, residual: Tensor) -> Tensor:
    """Weights [H, W] that fall where a `stored` photo [3, H, W] clips below the render.

    Against anything darker, a clipped pixel is as good a witness as any.
    """
    falls_short = ((stored - 1).abs() < 1 - _CLIPPED) & (residual < 0)
    return torch.where(falls_short.any(0), _CLIPPED_TRUST, 1)
