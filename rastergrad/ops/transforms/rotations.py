"""Formulas that rotate a point by a quaternion of any length."""

from typing import NamedTuple

from torch import Tensor

from rastergrad.ops.formulas.varying import safe_inverse
from rastergrad.ops.formulas.vectors import Vector, cross, inner, plus, times


class Quaternion(NamedTuple):
    real: Tensor
    imaginary: Vector


def _parts(q: Quaternion, point: Vector) -> tuple[Vector, Vector, Tensor]:
    """The point moves by the second of these times the third."""
    sideways = cross(q.imaginary, point)
    change = plus(times(sideways, q.real), cross(q.imaginary, sideways))
    return sideways, change, 2 * safe_inverse(q.real * q.real + inner(q.imaginary, q.imaginary))


def rotated(q: Quaternion, point: Vector) -> Vector:
    _, change, factor = _parts(q, point)
    return plus(point, times(change, factor))


def rotated_vjp(q: Quaternion, point: Vector, grad: Vector) -> tuple[Quaternion, Vector]:
    sideways, change, factor = _parts(q, point)
    grad_change, through_length = times(grad, factor), -factor * factor * inner(grad, change)
    grad_sideways = plus(times(grad_change, q.real), cross(grad_change, q.imaginary))
    grad_imaginary = plus(cross(sideways, grad_change), cross(point, grad_sideways))
    grad_q = Quaternion(
        inner(grad_change, sideways) + through_length * q.real,
        plus(grad_imaginary, times(q.imaginary, through_length)),
    )
    return grad_q, plus(grad, cross(grad_sideways, q.imaginary))
