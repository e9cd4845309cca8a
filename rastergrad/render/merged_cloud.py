"""Any number of placed point clouds as one, so that their points blend in order of depth."""

from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from rastergrad.render.camera import Camera
from rastergrad.render.draw_options import DrawOptions
from rastergrad.render.joining import integers_on, join_rows, owners_of_rows
from rastergrad.render.point_cloud import PointCloud, RadiusUnit
from rastergrad.render.point_renderer import draw_points
from rastergrad.render.pose import Pose
from rastergrad.render.rendering import Layer


class MergedCloud:
    """Lives for one render."""

    def __init__(
        self,
        clouds: Sequence[PointCloud],
        positions: Tensor,  # of all the clouds, in world space
        poses: Sequence[Pose],
        first_id: int,
        cameras: Camera,
        options: DrawOptions,
    ) -> None:
        self.clouds, self.positions, self.first_id = clouds, positions, first_id
        self.cameras, self.options = cameras, options
        self.features = join_rows([cloud.features for cloud in clouds])
        self.opacities = self._per_point([cloud.opacities for cloud in clouds])
        in_pixels = [cloud.radius_unit == "pixels" for cloud in clouds]
        self.radius_unit: RadiusUnit = "pixels" if all(in_pixels) else "world"
        self.radii = self._per_point(
            [
                cloud.radii * (options.supersample if pixels else pose.scale.to(positions.device))
                for cloud, pose, pixels in zip(clouds, poses, in_pixels, strict=True)
            ]
        )
        if any(in_pixels) and not all(in_pixels):
            converted = integers_on(positions.device, in_pixels)[self._owners] > 0
            self.radii = self.radii * cameras.pixel_size(positions).where(converted, 1.0)

    def draw(self, near: Tensor | None, far: Tensor | None) -> Layer:
        """The points from one clip z/w [B, H, W] to another."""
        color, alpha, depth, point = draw_points(
            *(self.positions, self.features, self.radii, self.opacities, self.cameras),
            radius_unit=self.radius_unit,
            near=near,
            far=far,
        )
        normals = color.new_zeros(*point.shape, 3) if self.options.normals else None
        object_id = None
        if self.options.object_ids:
            object_id = F.pad(self._owners + self.first_id, (0, 1), value=-1)[point]
        depth = alpha * self.cameras.view_depth(depth)[..., None]
        return Layer(color, alpha, depth, normals, object_id)

    @cached_property
    def _owners(self) -> Tensor:  # [P] into `clouds`
        return owners_of_rows(self.positions.device, [len(c.features) for c in self.clouds])

    def _per_point(self, values: Sequence[Tensor]) -> Tensor:  # each [] or [P]
        if len(values) == 1:
            return values[0]
        pairs = zip(values, self.clouds, strict=True)
        return torch.cat([value.expand(len(cloud.features)) for value, cloud in pairs])
