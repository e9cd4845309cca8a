"""What the renderers return, and how such images combine."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Rendering(NamedTuple):
    """Images in linear light, with row 0 on top."""

    color: Tensor  # [B, H, W, C], premultiplied by `alpha`
    alpha: Tensor  # [B, H, W, 1]
    depth: Tensor  # [B, H, W] along the optical axis, the mean of what is seen; 0 if nothing is
    normals: Tensor | None = None  # [B, H, W, 3] in world space, premultiplied; 0 for points
    object_id: Tensor | None = None  # [B, H, W] int32 of the nearest thing seen; -1 for none

    def over(self, background: Tensor | float) -> Tensor:  # [B, H, W, C]
        """The colour in front of an opaque `background`: a number, [C] or [B, H, W, C]."""
        return self.color + (1 - self.alpha) * background


def stacked(front: Rendering, back: Rendering) -> Rendering:
    """One layer in front of another."""
    clear = 1 - front.alpha
    shown = clear * back.alpha
    alpha = front.alpha + shown
    depth = _mean(front.alpha * front.depth[..., None] + shown * back.depth[..., None], alpha)
    normals, object_id = front.normals, front.object_id
    if normals is not None and back.normals is not None:
        normals = normals + clear * back.normals
    if object_id is not None and back.object_id is not None:
        object_id = object_id.where(front.alpha[..., 0] > 0, back.object_id)
    return Rendering(front.color + clear * back.color, alpha, depth, normals, object_id)


def downsampled(fine: Rendering, factor: int) -> Rendering:
    """Each block of `factor`² pixels as one. Its object is the one in the block's middle."""
    if factor == 1:
        return fine

    def average(image: Tensor) -> Tensor:
        return F.avg_pool2d(image.permute(0, 3, 1, 2), factor).permute(0, 2, 3, 1)

    alpha, middle = average(fine.alpha), slice(factor // 2, None, factor)
    return Rendering(
        average(fine.color),
        alpha,
        _mean(average(fine.alpha * fine.depth[..., None]), alpha),
        None if fine.normals is None else average(fine.normals),
        None if fine.object_id is None else fine.object_id[:, middle, middle],
    )


def _mean(weighted: Tensor, alpha: Tensor) -> Tensor:  # [B, H, W, 1] -> [B, H, W]
    return (weighted / alpha.where(alpha > 0, torch.inf))[..., 0]
