"""Formulas for a face's area vector: its normal, twice as long as its area is large."""

from torch import Tensor

from rastergrad.ops.formulas import xp
from rastergrad.ops.formulas.clip_space import in_reach
from rastergrad.ops.formulas.vectors import Vector, cross, minus, plus


def _size(corner: Vector) -> Tensor:
    return xp.abs(corner.x) + xp.abs(corner.y) + xp.abs(corner.z)


def _side(start: Vector, end: Vector, counts: Tensor) -> Vector:
    x, y, z = minus(end, start)
    return Vector(xp.where(counts, x, 0.0), xp.where(counts, y, 0.0), xp.where(counts, z, 0.0))


def _sides(a: Vector, b: Vector, c: Vector) -> tuple[Vector, Vector]:
    """Zeros for a face with a corner that is not finite, which must not spoil its neighbours."""
    counts = in_reach(_size(a), _size(b), _size(c), xp.zeros_like(a.x))
    return _side(a, b, counts), _side(a, c, counts)


def area_vector(a: Vector, b: Vector, c: Vector) -> Vector:
    to_b, to_c = _sides(a, b, c)
    return cross(to_b, to_c)


def area_vector_vjp(a: Vector, b: Vector, c: Vector, grad: Vector) -> tuple[Vector, Vector, Vector]:
    to_b, to_c = _sides(a, b, c)
    grad_b, grad_c = cross(to_c, grad), cross(grad, to_b)
    x, y, z = plus(grad_b, grad_c)
    return Vector(-x, -y, -z), grad_b, grad_c
