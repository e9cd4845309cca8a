"""Formulas that decide which pixel centres a triangle covers, and at what depth.

Coverage is watertight because each corner is rounded once, for all its faces, and because the
edge function of two corners changes sign exactly when they swap. Kernels keep that only without
fused multiply-adds. Boxes and spans merely narrow the search, and err on the wide side.
"""

from typing import NamedTuple

from torch import Tensor

from rastergrad.ops.core import xp
from rastergrad.ops.core.xp import Bound

INFINITY = float("inf")
# A corner on the camera plane is moved off it by this share of its distance from the axis.
NUDGE = 1e-9
# Comparing with this instead of 0 turns > into >=.
BELOW_ZERO = -1e-37
# Past every image, and exact as an integer.
FAR_OUTSIDE = 65536.0


class Corner(NamedTuple):
    x: Tensor
    y: Tensor
    z: Tensor
    w: Tensor


class Triangle(NamedTuple):
    """Projected corners, and what the test of each pixel needs from them."""

    a: Corner
    b: Corner
    c: Corner
    # What the edge function opposite each corner must exceed to count as positive.
    threshold_a: Tensor
    threshold_b: Tensor
    threshold_c: Tensor
    least_depth: Tensor
    greatest_depth: Tensor


class Box(NamedTuple):
    """Inclusive pixel indices. It is empty if a last one is less than its first."""

    first_row: Tensor
    last_row: Tensor
    first_column: Tensor
    last_column: Tensor


class Outline(NamedTuple):
    """A triangle as a long edge from its top, and two short edges that meet in its middle."""

    top_x: Tensor
    top_y: Tensor
    middle_x: Tensor
    middle_y: Tensor
    long_slope: Tensor
    upper_slope: Tensor
    lower_slope: Tensor
    margin: Tensor


def project(clip: Corner, height: int, width: int) -> Corner:
    """Homogeneous pixel indices. w is 1 in front of the camera, -1 behind, 0 if not finite."""
    shrink = xp.reciprocal(xp.maximum(xp.abs(clip.w), (xp.abs(clip.x) + xp.abs(clip.y)) * NUDGE))
    x, y, z = clip.x * shrink, clip.y * shrink, clip.z * shrink
    one = xp.ones_like(x)
    finite = xp.abs(x) + xp.abs(y) + xp.abs(z) + xp.abs(clip.w) < INFINITY
    w = xp.where(finite, xp.where(clip.w > 0, one, -one), 0.0)
    return Corner(
        x * (width * 0.5) + w * ((width - 1) * 0.5),
        y * (height * 0.5) + w * ((height - 1) * 0.5),
        z,
        w,
    )


def in_front(a: Corner, b: Corner, c: Corner) -> Tensor:
    return a.w + b.w + c.w == 3


def may_show(a: Corner, b: Corner, c: Corner, near: float, far: float) -> Tensor:
    """False for triangles that are not finite, behind the camera, or outside the depth bounds."""
    too_near = (a.z < a.w * near) & (b.z < b.w * near) & (c.z < c.w * near)
    too_far = (a.z > a.w * far) & (b.z > b.w * far) & (c.z > c.w * far)
    return (a.w * b.w * c.w != 0) & (a.w + b.w + c.w > -3) & ~too_near & ~too_far


