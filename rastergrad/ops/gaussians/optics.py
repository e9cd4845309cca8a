"""Formulas for where a lens shows a point of the camera's space, and how it stretches it there."""

from typing import Literal, NamedTuple

from torch import Tensor

from rastergrad.ops.formulas import xp
from rastergrad.ops.formulas.varying import safe_inverse
from rastergrad.ops.formulas.vectors import Vector, inner, times
from rastergrad.ops.transforms.lenses import Lens

Projection = Literal["perspective", "orthographic", "fisheye"]

# Perspective stretches without bound, so the Jacobian is taken at most this far outside the image.
MARGIN = 0.15


class Frame(NamedTuple):
    """What all views of a call share."""

    height: int
    width: int
    near: float
    far: float
    blur: float  # a variance, in pixels²
    min_radius: float
    projection: Projection
    antialiased: bool


class Linearized(NamedTuple):
    """A position in pixels, and the two rows of its Jacobian."""

    x: Tensor
    y: Tensor
    across: Vector
    down: Vector


def linearize(point: Vector, lens: Lens, frame: Frame) -> Linearized:
    if frame.projection == "perspective":
        return _perspective(point, lens, frame)
    elif frame.projection == "orthographic":
        return _orthographic(point, lens)
    else:
        return _fisheye(point, lens)


def linearize_vjp(point: Vector, lens: Lens, frame: Frame, grad: Linearized) -> tuple[Vector, Lens]:
    if frame.projection == "perspective":
        return _perspective_vjp(point, lens, frame, grad)
    elif frame.projection == "orthographic":
        return _orthographic_vjp(point, lens, grad)
    else:
        return _fisheye_vjp(point, lens, grad)


def _held(position: Tensor, side: int) -> Tensor:
    return xp.clamp(position, side * -MARGIN, side * (1 + MARGIN))


def _perspective(point: Vector, lens: Lens, frame: Frame) -> Linearized:
    inverse, zero = 1 / point.z, xp.zeros_like(point.z)
    x = lens.focal_x * point.x * inverse + lens.center_x
    y = lens.focal_y * point.y * inverse + lens.center_y
    across = Vector(lens.focal_x * inverse, zero, (lens.center_x - _held(x, frame.width)) * inverse)
    down = Vector(zero, lens.focal_y * inverse, (lens.center_y - _held(y, frame.height)) * inverse)
    return Linearized(x, y, across, down)


def _perspective_vjp(
    point: Vector, lens: Lens, frame: Frame, grad: Linearized
) -> tuple[Vector, Lens]:
    seen, inverse = _perspective(point, lens, frame), 1 / point.z
    lean_x, lean_y = grad.across.z * inverse, grad.down.z * inverse
    grad_x = grad.x - xp.where(_held(seen.x, frame.width) == seen.x, lean_x, 0.0)
    grad_y = grad.y - xp.where(_held(seen.y, frame.height) == seen.y, lean_y, 0.0)
    grad_across, grad_down = grad_x * lens.focal_x * inverse, grad_y * lens.focal_y * inverse
    stretch = inner(grad.across, seen.across) + inner(grad.down, seen.down)
    grad_z = -(grad_across * point.x + grad_down * point.y + stretch) * inverse
    return Vector(grad_across, grad_down, grad_z), Lens(
        (grad_x * point.x + grad.across.x) * inverse,
        (grad_y * point.y + grad.down.y) * inverse,
        grad_x + lean_x,
        grad_y + lean_y,
    )


def _orthographic(point: Vector, lens: Lens) -> Linearized:
    zero = xp.zeros_like(point.z)
    x, y = lens.focal_x * point.x + lens.center_x, lens.focal_y * point.y + lens.center_y
    across, down = Vector(zero + lens.focal_x, zero, zero), Vector(zero, zero + lens.focal_y, zero)
    return Linearized(x, y, across, down)


