"""Formulas from any kind of light, through either reflection model, to the camera."""

from typing import Literal, NamedTuple

from torch import Tensor

from rastergrad.ops.formulas import xp
from rastergrad.ops.formulas.vectors import Vector, inner, minus, plus, times
from rastergrad.ops.shading.formulas import Incidence, reflection, reflection_vjp, unit, unit_vjp
from rastergrad.ops.shading.microfacets import (
    Patch,
    Reflectance,
    in_range,
    in_range_vjp,
    reflectance,
    reflectance_vjp,
    share_of_cells,
)

Model = Literal["blinn_phong", "gltf"]
Kind = Literal["directional", "point", "environment"]

LEAST_SQUARED_DISTANCE = 1e-12
# Keeps a mean over lights at 1 where none has any weight.
LEAST_WEIGHT = 1e-12


class Point(NamedTuple):
    """A point of the surface, with its model's two numbers."""

    normal: Vector
    to_camera: Vector
    gloss: Tensor  # specular, or metallic
    lobe: Tensor  # shininess, or roughness


def prepared(at: Point, model: Model) -> Point:
    if model == "gltf":
        return Point(*in_range(Patch(*at)))
    else:
        return at


def prepared_vjp(at: Point, model: Model, grad: Point) -> Point:
    if model == "gltf":
        return Point(*in_range_vjp(Patch(*at), Patch(*grad)))
    else:
        return grad


def added(a: Point, b: Point) -> Point:
    return Point(
        plus(a.normal, b.normal), plus(a.to_camera, b.to_camera), a.gloss + b.gloss, a.lobe + b.lobe
    )


def arriving(light: Vector, position: Vector, kind: Kind) -> tuple[Vector, Tensor]:
    """The unit direction to a light, and how much it has faded."""
    if kind == "point":
        offset = minus(light, position)
        return unit(offset), 1 / xp.maximum(inner(offset, offset), LEAST_SQUARED_DISTANCE)
    else:
        return light, xp.ones_like(position.x)


def arriving_vjp(
    light: Vector, position: Vector, kind: Kind, grad_direction: Vector, grad_fading: Tensor
) -> Vector:
    """The gradient of `light`. That of `position` is its opposite, for a point light."""
    if kind == "point":
        offset = minus(light, position)
        fading = 1 / xp.maximum(inner(offset, offset), LEAST_SQUARED_DISTANCE)
        by_distance = times(offset, -2 * grad_fading * fading * fading)
        return plus(unit_vjp(offset, grad_direction), by_distance)
    else:
        return grad_direction


def reflected(
    at: Point, to_light: Vector, is_cell: Tensor, model: Model, kind: Kind
) -> tuple[Reflectance, Tensor]:
    """As `microfacets.reflectance`."""
    if model == "gltf":
        return reflectance(Patch(*at), to_light, is_cell, kind == "environment")
    else:
        gloss, lit = reflection(Incidence(at.normal, at.to_camera, to_light, at.gloss, at.lobe))
        return Reflectance(lit, gloss * lit), xp.zeros_like(lit)


def reflected_vjp(
    at: Point,
    to_light: Vector,
    is_cell: Tensor,
    model: Model,
    kind: Kind,
    grad: Reflectance,
    grad_weight: Tensor,
) -> tuple[Point, Vector]:
    if model == "gltf":
        patch, grad_light = reflectance_vjp(
            Patch(*at), to_light, is_cell, kind == "environment", grad, grad_weight
        )
        return Point(*patch), grad_light
    else:
        incidence = Incidence(at.normal, at.to_camera, to_light, at.gloss, at.lobe)
        gloss, lit = reflection(incidence)
        found = reflection_vjp(incidence, grad.white * lit, grad.tinted + grad.white * gloss)
        return Point(found.normal, found.to_camera, found.specular, found.shininess), found.to_light


def filtered(light: Vector, color: Vector) -> Vector:
    """Channel by channel."""
    return Vector(light.x * color.x, light.y * color.y, light.z * color.z)


