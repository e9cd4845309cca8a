"""Formulas for unit vectors, and for Blinn and Phong's reflection."""

from typing import NamedTuple

from torch import Tensor

from rastergrad.ops.formulas import xp
from rastergrad.ops.formulas.vectors import Vector, inner, minus, plus, times

LEAST_COSINE = 1e-6
LN_2 = 0.6931471805599453


class Incidence(NamedTuple):
    """Three unit vectors, and the strength and exponent of the highlight."""

    normal: Vector
    to_camera: Vector
    to_light: Vector
    specular: Tensor
    shininess: Tensor


def _inverse_length(vector: Vector) -> Tensor:
    """0 for a zero vector. Small ones, as of small faces, are still scaled."""
    squared = inner(vector, vector)
    return xp.where(squared > 0, 1 / xp.sqrt(xp.where(squared > 0, squared, 1.0)), 0.0)


def unit(vector: Vector) -> Vector:
    return times(vector, _inverse_length(vector))


def unit_vjp(vector: Vector, grad: Vector) -> Vector:
    direction = unit(vector)
    return times(minus(grad, times(direction, inner(direction, grad))), _inverse_length(vector))


def face_forward(vector: Vector, side: Vector, viewer: Vector) -> Vector:
    """`vector`, reversed where `side` points away from `viewer`. It is its own vjp."""
    return times(vector, xp.where(inner(side, viewer) < 0, -1.0, xp.ones_like(vector.x)))


def _highlight(at: Incidence) -> tuple[Tensor, Tensor]:
    """The cosine of the normal with the halfway vector, and its power."""
    cosine = xp.maximum(inner(at.normal, unit(plus(at.to_light, at.to_camera))), LEAST_COSINE)
    return cosine, xp.exp2(at.shininess * xp.log2(cosine))


def reflection(at: Incidence) -> tuple[Tensor, Tensor]:
    """A surface shows its colour plus the first of these, times the second."""
    _, power = _highlight(at)
    lit = inner(at.normal, at.to_light)
    return at.specular * power, xp.where(lit > 0, lit, 0.0)


def reflection_vjp(at: Incidence, grad_gloss: Tensor, grad_lit: Tensor) -> Incidence:
    cosine, power = _highlight(at)
    grad_log_power, between = grad_gloss * at.specular * power, plus(at.to_light, at.to_camera)
    grad_cosine = xp.where(cosine > LEAST_COSINE, grad_log_power * at.shininess / cosine, 0.0)
    grad_between = unit_vjp(between, times(at.normal, grad_cosine))
    grad_lit = xp.where(inner(at.normal, at.to_light) > 0, grad_lit, 0.0)
    return Incidence(
        plus(times(unit(between), grad_cosine), times(at.to_light, grad_lit)),
        grad_between,
        plus(grad_between, times(at.normal, grad_lit)),
        grad_gloss * power,
        grad_log_power * xp.log2(cosine) * LN_2,
    )
