"""Formulas for a Gaussian on the screen: which pixels it reaches, and how much it hides there."""

import math
from typing import NamedTuple

from torch import Tensor

from rastergrad.ops.formulas import xp
from rastergrad.ops.points.discs import Box

# These three are gsplat's, since a trained scene looks right only under the rules of its training.
MIN_ALPHA = 1 / 255
MAX_ALPHA = 0.99
MIN_TRANSMITTANCE = 1e-4

LOG2_E = 1.4426950408889634
DISC_SLOPE = -1 / math.log(MIN_ALPHA)  # of its alpha, by the logarithm of its Gaussian
# Rounding can lengthen a thin ellipse as much as this change of a coefficient does.
ROUNDING = 1e-6
THINNEST = 1e-12  # the least determinant of a footprint, over its diagonal's product


class Footprint(NamedTuple):
    """At the offset (x, y) from its centre, alpha is opacity · exp(-(a x² + c y²) / 2 - b x y)."""

    a: Tensor
    b: Tensor
    c: Tensor
    opacity: Tensor


class Falloff(NamedTuple):
    """A footprint in its place: alpha at (x, y) is 2^(peak - u² - v²), with u and v linear.

    That takes few instructions for each pixel, and rounding cannot lift it above its peak.
    """

    peak: Tensor
    u_x: Tensor
    u_0: Tensor
    v_x: Tensor
    v_y: Tensor
    v_0: Tensor


class Moments(NamedTuple):
    """Sums over pixels of some value, times 1, x, y, x², x y and y²."""

    total: Tensor
    x: Tensor
    y: Tensor
    xx: Tensor
    xy: Tensor
    yy: Tensor


def falloff_of(footprint: Footprint, x: Tensor, y: Tensor) -> Falloff:
    """For a centre at (x, y), by Cholesky's factors of the inverse covariance."""
    a, b, c, opacity = footprint
    determinant = xp.maximum(a * c - b * b, THINNEST * a * c)
    u_x, v_y = xp.sqrt(determinant / c * (LOG2_E / 2)), xp.sqrt(c * (LOG2_E / 2))
    v_x = b / c * v_y
    return Falloff(xp.log2(opacity), u_x, -u_x * x, v_x, v_y, -v_x * x - v_y * y)


