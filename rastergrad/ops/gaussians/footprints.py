"""Formulas for a Gaussian on the screen: which pixels it reaches, and how much it hides there."""

from typing import NamedTuple

from torch import Tensor

from rastergrad.ops.formulas import xp
from rastergrad.ops.points.discs import Box

# These three are gsplat's, since a trained scene looks right only under the rules of its training.
MIN_ALPHA = 1 / 255
MAX_ALPHA = 0.99
MIN_TRANSMITTANCE = 1e-4

LOG2_E = 1.4426950408889634
# Rounding in `alpha_at` can lengthen a thin ellipse as much as this change of a coefficient does.
ROUNDING = 1e-6


class Footprint(NamedTuple):
    """At the offset (x, y) from its centre, alpha is opacity · exp(-(a x² + c y²) / 2 - b x y)."""

    a: Tensor
    b: Tensor
    c: Tensor
    opacity: Tensor


class Moments(NamedTuple):
    """Sums over pixels of some value, times 1, x, y, x², x y and y²."""

    total: Tensor
    x: Tensor
    y: Tensor
    xx: Tensor
    xy: Tensor
    yy: Tensor


def alpha_at(footprint: Footprint, x: Tensor, y: Tensor) -> Tensor:
    a, b, c, opacity = footprint
    a, b, c = a * (-0.5 * LOG2_E), b * -LOG2_E, c * (-0.5 * LOG2_E)
    power = a * x * x + (b * x + c * y) * y
    alpha = opacity * xp.exp2(xp.minimum(power, 0.0))  # above 0 only by rounding
    return xp.where(alpha >= MIN_ALPHA, xp.minimum(alpha, MAX_ALPHA), 0.0)


def alpha_vjp(footprint: Footprint, moments: Moments) -> tuple[Tensor, Tensor, Footprint]:
    """Of the centre's x and y and of the footprint, from the moments of log alpha's gradient."""
    a, b, c, opacity = footprint
    grad = Footprint(-0.5 * moments.xx, -moments.xy, -0.5 * moments.yy, moments.total / opacity)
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
    determinant = xp.maximum(a * c * (1 - ROUNDING) - b * b, 1e-12 * a * c)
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
    least, greatest = (-b * left_y - left) / a, (right - b * right_y) / a
    return xp.where(reaches, least, 1e30), xp.where(reaches, greatest, -1e30)
