"""PyTorch3D's transforms, which act on row vectors. Its cameras have x left and y up."""

from typing import Any

import torch
from torch import Tensor

from rastergrad import ops
from rastergrad.ops import checks
from rastergrad.ops.runtime.upload import upload
from rastergrad.render.camera import Camera

Device = torch.device | str


class Transform3d:
    """What cameras return."""

    def __init__(self, matrix: Tensor) -> None:  # [N, 4, 4]
        self._matrix = matrix

    def get_matrix(self) -> Tensor:
        return self._matrix

    def compose(self, *others: "Transform3d") -> "Transform3d":
        """This transform, and then the others."""
        matrix = self._matrix
        for other in others:
            # A matrix product would be cut short by autocast or TF32.
            matrix = (matrix[..., None] * other.get_matrix()[:, None]).sum(2)
        return Transform3d(matrix)

    def inverse(self) -> "Transform3d":
        return Transform3d(torch.linalg.inv_ex(self._matrix).inverse)

    def transform_points(self, points: Tensor, eps: float | None = None) -> Tensor:
        """`points` [P, 3] or [N, P, 3]. They are divided by a w at least `eps` from 0."""
        result = divide_by_w(ops.transform_points(self._matrix.mT, points), eps)
        return result[0] if points.dim() == 2 and len(result) == 1 else result


def divide_by_w(homogeneous: Tensor, eps: float | None) -> Tensor:  # [..., 4] -> [..., 3]
    """NaN, with a gradient of 0, where w is 0 or so small that the gradient would overflow."""
    xyz, w = homogeneous.split([3, 1], -1)
    if eps is not None:
        w = torch.where(w < 0, w.clamp(max=-eps), w.clamp(min=eps))
    with torch.no_grad():
        usable = (xyz / w.square()).norm(1, -1, keepdim=True) < torch.inf
    return torch.where(usable, xyz / w.where(usable, 1.0), torch.nan)


def as_floats(values: Any, device: Device) -> Tensor:
    """A number, sequence or tensor, as a floating-point tensor of at least one dimension."""
    if isinstance(values, Tensor):
        tensor = values.to(device, values.dtype if values.is_floating_point() else torch.float32)
    else:
        tensor = upload(torch.as_tensor(values, dtype=torch.float32), device)
    return tensor if tensor.dim() else tensor[None]


def flip_xy(vectors: Tensor) -> Tensor:  # [..., 3]
    """Between PyTorch3D's camera axes and OpenCV's."""
    return torch.cat([-vectors[..., :2], vectors[..., 2:]], -1)


def look_at_view_transform(
    dist: Any = 1.0,
    elev: Any = 0.0,
    azim: Any = 0.0,
    degrees: bool = True,
    eye: Any = None,
    at: Any = ((0, 0, 0),),
    up: Any = ((0, 1, 0),),
    device: Device = "cpu",
) -> tuple[Tensor, Tensor]:  # R [N, 3, 3], T [N, 3]
    """The pose of cameras that face `at`, from `eye` or else from a place on a sphere around it."""
    at, up = as_floats(at, device), as_floats(up, device)
    if eye is None:
        dist, elev, azim = (as_floats(value, device).flatten() for value in (dist, elev, azim))
        checks.batch("look_at_view_transform", dist=dist, elev=elev, azim=azim)
        if degrees:
            elev, azim = elev.deg2rad(), azim.deg2rad()
        direction = elev.cos() * azim.sin(), elev.sin(), elev.cos() * azim.cos()
        eye = at + dist[:, None] * torch.stack(torch.broadcast_tensors(*direction), 1)
    pose = Camera.look_at(as_floats(eye, device), at, up=up, size=(1, 1)).camera_from_world
    return flip_xy(pose[:, :3, :3].mT), flip_xy(pose[:, :3, 3])
