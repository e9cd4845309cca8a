"""Formulas between a camera's space and its image."""

from typing import NamedTuple

from torch import Tensor

from rastergrad.ops.formulas.vectors import Vector, cross, inner, plus, times


class Homogeneous(NamedTuple):
    x: Tensor
    y: Tensor
    z: Tensor
    w: Tensor


class Lens(NamedTuple):
    """In pixels."""

    focal_x: Tensor
    focal_y: Tensor
    center_x: Tensor
    center_y: Tensor


class Frustum(NamedTuple):
    height: int
    width: int
    z_scale: float  # clip z is this, or without perspective this times the depth


def to_clip(point: Homogeneous, lens: Lens, frustum: Frustum, perspective: bool) -> Homogeneous:
    z, w = point.w if perspective else point.z, point.z if perspective else point.w
    across, down = 2 / frustum.width, 2 / frustum.height
    x = lens.focal_x * across * point.x + (lens.center_x * across - 1) * w
    y = lens.focal_y * down * point.y + (lens.center_y * down - 1) * w
    return Homogeneous(x, y, z * frustum.z_scale, w)


def to_clip_vjp(
    point: Homogeneous, lens: Lens, frustum: Frustum, perspective: bool, grad: Homogeneous
) -> tuple[Homogeneous, Lens]:
    w = point.z if perspective else point.w
    x, y, z = grad.x * (2 / frustum.width), grad.y * (2 / frustum.height), grad.z * frustum.z_scale
    grad_w = grad.w + (lens.center_x * x - grad.x) + (lens.center_y * y - grad.y)
    grad_point = Homogeneous(
        lens.focal_x * x,
        lens.focal_y * y,
        grad_w if perspective else z,
        z if perspective else grad_w,
    )
    return grad_point, Lens(x * point.x, y * point.y, x * w, y * w)


def inverse_columns(first: Vector, second: Vector, third: Vector) -> tuple[Vector, Vector, Vector]:
    """Of the 3×3 matrix with these rows."""
    factor = 1 / inner(first, cross(second, third))
    right, down = times(cross(second, third), factor), times(cross(third, first), factor)
    return right, down, times(cross(first, second), factor)


def ray(
    right: Vector,
    down: Vector,
    forward: Vector,
    lens: Lens,
    row: Tensor,
    column: Tensor,
    perspective: bool,
) -> tuple[Vector, Vector, Vector]:
    """The direction of a pixel of a camera with these axes, and its change per column and row."""
    spread = 1.0 if perspective else 0.0
    per_column, per_row = times(right, spread / lens.focal_x), times(down, spread / lens.focal_y)
    across = plus(forward, times(per_column, column + 0.5 - lens.center_x))
    return plus(across, times(per_row, row + 0.5 - lens.center_y)), per_column, per_row
