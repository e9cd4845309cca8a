"""How well images agree, and where to compare them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rastergrad.ops import checks
from rastergrad.render.srgb import linear_to_srgb


@torch.no_grad()
def psnr(image: Tensor, reference: Tensor, mask: Tensor | None = None) -> float:
    """In dB, between linear images [..., C] as an sRGB screen shows them.

    `mask` [..., 1] weighs the pixels.
    """
    checks.floating("psnr", "image", image, reference.shape)
    got, wanted = (linear_to_srgb(each.float().clamp(0, 1)) for each in (image, reference))
    error = (got - wanted).square().mean(-1, keepdim=True)
    if mask is None:
        mask = torch.ones_like(error)
    checks.shape("psnr", "mask", mask, error.shape)
    return float(-10 * ((error * mask).sum() / mask.sum()).log10())


def iou(alpha: Tensor, reference: Tensor) -> float:
    """The intersection over the union of two silhouettes: where images of one shape pass ½."""
    checks.shape("iou", "alpha", alpha, reference.shape)
    got, wanted = alpha > 0.5, reference > 0.5
    return float((got & wanted).sum() / (got | wanted).sum())


def solid_mask(alpha: Tensor) -> Tensor:
    """Where `alpha` [B, H, W, 1] is opaque, less a rim of two pixels and thin things like strays.

    The result is bool, of the same shape.
    """
    checks.floating("solid_mask", "alpha", alpha, ("B", "H", "W", 1))
    empty, reach = (alpha < 0.5).movedim(3, 1).float(), alpha.shape[2] // 60 + 2
    core = F.avg_pool2d(empty, 2 * reach + 1, 1, reach) < 0.02
    return F.max_pool2d(core.float(), 2 * reach - 3, 1, reach - 2).movedim(1, 3) > 0
