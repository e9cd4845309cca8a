"""Formulas of glTF's metallic-roughness model, for one light.

It is GGX with α = roughness², Schlick's Fresnel term and height-correlated Smith masking. A light's
colour is its irradiance over π, so these give π times the BRDF, times the cosine.

An environment is both a set of lights and a mip pyramid (see `sky`). The lights give all diffuse
reflection, and the specular reflection wherever the lobe is wider than they are. Importance samples
of the pyramid give the rest (see `visible_normals`).
"""

from typing import NamedTuple

from torch import Tensor

from rastergrad.ops.formulas import xp
from rastergrad.ops.formulas.vectors import Vector, inner, minus, plus, times
from rastergrad.ops.shading.formulas import LN_2, unit, unit_vjp

DIELECTRIC = 0.04  # what anything but metal reflects, head on
LEAST_ROUGHNESS = 0.05  # a narrower lobe is lost in float32
LEAST_COSINE = 0.02  # of a normal with the direction to the camera
# A lobe of width 1 reads this mip level, counted from the finest one that lacks the bright lights.
LEVEL_OF_UNIT_WIDTH = 4.4
# From the first α to the second, the sky's cells take over from the samples.
GLOSSY, ROUGH = 0.16, 0.29
GRAZING = 0.45  # what α counts for in that, where the surface is seen edge on
# The samples are shadowed as the lights are that lie in this lobe about the mirror direction.
SHADOW_SHARPNESS = 30.0


class Patch(NamedTuple):
    """A point of the surface. Both vectors are of unit length."""

    normal: Vector
    to_camera: Vector
    metallic: Tensor
    roughness: Tensor


class Reflectance(NamedTuple):
    """The camera sees the light times `tinted` times the surface's colour, plus times `white`."""

    tinted: Tensor
    white: Tensor


def _bent(at: Patch) -> tuple[Vector, Tensor]:
    push = xp.maximum(LEAST_COSINE - inner(at.normal, at.to_camera), 0.0)
    return plus(at.normal, times(at.to_camera, push)), push


def in_range(at: Patch) -> Patch:
    """With its numbers clamped, and a shading normal that faced away bent towards the camera."""
    normal, _ = _bent(at)
    roughness = xp.clamp(at.roughness, LEAST_ROUGHNESS, 1.0)
    return Patch(unit(normal), at.to_camera, xp.clamp(at.metallic, 0.0, 1.0), roughness)


def in_range_vjp(at: Patch, grad: Patch) -> Patch:
    normal, push = _bent(at)
    grad_bent = unit_vjp(normal, grad.normal)
    grad_push = xp.where(push > 0, inner(grad_bent, at.to_camera), 0.0)
    return Patch(
        minus(grad_bent, times(at.to_camera, grad_push)),
        plus(grad.to_camera, minus(times(grad_bent, push), times(at.normal, grad_push))),
        xp.where((at.metallic >= 0) & (at.metallic <= 1), grad.metallic, 0.0),
        xp.where((at.roughness >= LEAST_ROUGHNESS) & (at.roughness <= 1), grad.roughness, 0.0),
    )


def smith(cosine: Tensor, alpha: Tensor) -> Tensor:
    return xp.sqrt(alpha * alpha + (1 - alpha * alpha) * cosine * cosine)