def _whitened(falloff: Falloff, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return falloff.u_x * x + falloff.u_0, falloff.v_y * y + (falloff.v_x * x + falloff.v_0)


def _exponent_at(falloff: Falloff, x: Tensor, y: Tensor) -> Tensor:
    u, v = _whitened(falloff, x, y)
    return falloff.peak - u * u - v * v


def log_alpha_slopes(falloff: Falloff, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Its derivatives by the centre's x and y."""
    u, v = _whitened(falloff, x, y)
    scale = 2 / LOG2_E
    return scale * falloff.u_x * u + scale * falloff.v_x * v, scale * falloff.v_y * v


def alpha_at(falloff: Falloff, x: Tensor, y: Tensor) -> Tensor:
    alpha = xp.exp2(_exponent_at(falloff, x, y))
    return xp.where(alpha >= MIN_ALPHA, xp.minimum(alpha, MAX_ALPHA), 0.0)


def disc_alpha_at(falloff: Falloff, x: Tensor, y: Tensor) -> Tensor:
    """A disc falls off as a Gaussian's logarithm does, and ends where that one is cut off."""
    alpha = 1 + _exponent_at(falloff, x, y) * (DISC_SLOPE / LOG2_E)
    return xp.where(alpha > 0, xp.minimum(alpha, MAX_ALPHA), 0.0)


def alpha_slope(alpha: Tensor, is_disc: Tensor) -> Tensor:
    """Its derivative by the logarithm of the Gaussian."""
    return xp.where((alpha > 0) & (alpha < MAX_ALPHA), xp.where(is_disc, DISC_SLOPE, alpha), 0.0)


def gaussian_for_disc(disc: Footprint) -> Footprint:
    """The one whose `disc_alpha_at` is opacity · (1 - a x² - 2 b x y - c y²)."""
    scale, peak = 2 * disc.opacity / DISC_SLOPE, xp.exp2((disc.opacity - 1) * (LOG2_E / DISC_SLOPE))
    return Footprint(disc.a * scale, disc.b * scale, disc.c * scale, peak)


def alpha_vjp(footprint: Footprint, moments: Moments) -> tuple[Tensor, Tensor, Footprint]:
    """Of the centre's x and y and of the footprint, from the moments of log alpha's gradient."""
    a, b, c, opacity = footprint
    grad_opacity = xp.quotient(moments.total, opacity)
    grad = Footprint(-0.5 * moments.xx, -moments.xy, -0.5 * moments.yy, grad_opacity)
    return a * moments.x + b * moments.y, b * moments.x + c * moments.y, grad


def moments_about(moments: Moments, x: Tensor, y: Tensor) -> Moments:
    """The same sums, with offsets counted from (x, y)."""
    first_x, first_y = moments.x - x * moments.total, moments.y - y * moments.total
    xx, yy = moments.xx - x * (moments.x + first_x), moments.yy - y * (moments.y + first_y)
    xy = moments.xy - x * moments.y - y * first_x
    return Moments(moments.total, first_x, first_y, xx, xy, yy)


def squared_reach(opacity: Tensor) -> Tensor:
    """In standard deviations: where alpha falls to `MIN_ALPHA`."""
    return xp.log2(opacity / MIN_ALPHA) * (2 / LOG2_E)


def _outline(footprint: Footprint) -> tuple[Tensor, Tensor]:
    """The squared reach and the conic's determinant, for an ellipse that errs on the large side."""
    a, b, c, opacity = footprint
    determinant = xp.maximum(a * c * (1 - ROUNDING) - b * b, THINNEST * a * c)
    return squared_reach(opacity) + 1e-3, determinant


def pixel_box(footprint: Footprint, x: Tensor, y: Tensor, height: int, width: int) -> Box:
    """The pixels that a Gaussian centred at (x, y) may reach; none if it cannot be drawn."""
    a, b, c, opacity = footprint
    reach, determinant = _outline(footprint)
    finite = (x + y + a + b + c + opacity) * 0 == 0
    drawn = finite & (opacity >= MIN_ALPHA) & (a > 0) & (determinant > 0)
    drawn = drawn & (b * b <= a * c * (1 + ROUNDING))
    across, down = xp.sqrt(reach * c / determinant), xp.sqrt(reach * a / determinant)
    return Box(
        _pixel(xp.ceil(y - down - 0.5), height, drawn),
        _pixel(xp.floor(y + down + 0.5), height, drawn),
        _pixel(xp.ceil(x - across - 0.5), width, drawn),
        _pixel(xp.floor(x + across + 0.5), width, drawn),
    )


def _pixel(position: Tensor, side: int, drawn: Tensor) -> Tensor:
    return xp.to_int(xp.clamp(xp.where(drawn, position, 0.0), 0.0, xp.to_float(side, position)))


def span_between(footprint: Footprint, top: Tensor, bottom: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest x that the ellipse reaches between two y, all from its centre.

    Where it reaches none, the least is the greater.
    """
    a, b, c, _ = footprint
    reach, determinant = _outline(footprint)
    leftmost = b / c * xp.sqrt(reach * c / determinant)  # the y of that point
    left_y, right_y = xp.clamp(leftmost, top, bottom), xp.clamp(-leftmost, top, bottom)
    left = xp.sqrt(xp.maximum(a * reach - determinant * left_y * left_y, 0.0))
    right = xp.sqrt(xp.maximum(a * reach - determinant * right_y * right_y, 0.0))
    nearest = xp.clamp(xp.zeros_like(top), top, bottom)
    reaches = determinant * nearest * nearest <= a * reach
    least, greatest = xp.quotient(-b * left_y - left, a), xp.quotient(right - b * right_y, a)
    return xp.where(reaches, least, 1e30), xp.where(reaches, greatest, -1e30)
