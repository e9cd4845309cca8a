"""What is estimated for each photo beside the texture: its gain, its warp and its outliers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rastergrad.scenes.files.srgb import GAMMA, OFFSET
from rastergrad.scenes.fitting import planes

# Slowly varying things are estimated on a grid with this many cells along a photo's longer side.
CELLS = 48
OUTLIER_CELLS = 192
GAIN_STEP = 0.7
# How strongly a warp is held to its last value, and drawn to none, in squared colour per pixel².
WARP_DAMPING = 3e-5
WARP_SHRINK = 0.02
WARP_BLURS = 1
OUTLIER_SCALE = 3.0


@dataclass
class Correction:
    log_gain: Tensor  # [3] of sRGB values plus `OFFSET`, in which exposure is a factor
    warp: Tensor  # [2, h, w] x and y, where the photo spans -1 to 1

    @classmethod
    def none(cls, size: tuple[int, int], device: torch.device) -> "Correction":
        return cls(torch.zeros(3, device=device), torch.zeros(2, *cell_grid(size), device=device))

    def update_gain(self, photo: Tensor, render: Tensor, weight: Tensor, foreign: Tensor) -> None:
        """`foreign` [H, W] is the share of the render that other photos decided.

        Where a photo is compared with itself it seems right, so only that share counts.
        """
        photo_sum, render_sum = (
            ((image + OFFSET) * weight).sum((1, 2)) for image in (photo, render)
        )
        leverage = ((weight * foreign).sum() / (weight.sum() + planes.TINY)).clamp(min=0.1)
        step = ((photo_sum + planes.TINY) / (render_sum + planes.TINY)).log()
        self.log_gain = self.log_gain + GAIN_STEP * step / leverage

    def update_warp(self, photo: Tensor, render: Tensor, residual: Tensor, weight: Tensor) -> None:
        """One Lucas-Kanade step in each cell. It absorbs errors of pose, lens and shape alike."""
        dx, dy = planes.slopes((photo + render).mean(0, keepdim=True) / 4)
        error = residual.mean(0, keepdim=True)
        wx, wy = weight * dx, weight * dy
        cells = self.warp.shape[1], self.warp.shape[2]
        terms = torch.cat(
            [
                planes.shrink(term, cells)
                for term in (wx * dx, wx * dy, wy * dy, wx * error, wy * error)
            ]
        )
        for _ in range(WARP_BLURS):
            terms = planes.blur(terms)
        xx, xy, yy, xe, ye = terms
        xx, yy = xx + WARP_DAMPING, yy + WARP_DAMPING
        pixels = torch.stack([xy * ye - yy * xe, xy * xe - xx * ye]) / (xx * yy - xy * xy)
        x, y = pixels.clamp(-1.5, 1.5)
        step = torch.stack([x * (2 / photo.shape[2]), y * (2 / photo.shape[1])])
        self.warp = self.warp.lerp(planes.blur(self.warp), 0.3) * (1 - WARP_SHRINK) + step


def cell_grid(size: tuple[int, int], cells: int = CELLS) -> tuple[int, int]:
    return planes.size_within(size, min(cells, max(size) // 2 + 1))


def amplified(colors: Tensor, log_gain: Tensor) -> Tensor:
    """sRGB `colors` under a gain that broadcasts to them."""
    gain = log_gain.exp()
    return torch.addcmul(OFFSET * (gain - 1), colors, gain)


def linear_gain(log_gain: Tensor) -> Tensor:
    return (GAMMA * log_gain).exp()


def inliers(residual: Tensor, weight: Tensor, noise: float) -> tuple[Tensor, Tensor]:
    """Weights [H, W] that fall where a photo departs from the rest, and its typical error."""
    cells = cell_grid((weight.shape[0], weight.shape[1]), OUTLIER_CELLS)
    share = planes.blur(planes.shrink(weight[None], cells))
    error = planes.blur(planes.shrink(residual.square().mean(0, keepdim=True) * weight, cells)) / (
        share + planes.TINY
    )
    typical = error.where(share > 0, torch.nan).nanmedian().sqrt()
    error = torch.max_pool2d(error, 3, 1, 1)  # an intruder's rim is suspect too
    return planes.stretch((1 + error / (OUTLIER_SCALE * noise) ** 2) ** -2, weight.shape)[
        0
    ], typical