def seen_as(share: Reflectance, color: Vector) -> Vector:
    """What the camera sees of a white light."""
    x, y, z = times(color, share.tinted)
    return Vector(x + share.white, y + share.white, z + share.white)


def total(color: Vector) -> Tensor:
    return color.x + color.y + color.z


def lit_by(power: Vector, amount: Tensor, share: Reflectance, color: Vector) -> Vector:
    """What the camera sees of so much of a light, or of a sample's radiance."""
    return times(filtered(power, seen_as(share, color)), amount)


def lit_by_vjp(
    power: Vector, amount: Tensor, share: Reflectance, color: Vector, grad: Vector
) -> tuple[Vector, Tensor, Reflectance, Vector]:
    by_power, by_share = filtered(grad, seen_as(share, color)), times(filtered(grad, power), amount)
    grad_share = Reflectance(inner(by_share, color), total(by_share))
    return (
        times(by_power, amount),
        inner(by_power, power),
        grad_share,
        times(by_share, share.tinted),
    )


class Receiver(NamedTuple):
    at: Point  # `prepared`
    color: Vector
    position: Vector


class Light(NamedTuple):
    vector: Vector  # its direction or position
    power: Vector
    seen: Tensor  # from 0 to 1


def is_turned_away(receiver: Receiver, light: Vector, kind: Kind) -> Tensor:
    """Then the light adds nothing, to the picture or to any gradient. Half of a sky's are."""
    to_light, _ = arriving(light, receiver.position, kind)
    return inner(receiver.at.normal, to_light) <= 0


def from_light(
    receiver: Receiver, light: Light, is_cell: Tensor, model: Model, kind: Kind
) -> tuple[Vector, Tensor]:
    """What the camera sees of it; and its weight in the mean `seen` that shadows the samples."""
    to_light, fading = arriving(light.vector, receiver.position, kind)
    share, weight = reflected(receiver.at, to_light, is_cell, model, kind)
    found = lit_by(light.power, fading * light.seen, share, receiver.color)
    return found, weight * xp.maximum(total(light.power), 0.0)


def from_light_vjp(
    receiver: Receiver,
    light: Light,
    is_cell: Tensor,
    model: Model,
    kind: Kind,
    grad: Vector,
    mean: Tensor,
    grad_mean: Tensor,  # over the sum of all lights' weights
) -> tuple[Receiver, Light]:
    at, color, position = receiver
    vector, power, seen = light
    to_light, fading = arriving(vector, position, kind)
    share, weight = reflected(at, to_light, is_cell, model, kind)
    by_power, by_amount, grad_share, grad_color = lit_by_vjp(
        power, fading * seen, share, color, grad
    )
    luminance = total(power)
    grad_weight = xp.where(luminance >= 0, grad_mean * (seen - mean), 0.0)
    grad_at, by_direction = reflected_vjp(
        at, to_light, is_cell, model, kind, grad_share, grad_weight * luminance
    )
    grad_vector = arriving_vjp(vector, position, kind, by_direction, by_amount * seen)
    by_luminance, zero = grad_weight * weight, xp.zeros_like(weight)
    grad_power = plus(by_power, Vector(by_luminance, by_luminance, by_luminance))
    grad_seen = by_amount * fading + grad_mean * weight * xp.maximum(luminance, 0.0)
    grad_position = Vector(zero, zero, zero)
    if kind == "point":
        grad_position = minus(grad_position, grad_vector)
    return Receiver(grad_at, grad_color, grad_position), Light(grad_vector, grad_power, grad_seen)


def share_of_samples(at: Point) -> Tensor:
    """How much of an environment's specular reflection the importance samples give."""
    share, _, _ = share_of_cells(at.lobe, inner(at.normal, at.to_camera))
    return 1 - share


def share_of_samples_vjp(at: Point, grad: Tensor) -> Point:
    _, by_roughness, by_seen = share_of_cells(at.lobe, inner(at.normal, at.to_camera))
    return Point(
        times(at.to_camera, -grad * by_seen),
        times(at.normal, -grad * by_seen),
        xp.zeros_like(grad),
        -grad * by_roughness,
    )
