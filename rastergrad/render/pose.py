"""Where an object stands."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rastergrad import ops
from rastergrad.ops import checks
from rastergrad.render.camera import rigid_transform
from rastergrad.render.joining import join_rows, owners_of_rows
from rastergrad.render.parameters import Fields, Holder, as_floats, as_position


class Pose(Holder):
    """Scales an object, rotates it about its own origin, and then moves it.

    `rotation` [4] is a quaternion (w, x, y, z) of any length, `translation` is [3] and `scale` [].
    Frozen until `pose.requires_grad_()`, or for one part `pose.rotation.requires_grad_()`.
    """

    rotation: Tensor  # [4]
    translation: Tensor  # [3]
    scale: Tensor  # []

    FIELDS = "rotation", "translation", "scale"

    def __init__(
        self,
        rotation: Tensor | Sequence[float] = (1.0, 0.0, 0.0, 0.0),
        translation: Tensor | Sequence[float] = (0.0, 0.0, 0.0),
        scale: Tensor | float = 1.0,
    ) -> None:
        super().__init__()
        self.update(rotation=rotation, translation=translation, scale=scale)

    @classmethod
    def from_axis_angle(
        cls,
        axis: Tensor | Sequence[float],
        degrees: float,
        translation: Tensor | Sequence[float] = (0.0, 0.0, 0.0),
        scale: Tensor | float = 1.0,
    ) -> "Pose":
        """Rotated counter-clockwise, as seen from the tip of `axis`."""
        axis = F.normalize(as_floats(axis), dim=0)
        half = axis.new_full((1,), degrees / 2).deg2rad()
        return cls(torch.cat([half.cos(), half.sin() * axis]), translation, scale)

    @property
    def matrix(self) -> Tensor:
        """World from object, [4, 4]."""
        axes = torch.eye(3, dtype=self.rotation.dtype, device=self.rotation.device)
        rotated = ops.place_points(axes, self.rotation, axes.new_zeros(3), self.scale)
        return rigid_transform(rotated.T, self.translation)

    def _checked(self, fields: Fields) -> Fields:
        scale = fields.get("scale", 1.0)
        if isinstance(scale, int | float) and not scale > 0:
            raise ValueError(f"Pose: scale must be positive, got {scale}")
        for name, shape in ("rotation", (4,)), ("translation", (3,)), ("scale", ()):
            if name in fields:
                given = fields[name]
                values = as_position(given) if name == "translation" else as_floats(given)
                fields[name] = self._on_own_device(checks.geometry("Pose", name, values, shape))
        return fields


def placed(points: Sequence[Tensor], poses: Sequence[Pose]) -> Tensor:  # [V, 3] or [B, V, 3]
    """The objects' `points`, each [V, 3] or [B, V, 3], joined and in world space."""
    joined = join_rows(points)
    fields = [(pose.rotation, pose.translation, pose.scale) for pose in poses]
    if any(field.device != joined.device for pose in fields for field in pose):
        fields = [
            (r.to(joined.device), t.to(joined.device), s.to(joined.device)) for r, t, s in fields
        ]
    if len(poses) == 1:
        return ops.place_points(joined, *fields[0])
    owners = owners_of_rows(joined.device, [part.shape[-2] for part in points])
    rotations, translations, scales = map(torch.stack, zip(*fields, strict=True))
    return ops.place_points(joined, rotations, translations, scales, owners)
