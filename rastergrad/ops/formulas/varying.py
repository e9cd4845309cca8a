"""Formulas for quantities that carry their screen derivatives."""

from typing import NamedTuple

from torch import Tensor

from rastergrad.ops.formulas import xp


class Varying(NamedTuple):
    """A quantity at a pixel, and its change per pixel to the right and per pixel down."""

    value: Tensor
    dx: Tensor
    dy: Tensor


def add(a: Varying, b: Varying) -> Varying:
    return Varying(a.value + b.value, a.dx + b.dx, a.dy + b.dy)


def scale(a: Varying, factor: Tensor) -> Varying:
    return Varying(a.value * factor, a.dx * factor, a.dy * factor)


def dot(a: Varying, b: Varying) -> Tensor:
    return a.value * b.value + a.dx * b.dx + a.dy * b.dy


def safe_inverse(value: Tensor) -> Tensor:
    """1 / value, or 0 where that would be infinite or overflow later."""
    usable = xp.abs(value) > 1e-30
    return xp.where(usable, 1 / xp.where(usable, value, 1.0), 0.0)


def quotient(part: Varying, total: Varying) -> Varying:
    inverse = safe_inverse(total.value)
    value = part.value * inverse
    return Varying(
        value, (part.dx - value * total.dx) * inverse, (part.dy - value * total.dy) * inverse
    )


def quotient_vjp(part: Varying, total: Varying, grad: Varying) -> tuple[Varying, Varying]:
    inverse, result = safe_inverse(total.value), quotient(part, total)
    grad_value = grad.value - (grad.dx * total.dx + grad.dy * total.dy) * inverse
    grad_part = scale(Varying(grad_value, grad.dx, grad.dy), inverse)
    grad_total = Varying(
        -dot(result, grad_part), -result.value * grad_part.dx, -result.value * grad_part.dy
    )
    return grad_part, grad_total
