"""Formulas that take a `grid_sample` coordinate, from -1 to 1, to the sampler core."""

from torch import Tensor

from rastergrad.ops.formulas import xp
from rastergrad.ops.sampling.filters import Position, locate
from rastergrad.ops.sampling.footprints import finite, finite_vjp
from rastergrad.ops.sampling.sampler import Sampler


def locate_on_grid(coordinate: Tensor, size: Tensor, sampler: Sampler) -> Position:
    """`locate` for any coordinate, finite or not. Its `rate` is by that coordinate."""
    uv = (coordinate + 1) * 0.5
    position = locate(finite(uv), size, sampler.wrap_u, sampler)
    first = position.first
    if sampler.filter == "nearest":
        # PyTorch gives a tie to the even texel, and `locate` to the later one.
        first = xp.where(position.fraction <= -0.5, first - (first & 1), first)
    return Position(first, position.fraction, finite_vjp(uv, position.rate * 0.5))
