"""How strong the finest detail comes out: sharpened first, then kept as far as photos agree."""

import torch
from torch import Tensor

from rastergrad.files.sizes import scaled_size
from rastergrad.fitting import planes
from rastergrad.fitting.ranks import Ranks

# Reading a photo between its pixels, a viewer's lookup and its pixel blur by variances of about
# 1/6, 1/6 and 1/12. This share of `planes.blur`, whose variance is 1/2, makes up for them.
_SHARPENING = 5 / 6
_GRAIN_PIXELS = 8
# The share of the photos' disagreement that is laid to their grain. The rest is coarser.
_GRAIN_SHARE = 0.4
_LEAST_WEIGHT = 1e-6


def sharpened(photos: Tensor, used: Tensor) -> Tensor:
    """`photos` [3, B, H, W], with no halo from the pixels where `used` [B, H, W] is 0."""
    blurred, _ = planes.weighted_blur(photos, used, (used.shape[1], used.shape[2]))
    return photos.lerp(blurred, -_SHARPENING)


def grain(photos: Tensor, used: Tensor) -> Tensor:  # [1, B, H, W]
    """The changes of brightness within a few pixels."""
    grey = photos.mean(0, keepdim=True)
    cells = scaled_size((used.shape[1], used.shape[2]), 1 / _GRAIN_PIXELS)
    return grey - planes.local_mean(grey, used, cells)


class WienerFilter:
    """A Wiener filter across photos, for N texels.

    Relief that the mesh lacks makes each photo's grain partly its own. That part averages out
    where many photos see a texel, and would stay as speckle where few do.
    """

    def __init__(self, count: int, device: torch.device) -> None:
        self._sums = torch.zeros(count, 3, device=device)

    def add(self, texels: Tensor, band: Tensor, grain: Tensor) -> None:
        """What photos give `texels` [K]: weighted residual and weight [K, 4], and grain [K]."""
        residual, weight = band[:, :3].mean(1), band[:, 3]
        terms = residual.square() / (weight + planes.TINY), weight.square(), weight * grain
        self._sums.index_add_(0, texels, torch.stack(terms, 1))

    def excess(self, band: Tensor, ranks: Ranks) -> Tensor:  # [N, 1]
        """The grain that the photos do not bear out. `band` [N, 4] is the sum of all of them."""
        ranks.add_up(self._sums)
        weight = band[:, 3] + planes.TINY**0.5
        squares, squared_weights, grain = self._sums.T / weight
        # 1 where one photo decides, and 1 / n where n do alike.
        alone = (squared_weights / weight).clamp(max=1)
        spread = (squares - (band[:, :3].mean(1) / weight).square()).clamp(min=0)
        seen = band[:, 3] > _LEAST_WEIGHT
        spread, overlap, power = (
            (values * seen).sum() / seen.sum().clamp(min=1)
            for values in (spread, 1 - alone, grain.square())
        )
        # Capped, so that foliage or a crowd cannot soften the rest of a scene by more than half.
        noise = _GRAIN_SHARE * spread / (overlap.clamp(min=0.1) * power + planes.TINY)
        odds = alone * noise.clamp(max=1)
        return torch.div(grain * odds, 1 + odds)[:, None]