def _least(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return xp.minimum(xp.minimum(a, b), c)


def _greatest(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return xp.maximum(xp.maximum(a, b), c)


def _lower_limit(a: Tensor, b: Tensor, c: Tensor, a_w: Tensor, b_w: Tensor, c_w: Tensor) -> Tensor:
    """The least value of a coordinate over the part of a triangle in front of the camera."""
    front = _least(
        xp.where(a_w > 0, a, INFINITY),
        xp.where(b_w > 0, b, INFINITY),
        xp.where(c_w > 0, c, INFINITY),
    )
    behind = _least(
        xp.where(a_w > 0, INFINITY, a),
        xp.where(b_w > 0, INFINITY, b),
        xp.where(c_w > 0, INFINITY, c),
    )
    # An edge that crosses the camera plane runs off to infinity along the sum of its ends.
    return xp.where(front + behind < 1, -INFINITY, front)


def _first_pixel(low: Tensor) -> Tensor:
    return xp.to_int(xp.ceil(xp.clamp(low, 0.0, FAR_OUTSIDE)))


def _last_pixel(high: Tensor, last: Bound) -> Tensor:
    return xp.minimum(xp.to_int(xp.floor(xp.clamp(high, -1.0, FAR_OUTSIDE))), last)


def bounding_box(a: Corner, b: Corner, c: Corner, height: int, width: int) -> Box:
    return Box(
        _first_pixel(_lower_limit(a.y, b.y, c.y, a.w, b.w, c.w)),
        _last_pixel(-_lower_limit(-a.y, -b.y, -c.y, a.w, b.w, c.w), height - 1),
        _first_pixel(_lower_limit(a.x, b.x, c.x, a.w, b.w, c.w)),
        _last_pixel(-_lower_limit(-a.x, -b.x, -c.x, a.w, b.w, c.w), width - 1),
    )


def box_area(box: Box) -> Tensor:
    rows = xp.maximum(box.last_row - box.first_row + 1, 0)
    return rows * xp.maximum(box.last_column - box.first_column + 1, 0)


def _by_height(p: Corner, q: Corner) -> tuple[Corner, Corner]:
    swap = q.y < p.y
    higher = Corner(xp.where(swap, q.x, p.x), xp.where(swap, q.y, p.y), p.z, p.w)
    return higher, Corner(xp.where(swap, p.x, q.x), xp.where(swap, p.y, q.y), q.z, q.w)


def _slope(upper: Corner, lower: Corner) -> Tensor:
    return xp.where(lower.y > upper.y, (lower.x - upper.x) / (lower.y - upper.y), 0.0)


def outline(a: Corner, b: Corner, c: Corner) -> Outline:
    top, middle = _by_height(a, b)
    middle, bottom = _by_height(middle, c)
    top, middle = _by_height(top, middle)
    rounding = 1 / 256 + (xp.abs(a.x) + xp.abs(b.x) + xp.abs(c.x)) * 1e-6
    # Corners behind the camera do not outline what is seen, so the span becomes the whole box.
    margin = xp.where(in_front(a, b, c), rounding, INFINITY)
    return Outline(
        top.x,
        top.y,
        middle.x,
        middle.y,
        _slope(top, bottom),
        _slope(top, middle),
        _slope(middle, bottom),
        margin,
    )


def row_span(edges: Outline, box: Box, row: Tensor) -> tuple[Tensor, Tensor]:
    """The first and last column of `row` that the triangle can cover."""
    long = edges.top_x + (row - edges.top_y) * edges.long_slope
    below = row - edges.middle_y
    short = edges.middle_x + below * xp.where(below < 0, edges.upper_slope, edges.lower_slope)
    first = xp.maximum(_first_pixel(xp.minimum(long, short) - edges.margin), box.first_column)
    return first, _last_pixel(xp.maximum(long, short) + edges.margin, box.last_column)


def _threshold(p: Corner, q: Corner) -> Tensor:
    """The fill rule: a centre on an edge counts as lying a little right of it, or else below."""
    rightwards, downwards = p.y * q.w - q.y * p.w, q.x * p.w - p.x * q.w
    return xp.where(xp.where(rightwards == 0, downwards, rightwards) > 0, BELOW_ZERO, 0.0)


def set_up(a: Corner, b: Corner, c: Corner) -> Triangle:
    bounded = in_front(a, b, c)
    return Triangle(
        a,
        b,
        c,
        _threshold(b, c),
        _threshold(c, a),
        _threshold(a, b),
        xp.where(bounded, _least(a.z, b.z, c.z), -INFINITY),
        xp.where(bounded, _greatest(a.z, b.z, c.z), INFINITY),
    )


def cover(triangle: Triangle, row: Tensor, column: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Whether the pixel's centre is covered, whether by the triangle's back, and z/w there."""
    a, b, c = triangle.a, triangle.b, triangle.c
    x, y = xp.to_float(column, a.x), xp.to_float(row, a.x)
    # Measured from the pixel, which keeps the products of a small triangle accurate.
    a_x, b_x, c_x = a.x - x * a.w, b.x - x * b.w, c.x - x * c.w
    a_y, b_y, c_y = a.y - y * a.w, b.y - y * b.w, c.y - y * c.w
    edge_a, edge_b, edge_c = b_x * c_y - b_y * c_x, c_x * a_y - c_y * a_x, a_x * b_y - a_y * b_x
    back = edge_a > triangle.threshold_a
    inside = (back == (edge_b > triangle.threshold_b)) & (back == (edge_c > triangle.threshold_c))
    w = edge_a * a.w + edge_b * b.w + edge_c * c.w
    depth = (edge_a * a.z + edge_b * b.z + edge_c * c.z) / w
    # The clamp makes a flat face exactly flat, and adding zero turns -0 into +0.
    depth = xp.clamp(depth, triangle.least_depth, triangle.greatest_depth) + 0.0
    return inside & (back == (w > 0)) & (w != 0), back, depth
