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


class Layer(NamedTuple):
    """A `Rendering` whose depth is premultiplied too, so that all of it combines linearly."""

    color: Tensor
    alpha: Tensor
    depth: Tensor  # [B, H, W, 1]
    normals: Tensor | None
    object_id: Tensor | None


def stacked(front: Layer, back: Layer) -> Layer:
    clear, normals, object_id = 1 - front.alpha, front.normals, front.object_id
    color, alpha, depth = (a.addcmul(clear, b) for a, b in zip(front[:3], back[:3], strict=True))
    if normals is not None and back.normals is not None:
        normals = normals.addcmul(clear, back.normals)
    if object_id is not None and back.object_id is not None:
        object_id = object_id.where(front.alpha[..., 0] > 0, back.object_id)
    return Layer(color, alpha, depth, normals, object_id)


def finished(layer: Layer, supersample: int) -> Rendering:
    """Each block of `supersample`² pixels as one. Its object is the one in the block's middle."""

    def average(image: Tensor) -> Tensor:
        if supersample == 1:
            return image
        return F.avg_pool2d(image.permute(0, 3, 1, 2), supersample).permute(0, 2, 3, 1)

    alpha, middle = average(layer.alpha), slice(supersample // 2, None, supersample)
    return Rendering(
        average(layer.color),
        alpha,
        (average(layer.depth) / alpha.where(alpha > 0, torch.inf))[..., 0],
        None if layer.normals is None else average(layer.normals),
        None if layer.object_id is None else layer.object_id[:, middle, middle],
    )
