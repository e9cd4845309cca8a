"""The formula for which clip positions can be drawn."""

from torch import Tensor

from rastergrad.ops.formulas import xp

# In pixels of the largest image, the product of two such coordinates still fits a float32.
LARGEST = 2.0**44


def in_reach(x: Tensor, y: Tensor, z: Tensor, w: Tensor) -> Tensor:
    """False for a position that is not finite, or so large that it must count as such."""
    return xp.abs(x) + xp.abs(y) + xp.abs(z) + xp.abs(w) < LARGEST