def smith_vjp(cosine: Tensor, alpha: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    scaled = xp.quotient(grad, smith(cosine, alpha))
    return scaled * (1 - alpha * alpha) * cosine, scaled * (1 - cosine * cosine) * alpha


def masking(lit: Tensor, seen: Tensor, alpha: Tensor) -> Tensor:
    """Smith's term over 4 `seen`, from the normal's cosines with the light and the camera."""
    return xp.quotient(0.5 * lit, lit * smith(seen, alpha) + seen * smith(lit, alpha) + 1e-20)


def masking_vjp(
    lit: Tensor, seen: Tensor, alpha: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    of_lit, of_seen = smith(lit, alpha), smith(seen, alpha)
    inverse = xp.quotient(1.0, lit * of_seen + seen * of_lit + 1e-20)
    grad_below = -grad * 0.5 * lit * inverse * inverse
    by_lit, alpha_by_lit = smith_vjp(lit, alpha, grad_below * seen)
    by_seen, alpha_by_seen = smith_vjp(seen, alpha, grad_below * lit)
    return (
        grad * 0.5 * inverse + grad_below * of_seen + by_lit,
        grad_below * of_lit + by_seen,
        alpha_by_lit + alpha_by_seen,
    )


class Lobes(NamedTuple):
    """What is reflected before Fresnel's term, and the cosine that this depends on."""

    diffuse: Tensor
    specular: Tensor
    cosine: Tensor  # of the microfacet's normal with the direction to the camera
    metallic: Tensor


def fresnel(lobes: Lobes) -> Reflectance:
    turn, dielectric = xp.maximum(1 - lobes.cosine, 0.0), 1 - lobes.metallic
    schlick = (turn * turn) * (turn * turn) * turn
    body = dielectric * (1 - DIELECTRIC) * lobes.diffuse + lobes.metallic * lobes.specular
    coat = schlick + dielectric * DIELECTRIC * (1 - schlick)
    return Reflectance((1 - schlick) * body, coat * lobes.specular)


def fresnel_vjp(lobes: Lobes, grad: Reflectance) -> Lobes:
    turn, dielectric = xp.maximum(1 - lobes.cosine, 0.0), 1 - lobes.metallic
    fourth = (turn * turn) * (turn * turn)
    schlick = fourth * turn
    body = dielectric * (1 - DIELECTRIC) * lobes.diffuse + lobes.metallic * lobes.specular
    grad_body, grad_coat = grad.tinted * (1 - schlick), grad.white * lobes.specular
    return Lobes(
        grad_body * (1 - DIELECTRIC) * dielectric,
        grad_body * lobes.metallic
        + grad.white * (schlick + dielectric * DIELECTRIC * (1 - schlick)),
        5 * fourth * (grad.tinted * body - grad_coat * (1 - dielectric * DIELECTRIC)),
        grad_body * (lobes.specular - lobes.diffuse * (1 - DIELECTRIC))
        - grad_coat * DIELECTRIC * (1 - schlick),
    )


def _ramp(value: Tensor) -> tuple[Tensor, Tensor]:
    """`value` clamped to [0, 1], and the slope of that."""
    return xp.clamp(value, 0.0, 1.0), xp.where((value >= 0) & (value <= 1), 1.0, 0.0)


def share_of_cells(roughness: Tensor, seen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """How much of the sky's specular reflection its cells give, and both derivatives of that.

    `seen` is the normal's cosine with the direction to the camera. A grazing view narrows the lobe.
    """
    narrowing = GRAZING + seen * (1 - GRAZING)
    share, slope = _ramp((roughness * roughness * narrowing - GLOSSY) * (1 / (ROUGH - GLOSSY)))
    slope = slope * roughness * (1 / (ROUGH - GLOSSY))
    return share, 2 * slope * narrowing, slope * roughness * (1 - GRAZING)


class Angles(NamedTuple):
    """Of one light, with its microfacet, whose normal is halfway to the camera."""

    lit: Tensor  # the normal's cosine with the light, or 0
    seen: Tensor  # with the direction to the camera
    between: Tensor  # the squared length of the sum of those two directions
    aligned: Tensor  # the squared cosine of the microfacet's normal with the surface's
    width: Tensor  # α at the lobe's peak, and more in its tails. GGX is 1 / (π width²)


def _angles(at: Patch, to_light: Vector) -> Angles:
    lit, seen = xp.maximum(inner(at.normal, to_light), 0.0), inner(at.normal, at.to_camera)
    between = xp.maximum(2 + 2 * inner(at.to_camera, to_light), 1e-6)
    aligned = xp.minimum(xp.quotient((lit + seen) * (lit + seen), between), 1.0)
    alpha = at.roughness * at.roughness
    return Angles(lit, seen, between, aligned, (1 - aligned) * (1 / alpha) + aligned * alpha)


def mip_level(width: Tensor, roughness: Tensor, seen: Tensor) -> Tensor:
    """That whose texels are as large as a sample's solid angle, which a grazing view shrinks."""
    area = 0.5 * (seen + smith(seen, roughness * roughness))
    return xp.log2(width) + (LEVEL_OF_UNIT_WIDTH + 0.5 * xp.log2(area))


def mip_level_vjp(
    width: Tensor, roughness: Tensor, seen: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    alpha = roughness * roughness
    by_area = (0.5 / LN_2) / (seen + smith(seen, alpha))
    by_seen, by_alpha = smith_vjp(seen, alpha, by_area)
    grad_width = xp.quotient(grad, width) * (1 / LN_2)
    return grad_width, grad * 2 * roughness * by_alpha, grad * (by_area + by_seen)


def _specular_share(at: Patch, angles: Angles, is_cell: Tensor) -> Tensor:
    """Of a light of an environment. A bright one counts where the samples' mip level lacks it."""
    of_bright, _ = _ramp(mip_level(angles.width, at.roughness, angles.seen) + 1)
    of_cell, _, _ = share_of_cells(at.roughness, angles.seen)
    return xp.where(is_cell, of_cell, of_bright)


def _specular_share_vjp(
    at: Patch, angles: Angles, is_cell: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the width, the roughness and `seen`."""
    _, slope = _ramp(mip_level(angles.width, at.roughness, angles.seen) + 1)
    grad_level, grad_cell = xp.where(is_cell, 0.0, grad * slope), xp.where(is_cell, grad, 0.0)
    width, roughness, seen = mip_level_vjp(angles.width, at.roughness, angles.seen, grad_level)
    _, by_roughness, by_seen = share_of_cells(at.roughness, angles.seen)
    return width, roughness + grad_cell * by_roughness, seen + grad_cell * by_seen


def _near_mirror(angles: Angles) -> Tensor:
    cosine = 2 * angles.lit * angles.seen + 1 - 0.5 * angles.between
    return xp.exp2((cosine - 1) * SHADOW_SHARPNESS)


def reflectance(
    at: Patch, to_light: Vector, is_cell: Tensor, in_environment: bool
) -> tuple[Reflectance, Tensor]:
    """Of one light; and its weight among those whose shadows stand for the samples'."""
    angles = _angles(at, to_light)
    unmasked = masking(angles.lit, angles.seen, at.roughness * at.roughness)
    specular, weight = xp.quotient(unmasked, angles.width * angles.width), xp.zeros_like(unmasked)
    if in_environment:
        share = _specular_share(at, angles, is_cell)
        specular, weight = specular * share, (1 - share) * angles.lit * _near_mirror(angles)
    return fresnel(Lobes(angles.lit, specular, 0.5 * xp.sqrt(angles.between), at.metallic)), weight


def reflectance_vjp(
    at: Patch,
    to_light: Vector,
    is_cell: Tensor,
    in_environment: bool,
    grad: Reflectance,
    grad_weight: Tensor,
) -> tuple[Patch, Vector]:
    angles, alpha = _angles(at, to_light), at.roughness * at.roughness
    lit, seen, between, aligned, width = angles
    lobe, cosine = xp.quotient(1.0, width * width), 0.5 * xp.sqrt(between)
    specular, share = masking(lit, seen, alpha) * lobe, xp.ones_like(lit)
    if in_environment:
        share = _specular_share(at, angles, is_cell)
    lobes = fresnel_vjp(Lobes(lit, specular * share, cosine, at.metallic), grad)
    grad_lit, grad_seen, grad_alpha = masking_vjp(lit, seen, alpha, lobes.specular * share * lobe)
    grad_lit, grad_between = grad_lit + lobes.diffuse, xp.quotient(lobes.cosine * 0.125, cosine)
    grad_width = xp.quotient(-2 * lobes.specular * share * specular, width)
    grad_roughness = xp.zeros_like(lit)
    if in_environment:
        grad_near = grad_weight * _near_mirror(angles)
        grad_share = lobes.specular * specular - grad_near * lit
        by_width, grad_roughness, by_seen = _specular_share_vjp(at, angles, is_cell, grad_share)
        grad_width += by_width
        grad_mirror = grad_near * (1 - share) * lit * (SHADOW_SHARPNESS * LN_2)
        grad_lit += grad_near * (1 - share) + 2 * seen * grad_mirror
        grad_seen += 2 * lit * grad_mirror + by_seen
        grad_between -= 0.5 * grad_mirror
    grad_alpha += grad_width * (aligned - (1 - aligned) * (1 / (alpha * alpha)))
    grad_aligned = xp.quotient(grad_width * (alpha - 1 / alpha), between)
    grad_lit = xp.where(lit > 0, grad_lit + grad_aligned * 2 * (lit + seen), 0.0)
    grad_seen += grad_aligned * 2 * (lit + seen)
    grad_across = 2 * (grad_between - grad_aligned * aligned)
    grad_at = Patch(
        plus(times(to_light, grad_lit), times(at.to_camera, grad_seen)),
        plus(times(at.normal, grad_seen), times(to_light, grad_across)),
        lobes.metallic,
        grad_roughness + 2 * at.roughness * grad_alpha,
    )
    return grad_at, plus(times(at.normal, grad_lit), times(at.to_camera, grad_across))
