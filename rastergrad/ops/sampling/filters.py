"""Formulas along one axis of one level: which texels a tap reads, and how it weighs them."""

from typing import NamedTuple

from torch import Tensor

from rastergrad.ops.formulas import xp
from rastergrad.ops.sampling.sampler import Sampler, Wrap

# The cubic's free parameter, as in PyTorch.
CUBIC = -0.75


class Position(NamedTuple):
    first: Tensor  # the first texel that the filter reads, before `wrap_index`
    fraction: Tensor  # how far the tap lies past a texel's centre
    rate: Tensor  # the derivative of `fraction` by the coordinate


def locate(coordinate: Tensor, size: Tensor, wrap: Wrap, sampler: Sampler) -> Position:
    """Find a finite UV coordinate among `size` texels. `first` lies within 4 texels of them."""
    texels = xp.to_float(size, coordinate)
    rate = texels - 1 if sampler.align_corners else texels
    if sampler.apron:
        rate = texels - 2
    if wrap == "repeat" and not sampler.align_corners:
        coordinate = coordinate - xp.floor(coordinate)
    elif wrap == "reflection":
        coordinate = coordinate - 2 * xp.floor(coordinate * 0.5 + 0.5)
        rate = xp.where(coordinate < 0, -rate, rate)
    at = coordinate * rate if sampler.align_corners else coordinate * rate - 0.5
    if sampler.apron:
        at = at + 1

    if wrap == "repeat":
        if sampler.align_corners:
            at = xp.clamp(at - texels * xp.floor(at / texels), -1.0, texels)
    elif wrap == "zeros" or sampler.filter == "bicubic":
        at = xp.clamp(at, -3.0, texels + 2)
    else:
        # As in PyTorch, the outer texels' centres already count as clamped.
        rate = xp.where((at > 0) & (at < texels - 1), rate, 0.0)
        at = xp.where(at <= 0, 0.0, xp.where(at >= texels - 1, texels - 1, at))

    cell = xp.floor(at + 0.5 if sampler.filter == "nearest" else at)
    first = xp.to_int(cell) - 1 if sampler.filter == "bicubic" else xp.to_int(cell)
    return Position(first, at - cell, rate)


def wrap_index(index: Tensor, size: Tensor, wrap: Wrap, sampler: Sampler) -> Tensor:
    """The texel that stands for `index`, which `locate` has brought near the texture."""
    if wrap == "repeat":
        index = xp.where(index < 0, index + size, xp.where(index >= size, index - size, index))
    elif wrap == "reflection":
        # The mirror stands on the outer texel's centre, or on its edge.
        gap = 0 if sampler.align_corners else 1
        beyond = xp.where(index >= size, 2 * (size - 1) + gap - index, index)
        index = xp.where(index < 0, -gap - index, beyond)
    return xp.clamp(index, 0, size - 1)


def wrap_weight(weight: Tensor, index: Tensor, size: Tensor, wrap: Wrap) -> Tensor:
    """`weight`, or 0 for a texel that does not exist."""
    if wrap == "zeros":
        weight = xp.where((index >= 0) & (index < size), weight, 0.0)
    return weight


def texel_weight(k: int, fraction: Tensor, sampler: Sampler) -> Tensor:
    """The weight of texel `first + k`."""
    if sampler.filter == "nearest":
        return xp.ones_like(fraction)
    elif sampler.filter == "bilinear":
        return 1 - fraction if k == 0 else fraction
    else:
        d = fraction + (1 - k) if k < 2 else (k - 1) - fraction
        if k == 1 or k == 2:
            return (d * (CUBIC + 2) - (CUBIC + 3)) * d * d + 1
        else:
            return (((d - 5) * d + 8) * d - 4) * CUBIC


def texel_slope(k: int, fraction: Tensor, sampler: Sampler) -> Tensor:
    """The derivative of `texel_weight` by `fraction`."""
    if sampler.filter == "nearest":
        return xp.zeros_like(fraction)
    elif sampler.filter == "bilinear":
        return xp.ones_like(fraction) * (2 * k - 1)
    else:
        d = fraction + (1 - k) if k < 2 else (k - 1) - fraction
        if k == 1 or k == 2:
            slope = (d * (3 * (CUBIC + 2)) - 2 * (CUBIC + 3)) * d
        else:
            slope = ((3 * d - 10) * d + 8) * CUBIC
        return slope if k < 2 else -slope


def area_share(fine: Tensor, coarse: Tensor, fine_size: int, coarse_size: int) -> Tensor:
    """How much of a coarse texel a fine texel covers, in units of 1 / `fine_size`."""
    end = xp.minimum((coarse + 1) * fine_size, (fine + 1) * coarse_size)
    return xp.maximum(end - xp.maximum(coarse * fine_size, fine * coarse_size), 0)
