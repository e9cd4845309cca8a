"""Formulas for the real spherical harmonics up to degree 4, with the signs of 3DGS files.

The harmonic of degree l and order m is a polynomial in z times the real part of (x + iy)^m, or for
a negative m the imaginary part of (x + iy)^-m. It is number l² + l + m in the basis.
"""

from typing import NamedTuple

from torch import Tensor

from rastergrad.ops.formulas import xp
from rastergrad.ops.formulas.varying import safe_inverse
from rastergrad.ops.formulas.vectors import Vector, inner, minus, times

MAX_DEGREE = 4
CONSTANT = 0.28209479177387814  # the harmonic of degree 0


class Factors(NamedTuple):
    polar: tuple[tuple[Tensor, ...], ...]  # by degree and |order|
    cosines: tuple[Tensor, ...]  # by |order|
    sines: tuple[Tensor, ...]


def direction_of(offset: Vector) -> tuple[Vector, Tensor]:
    """Also 1 over the length. Both are 0 for no offset."""
    squared = inner(offset, offset)
    inverse = safe_inverse(xp.sqrt(xp.where(squared > 0, squared, 1.0)))
    inverse = xp.where(squared > 0, inverse, 0.0)
    return times(offset, inverse), inverse


def direction_of_vjp(direction: Vector, inverse: Tensor, grad: Vector) -> Vector:
    return times(minus(grad, times(direction, inner(grad, direction))), inverse)


def factors_at(direction: Vector) -> Factors:
    x, y, z = direction
    one, zz = xp.ones_like(z), z * z
    polar = (
        (one * CONSTANT,),
        (0.4886025119029199 * z, -0.4886025119029199 * one),
        (0.31539156525252005 * (3 * zz - 1), -1.0925484305920792 * z, 0.5462742152960396 * one),
        (
            0.3731763325901154 * z * (5 * zz - 3),
            -0.4570457994644658 * (5 * zz - 1),
            1.445305721320277 * z,
            -0.5900435899266435 * one,
        ),
        (
            0.10578554691520431 * (zz * (35 * zz - 30) + 3),
            -0.6690465435572892 * z * (7 * zz - 3),
            0.47308734787878004 * (7 * zz - 1),
            -1.7701307697799304 * z,
            0.6258357354491761 * one,
        ),
    )
    cos2, sin2 = x * x - y * y, 2 * x * y
    cosines = one, x, cos2, x * cos2 - y * sin2, cos2 * cos2 - sin2 * sin2
    sines = xp.zeros_like(z), y, sin2, x * sin2 + y * cos2, 2 * cos2 * sin2
    return Factors(polar, cosines, sines)


def harmonic(factors: Factors, degree: int, order: int) -> Tensor:
    if order < 0:
        return factors.polar[degree][-order] * factors.sines[-order]
    else:
        return factors.polar[degree][order] * factors.cosines[order]


def harmonics_vjp(
    factors: Factors, degree: int, order: int, grad_cosine: Tensor, grad_sine: Tensor
) -> Vector:
    """The direction's gradient, from those of the harmonics of `order` and of `-order`."""
    x, y, z = xp.zeros_like(grad_cosine), xp.zeros_like(grad_cosine), xp.zeros_like(grad_cosine)
    if order > 0:
        polar = order * factors.polar[degree][order]
        cosine, sine = factors.cosines[order - 1], factors.sines[order - 1]
        x = polar * (grad_cosine * cosine + grad_sine * sine)
        y = polar * (grad_sine * cosine - grad_cosine * sine)
    if order < degree:
        # A Legendre function's derivative is the one of the next order, but for its norm.
        norm = ((degree - order) * (degree + order + 1) / (2 if order == 0 else 1)) ** 0.5
        slope = -norm * factors.polar[degree][order + 1]
        z = slope * (grad_cosine * factors.cosines[order] + grad_sine * factors.sines[order])
    return Vector(x, y, z)
