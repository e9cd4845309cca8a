"""Where an object stands."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rastergrad.ops.core import checks
from rastergrad.render.camera import rigid_transform
from rastergrad.render.parameters import Holder, as_floats, hold


class Pose(Holder):
    """Scales an object, rotates it about its own origin, and then moves it.

    Frozen until `pose.requires_grad_()`, or for one part `pose.rotation.requires_grad_()`.
    """

    rotation: Tensor  # [4] a quaternion (w, x, y, z) of any length
    translation: Tensor  # [3]
    scale: Tensor  # [] positive

    def __init__(
        self,
        rotation: Tensor | Sequence[float] = (1.0, 0.0, 0.0, 0.0),
        translation: Tensor | Sequence[float] = (0.0, 0.0, 0.0),
        scale: Tensor | float = 1.0,
    ) -> None:
        super().__init__()
        if not isinstance(scale, Tensor) and not scale > 0:
            raise ValueError(f"Pose: scale must be positive, got {scale}")
        parts = (
            ("rotation", rotation, (4,)),
            ("translation", translation, (3,)),
            ("scale", scale, ()),
        )
        for name, values, shape in parts:
            hold(
                self, name, checks.geometry("Pose", name, as_floats(values), shape), trainable=False
            )

    @classmethod
    def from_axis_angle(
        cls,
        axis: Tensor | Sequence[float],
        degrees: float,
        translation: Tensor | Sequence[float] = (0.0, 0.0, 0.0),
        scale: Tensor | float = 1.0,
    ) -> "Pose":
        """Turned counter-clockwise, as seen from the tip of `axis`."""
        axis = F.normalize(as_floats(axis), dim=0)
        half = axis.new_full((1,), degrees / 2).deg2rad()
        return cls(torch.cat([half.cos(), half.sin() * axis]), translation, scale)

    @property
    def matrix(self) -> Tensor:  # [4, 4] world from object
        return pose_matrices([self], self.rotation.device)[0]


def pose_matrices(poses: Sequence[Pose], device: torch.device) -> Tensor:  # [N, 4, 4]
    """Many poses for the launches of one."""
    quaternion = F.normalize(torch.stack([pose.rotation.to(device) for pose in poses]), dim=1)
    real, imaginary = quaternion[:, None, :1], quaternion[:, None, 1:]
    axes = torch.eye(3, dtype=quaternion.dtype, device=quaternion.device)[None]
    turn = 2 * torch.linalg.cross(imaginary, axes)
    turned_axes = axes + real * turn + torch.linalg.cross(imaginary, turn)
    scale = torch.stack([pose.scale.to(device) for pose in poses])[:, None, None]
    return rigid_transform(
        scale * turned_axes.mT, torch.stack([p.translation.to(device) for p in poses])
    )
