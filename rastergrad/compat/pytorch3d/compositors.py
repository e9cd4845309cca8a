"""PyTorch3D's compositing, whose channels and slots come first and whose points are packed."""

from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from rastergrad import ops
from rastergrad.compat.pytorch3d.transforms import as_floats
from rastergrad.ops import checks
from rastergrad.ops.points.compositing import Mode


def alpha_composite(
    pointsidx: Tensor,  # [N, K, H, W]
    alphas: Tensor,  # [N, K, H, W]
    pt_clds: Tensor,  # [C, P]
) -> Tensor:  # [N, C, H, W]
    return _composite("alpha_composite", "alpha", pointsidx, alphas, pt_clds)


def norm_weighted_sum(pointsidx: Tensor, alphas: Tensor, pt_clds: Tensor) -> Tensor:
    return _composite("norm_weighted_sum", "normalized", pointsidx, alphas, pt_clds)


def weighted_sum(pointsidx: Tensor, alphas: Tensor, pt_clds: Tensor) -> Tensor:
    return _composite("weighted_sum", "sum", pointsidx, alphas, pt_clds)


def _composite(where: str, mode: Mode, point: Tensor, alphas: Tensor, features: Tensor) -> Tensor:
    checks.integer(where, "pointsidx", point, ("N", "K", "H", "W"))
    checks.floating(where, "alphas", alphas, point.shape)
    checks.floating(where, "pt_clds", features, ("C", "P"))
    image = ops.composite(features.T, point.movedim(1, 3), alphas.movedim(1, 3), mode)
    return image.movedim(3, 1).contiguous()


class _Compositor(nn.Module):
    """As in PyTorch3D, the background fills empty pixels and is not blended behind the others."""

    mode: ClassVar[Mode]

    def __init__(self, background_color: Any = None) -> None:
        super().__init__()
        self.background_color = background_color

    def forward(self, fragments: Tensor, alphas: Tensor, ptclds: Tensor, **kwargs: Any) -> Tensor:
        image = _composite(type(self).__name__, self.mode, fragments, alphas, ptclds)
        return self.with_background(image.movedim(1, 3), fragments[:, 0], kwargs).movedim(3, 1)

    def with_background(
        self,
        image: Tensor,  # [N, H, W, C]
        nearest: Tensor,  # [N, H, W]
        kwargs: dict[str, Any],
    ) -> Tensor:
        given, channels = kwargs.get("background_color", self.background_color), image.shape[3]
        if given is None:
            return image
        color = as_floats(given, image.device)
        if hasattr(given, "__len__") and getattr(given, "ndim", 1) > 0:
            shapes = (channels,), (channels - 1,)
            checks.shape(type(self).__name__, "background_color", color, *shapes)
            color = F.pad(color, (0, channels - len(color)), value=1.0)
        return image.where(nearest[..., None] >= 0, color.to(image.dtype))


class AlphaCompositor(_Compositor):
    mode = "alpha"


class NormWeightedCompositor(_Compositor):
    mode = "normalized"
