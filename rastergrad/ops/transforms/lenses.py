"""Formulas from a camera's space to clip space."""

from typing import NamedTuple

from torch import Tensor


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
