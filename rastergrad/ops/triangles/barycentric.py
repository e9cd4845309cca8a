"""Formulas from a pixel and its face to barycentrics, depth and attributes, with their vjps.

`first` and `second` are the perspective-correct weights of corners a and b. Corner c has the rest.
"""

from typing import NamedTuple

from torch import Tensor

from rastergrad.ops.formulas import xp
from rastergrad.ops.formulas.varying import (
    Varying,
    add,
    dot,
    quotient,
    quotient_vjp,
    safe_inverse,
    scale,
)
from rastergrad.ops.triangles.coverage import Corner


class Pixel(NamedTuple):
    """A pixel's centre, in pixels from the middle of an image with these half sides."""

    x: Tensor
    y: Tensor
    half_width: Tensor
    half_height: Tensor


class Offset(NamedTuple):
    """A corner in homogeneous pixels, measured from the pixel."""

    x: Tensor
    y: Tensor
    w: Tensor


def pixel_at(row: Tensor, column: Tensor, height: int, width: int, like: Tensor) -> Pixel:
    half_width, half_height = xp.to_float(width, like) * 0.5, xp.to_float(height, like) * 0.5
    x, y = xp.to_float(column, like) + 0.5, xp.to_float(row, like) + 0.5
    return Pixel(x - half_width, y - half_height, half_width, half_height)


def _offset(corner: Corner, pixel: Pixel) -> Offset:
    x = corner.x * pixel.half_width - pixel.x * corner.w
    return Offset(x, corner.y * pixel.half_height - pixel.y * corner.w, corner.w)


def _edge(p: Offset, q: Offset) -> Varying:
    """The edge function and its screen derivatives are the three parts of p × q."""
    return Varying(p.x * q.y - p.y * q.x, p.y * q.w - p.w * q.y, p.w * q.x - p.x * q.w)


def _corner_vjp(p: Offset, q: Offset, grad_p: Varying, grad_q: Varying, pixel: Pixel) -> Corner:
    """The clip gradient of a corner, from the next two and the edges opposite them."""
    x = p.y * grad_q.value - p.w * grad_q.dy - (q.y * grad_p.value - q.w * grad_p.dy)
    y = p.w * grad_q.dx - p.x * grad_q.value - (q.w * grad_p.dx - q.x * grad_p.value)
    w = p.x * grad_q.dy - p.y * grad_q.dx - (q.x * grad_p.dy - q.y * grad_p.dx)
    w -= pixel.x * x + pixel.y * y
    return Corner(x * pixel.half_width, y * pixel.half_height, xp.zeros_like(w), w)


def edges(a: Corner, b: Corner, c: Corner, pixel: Pixel) -> tuple[Varying, Varying, Varying]:
    """The edge functions opposite a, b and c. Inside the triangle they share a sign."""
    p, q, r = _offset(a, pixel), _offset(b, pixel), _offset(c, pixel)
    return _edge(q, r), _edge(r, p), _edge(p, q)


def edges_vjp(
    a: Corner, b: Corner, c: Corner, pixel: Pixel, grad_a: Varying, grad_b: Varying, grad_c: Varying
) -> tuple[Corner, Corner, Corner]:
    p, q, r = _offset(a, pixel), _offset(b, pixel), _offset(c, pixel)
    return (
        _corner_vjp(q, r, grad_b, grad_c, pixel),
        _corner_vjp(r, p, grad_c, grad_a, pixel),
        _corner_vjp(p, q, grad_a, grad_b, pixel),
    )


def barycentrics(a: Corner, b: Corner, c: Corner, pixel: Pixel) -> tuple[Varying, Varying]:
    edge_a, edge_b, edge_c = edges(a, b, c, pixel)
    total = add(add(edge_a, edge_b), edge_c)
    first, second = quotient(edge_a, total), quotient(edge_b, total)
    # Rounding can put a covered pixel just outside a sliver.
    first_inside = xp.clamp(first.value, 0.0, 1.0)
    second_inside = xp.clamp(second.value, 0.0, 1 - first_inside)
    return (
        Varying(xp.with_gradient_of(first_inside, first.value), first.dx, first.dy),
        Varying(xp.with_gradient_of(second_inside, second.value), second.dx, second.dy),
    )