def _orthographic_vjp(point: Vector, lens: Lens, grad: Linearized) -> tuple[Vector, Lens]:
    grad_point = Vector(grad.x * lens.focal_x, grad.y * lens.focal_y, xp.zeros_like(point.z))
    focal_x, focal_y = grad.x * point.x + grad.across.x, grad.y * point.y + grad.down.y
    return grad_point, Lens(focal_x, focal_y, grad.x, grad.y)


class Bending(NamedTuple):
    """An equidistant fisheye, for a point that is r from its axis and at the angle θ to it."""

    scale: Tensor  # θ / r
    slope: Tensor  # d scale / dr, over r
    nearness: Tensor  # 1 / distance²


def _bending(point: Vector) -> Bending:
    """θ is halved three times and then summed as a series, which is smooth on the axis too."""
    r2 = point.x * point.x + point.y * point.y
    run = point.z + xp.sqrt(point.z * point.z + r2)
    run = run + xp.sqrt(run * run + r2)
    run = run + xp.sqrt(run * run + r2)
    t = r2 / (run * run)  # tan²(θ / 8)
    scale = 8 / run * (1 - t * (1 / 3 - t * (1 / 5 - t * (1 / 7 - t * (1 / 9 - t / 11)))))
    nearness = 1 / (r2 + point.z * point.z)
    # Near the axis the exact slope is a difference of nearly equal numbers.
    central = r2 < 0.01 * point.z * xp.abs(point.z)
    exact = (point.z * nearness - scale) / xp.where(central, 1.0, r2)
    z = xp.where(central, point.z, 1.0)
    t = xp.where(central, r2, 0.0) / (z * z)
    series = (t * (4 / 5 - t * (6 / 7 - t * (8 / 9 - t * (10 / 11)))) - 2 / 3) / (z * z * z)
    return Bending(scale, xp.where(central, series, exact), nearness)


def _fisheye_jacobian(point: Vector, bending: Bending) -> tuple[Vector, Vector]:
    """For a focal length of 1."""
    x, y, _ = point
    scale, slope, nearness = bending
    across = Vector(scale + x * x * slope, x * y * slope, -x * nearness)
    return across, Vector(x * y * slope, scale + y * y * slope, -y * nearness)


def _fisheye(point: Vector, lens: Lens) -> Linearized:
    bending = _bending(point)
    across, down = _fisheye_jacobian(point, bending)
    x = lens.focal_x * bending.scale * point.x + lens.center_x
    y = lens.focal_y * bending.scale * point.y + lens.center_y
    return Linearized(x, y, times(across, lens.focal_x), times(down, lens.focal_y))


def _fisheye_vjp(point: Vector, lens: Lens, grad: Linearized) -> tuple[Vector, Lens]:
    bending = _bending(point)
    x, y, z = point
    scale, slope, nearness = bending
    grad_x, grad_y = grad.x * lens.focal_x, grad.y * lens.focal_y
    across, down = times(grad.across, lens.focal_x), times(grad.down, lens.focal_y)
    shear = across.y + down.x
    grad_scale = grad_x * x + grad_y * y + across.x + down.y
    grad_slope = across.x * x * x + shear * x * y + down.y * y * y
    falloff = 2 * nearness * nearness
    by_distance = (across.z * x + down.z * y) * falloff
    curvature = -(z * falloff + 3 * slope) * safe_inverse(x * x + y * y)  # d slope / dr, over r
    radial = grad_scale * slope + grad_slope * curvature + by_distance
    grad_point = Vector(
        grad_x * scale + slope * (2 * across.x * x + shear * y) - across.z * nearness + radial * x,
        grad_y * scale + slope * (2 * down.y * y + shear * x) - down.z * nearness + radial * y,
        grad_slope * falloff - grad_scale * nearness + by_distance * z,
    )
    unit_across, unit_down = _fisheye_jacobian(point, bending)
    focal_x = grad.x * scale * x + inner(grad.across, unit_across)
    focal_y = grad.y * scale * y + inner(grad.down, unit_down)
    return grad_point, Lens(focal_x, focal_y, grad.x, grad.y)
