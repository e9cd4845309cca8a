"""Point clouds."""

from typing import Literal

import torch
from torch import Tensor

from rastergrad.ops import checks
from rastergrad.ops.points.spacing import point_spacing
from rastergrad.render.mesh import DEFAULT_GREY, bounding_box
from rastergrad.render.parameters import Holder, hold

RadiusUnit = Literal["world", "pixels"]

# A stray point's default radius is at most this many times the typical one.
_LARGEST_DEFAULT = 4.0
_LONE_RADIUS = 0.01


class PointCloud(Holder):
    """Round points that face the camera, each most opaque at its centre and clear at its rim.

    `features` are what is drawn: colours in linear light, or any channels; grey if not given.
    `radii` and `opacities` are one number for all, or one for each point. Without `radii`, each
    point reaches its neighbours, so that surfaces are closed at any distance. Features are
    trainable. The rest is frozen until, for example, `cloud.positions.requires_grad_()`.
    """

    positions: Tensor  # [P, 3], or [B, P, 3] with one shape for each view
    features: Tensor  # [P, C]
    radii: Tensor  # [P] or [], in `radius_unit`
    opacities: Tensor  # [P] or [], from 0 to 1

    def __init__(
        self,
        positions: Tensor,
        features: Tensor | None = None,
        *,
        radii: Tensor | float | None = None,
        opacities: Tensor | float = 1.0,
        radius_unit: RadiusUnit = "world",
    ) -> None:
        super().__init__()
        positions = checks.geometry("PointCloud", "positions", positions, ("P", 3), ("B", "P", 3))
        hold(self, "positions", positions, trainable=False)
        count = positions.shape[-2]

        if features is None:
            features = torch.full((count, 3), DEFAULT_GREY, device=positions.device)
        checks.floating("PointCloud", "features", features, (count, "C"))
        hold(self, "features", features, trainable=True)

        checks.choice("PointCloud", "radius_unit", radius_unit, RadiusUnit)
        self.radius_unit = radius_unit
        if radii is None:
            if radius_unit == "pixels":
                raise ValueError("PointCloud: radius_unit 'pixels' needs radii, got None")
            radii = default_radii(positions if positions.dim() == 2 else positions[0])
        for name, values in (("radii", radii), ("opacities", opacities)):
            if not isinstance(values, Tensor):
                if not (values >= 0 and (name == "radii" or values <= 1)):
                    expectation = "at least 0" if name == "radii" else "from 0 to 1"
                    raise ValueError(f"PointCloud: {name} must be {expectation}, got {values}")
                values = torch.tensor(float(values), device=positions.device)
            values = checks.geometry("PointCloud", name, values, (count,), ())
            hold(self, name, values, trainable=False)

    @property
    def channels(self) -> int:
        return self.features.shape[1]

    @property
    def bounds(self) -> Tensor:  # [2, 3] least and greatest corner
        return bounding_box(self.positions)

    def extra_repr(self) -> str:
        return f"{self.positions.shape[-2]} points, {self.channels} channels"


def default_radii(positions: Tensor) -> Tensor:  # [P, 3] -> [P] float32
    """Radii in world units with which neighbouring points overlap enough to hide what is behind."""
    spacing = point_spacing(positions).float()
    typical = spacing.nanmedian().nan_to_num(_LONE_RADIUS)
    return torch.fmin(spacing.where(~spacing.isnan(), typical), _LARGEST_DEFAULT * typical)