def barycentrics_vjp(
    a: Corner, b: Corner, c: Corner, pixel: Pixel, grad_first: Varying, grad_second: Varying
) -> tuple[Corner, Corner, Corner]:
    edge_a, edge_b, edge_c = edges(a, b, c, pixel)
    total = add(add(edge_a, edge_b), edge_c)
    grad_a, through_first = quotient_vjp(edge_a, total, grad_first)
    grad_b, through_second = quotient_vjp(edge_b, total, grad_second)
    grad_total = add(through_first, through_second)
    return edges_vjp(a, b, c, pixel, add(grad_a, grad_total), add(grad_b, grad_total), grad_total)


def blend(a: Tensor, b: Tensor, c: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return c + (first * (a - c) + second * (b - c))


def weighted(
    a: Tensor, b: Tensor, c: Tensor, first: Tensor, second: Tensor, third: Tensor
) -> Tensor:
    """`blend` under weights that need not add up to 1."""
    return a * first + b * second + c * third


def interpolate(a: Tensor, b: Tensor, c: Tensor, first: Varying, second: Varying) -> Varying:
    """An attribute with the values a, b and c at the corners."""
    to_a, to_b = a - c, b - c
    dx, dy = first.dx * to_a + second.dx * to_b, first.dy * to_a + second.dy * to_b
    return Varying(blend(a, b, c, first.value, second.value), dx, dy)


def interpolate_values_vjp(
    first: Varying, second: Varying, grad: Varying
) -> tuple[Tensor, Tensor, Tensor]:
    grad_a, grad_b = dot(grad, first), dot(grad, second)
    return grad_a, grad_b, grad.value - grad_a - grad_b


def interpolate_weights_vjp(
    a: Tensor, b: Tensor, c: Tensor, grad: Varying
) -> tuple[Varying, Varying]:
    return scale(grad, a - c), scale(grad, b - c)


def depth(a: Corner, b: Corner, c: Corner, first: Varying, second: Varying) -> Tensor:
    """Clip z/w."""
    z = blend(a.z, b.z, c.z, first.value, second.value)
    return z * safe_inverse(blend(a.w, b.w, c.w, first.value, second.value))


def _with_depth_vjp(grad: Corner, weight: Tensor, grad_z: Tensor, grad_w: Tensor) -> Corner:
    return Corner(grad.x, grad.y, weight * grad_z, grad.w + weight * grad_w)


def surface_vjp(
    a: Corner,
    b: Corner,
    c: Corner,
    pixel: Pixel,
    grad_first: Varying,
    grad_second: Varying,
    grad_depth: Tensor,
) -> tuple[Corner, Corner, Corner]:
    """The vjp of `barycentrics` and `depth` together."""
    first, second = barycentrics(a, b, c, pixel)
    grad_z = grad_depth * safe_inverse(interpolate(a.w, b.w, c.w, first, second).value)
    grad_w = -grad_z * depth(a, b, c, first, second)
    through_first = (a.z - c.z) * grad_z + (a.w - c.w) * grad_w
    through_second = (b.z - c.z) * grad_z + (b.w - c.w) * grad_w
    grad_a, grad_b, grad_c = barycentrics_vjp(
        a,
        b,
        c,
        pixel,
        Varying(grad_first.value + through_first, grad_first.dx, grad_first.dy),
        Varying(grad_second.value + through_second, grad_second.dx, grad_second.dy),
    )
    return (
        _with_depth_vjp(grad_a, first.value, grad_z, grad_w),
        _with_depth_vjp(grad_b, second.value, grad_z, grad_w),
        _with_depth_vjp(grad_c, 1 - first.value - second.value, grad_z, grad_w),
    )
