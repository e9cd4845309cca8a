"""The formula of a 64-bit hash, whose collisions are too rare to matter."""

from torch import Tensor


def hashed(state: Tensor, value: Tensor) -> Tensor:
    """The next int64 `state`, after the integer `value`."""
    state = (state * 0x5851F42D4C957F2D + value) * 0x2545F4914F6CDD1D
    return state ^ (state >> 29)
