"""What the renderers return."""

from typing import NamedTuple

from torch import Tensor


class Rendering(NamedTuple):
    """Images in linear light, with row 0 on top."""

    color: Tensor  # [B, H, W, C], premultiplied by `alpha`
    alpha: Tensor  # [B, H, W, 1]
    depth: Tensor  # [B, H, W] along the optical axis; 0 where nothing is seen

    def over(self, background: Tensor | float) -> Tensor:  # [B, H, W, C]
        """The colour in front of an opaque `background`: a number, [C] or [B, H, W, C]."""
        return self.color + (1 - self.alpha) * background
