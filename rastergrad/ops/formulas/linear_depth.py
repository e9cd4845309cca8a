"""Formulas from clip z/w to a depth that is linear in distance."""

from typing import NamedTuple

from torch import Tensor

from rastergrad.ops.formulas import xp

INFINITY = float("inf")


class LinearDepth(NamedTuple):
    """The depth is `scale` over z/w, or else `scale` times z/w; and 0 where z/w is infinite."""

    scale: float
    reciprocal: bool


NO_DEPTH = LinearDepth(0.0, False)
CLIP_DEPTH = LinearDepth(1.0, False)


def linear_depth(clip_depth: Tensor, scale: float, reciprocal: bool) -> Tensor:
    if reciprocal:
        return scale / clip_depth
    else:
        return xp.where(clip_depth < INFINITY, clip_depth * scale, 0.0)


def linear_depth_vjp(depth: Tensor, scale: float, reciprocal: bool, grad: Tensor) -> Tensor:
    """From the linear `depth`."""
    return grad * depth * depth * (-1 / scale) if reciprocal else grad * scale
