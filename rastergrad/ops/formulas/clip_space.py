"""Formulas about clip space."""

from torch import Tensor

from rastergrad.ops.formulas import xp

# In pixels of the largest image, the product of two such coordinates still fits a float32.
LARGEST = 2.0**44


def in_reach(x: Tensor, y: Tensor, z: Tensor, w: Tensor) -> Tensor:
    """False for a position that is not finite, or so large that it must count as such."""
    return xp.abs(x) + xp.abs(y) + xp.abs(z) + xp.abs(w) < LARGEST


def centred(position: Tensor, count: int) -> Tensor:
    """From -1 at the start of the first of `count` pixels to 1 at the end of the last."""
    return (position + 0.5) * (2 / count) - 1
