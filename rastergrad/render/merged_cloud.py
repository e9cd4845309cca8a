"""Any number of placed point clouds as one, so that their points blend in order of depth."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rastergrad.render.camera import Camera
from rastergrad.render.draw_options import DrawOptions
from rastergrad.render.merged_mesh import join_rows
from rastergrad.render.point_cloud import PointCloud
from rastergrad.render.point_renderer import draw_points
from rastergrad.render.rendering import Layer


class MergedCloud:
    """Lives for one render."""

    def __init__(
        self,
        clouds: Sequence[PointCloud],
        positions: Sequence[Tensor],  # those of the clouds, in world space
        scales: Sequence[Tensor],  # of their poses
        first_id: int,
    ) -> None:
        self.parts, self.first_id = list(zip(clouds, positions, scales, strict=True)), first_id
        self.positions = join_rows(positions)
        self.features = join_rows([cloud.features for cloud in clouds])
        self.opacities = torch.cat([c.opacities.expand(len(c.features)) for c in clouds])

    def draw(
        self,
        cameras: Camera,
        options: DrawOptions,
        near: Tensor | None,
        far: Tensor | None,
    ) -> Layer:
        radii = []
        for cloud, positions, scale in self.parts:
            if cloud.radius_unit == "world":
                own = cloud.radii * scale.to(positions.device)
            else:
                own = cloud.radii * options.supersample * cameras.pixel_size(positions)
            radii.append(own.expand(*own.shape[:-1], len(cloud.features))[..., None])
        color, alpha, depth, point = draw_points(
            *(self.positions, self.features, join_rows(radii)[..., 0], self.opacities, cameras),
            near=near,
            far=far,
        )
        normals = color.new_zeros(*point.shape, 3) if options.normals else None
        object_id = None
        if options.object_ids:
            counts = [len(cloud.features) for cloud, _, _ in self.parts]
            ids = [point.new_full((count,), i) for i, count in enumerate(counts, self.first_id)]
            object_id = torch.cat([*ids, point.new_full((1,), -1)])[point]
        return Layer(color, alpha, alpha * cameras.view_depth(depth)[..., None], normals, object_id)
