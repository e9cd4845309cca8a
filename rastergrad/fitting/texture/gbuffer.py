"""The G-buffer of a batch of views: what each pixel sees of the mesh, and how well."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rastergrad import ops
from rastergrad.files.views import resample
from rastergrad.fitting import planes
from rastergrad.fitting.normalized_mesh import NormalizedMesh
from rastergrad.fitting.texture.batches import OPAQUE
from rastergrad.ops.portable.chunks import chunk_size, even_slices
from rastergrad.render.camera import Camera

# A bend in the depth image of more than this many pixel widths is an occluding edge.
_EDGE_STEP = 10.0
# Photos are trusted fully from this share of their longer side away from any edge.
_FEATHER = 0.003
# The back of an open surface is seldom what a photo shows, but windings can be wrong too.
_BACK_CONFIDENCE = 0.05


class Projections(NamedTuple):
    """The K times that one of a batch's views shows one of some points, ordered by view."""

    points: Tensor  # [K] int32
    grid: Tensor  # [K, 2] from -1 to 1, in the views' images stacked one below the other
    counts: list[int]  # for each view

    def read(self, images: Tensor) -> Tensor:  # [C, B, H, W] to [K, C]
        return resample(images.flatten(1, 2), self.grid).T.contiguous()


class GBuffer:
    """The mesh in B views. `camera` is the user's, and `mask` [B, H, W] 1 where a photo counts."""

    def __init__(
        self,
        geometry: NormalizedMesh,
        camera: Camera,
        mask: Tensor,
        *,
        derivatives: bool = False,
    ) -> None:
        camera = geometry.cameras(camera, (mask.shape[1], mask.shape[2]))
        self.geometry, self.camera = geometry, camera
        near, far = camera.depth_bounds
        self.fragments = ops.rasterize(
            camera.project(geometry.vertices),
            geometry.faces,
            camera.size,
            near=near,
            far=far,
            derivatives=derivatives,
        )
        self.covered = self.fragments.mask  # [B, H, W], as are the others
        self.depth = camera.view_depth(self.fragments.depth)
        perspective = camera.projection == "perspective"
        distance = self.depth if perspective else torch.ones_like(self.depth)
        self.pixel_width = distance / camera.mean_focal[..., None]
        rays, _ = camera.rays()
        normals = geometry.normals.index_select(0, self.fragments.face.flatten().clamp(min=0))
        # Negative on back faces.
        self.cosine: Tensor = -torch.linalg.vecdot(normals.view_as(rays), rays) / rays.norm(dim=3)
        feather = max(round(_FEATHER * max(camera.size)), 2)
        usable = self.covered & (mask > OPAQUE) & ~self._depth_edges()
        inside = planes.distance_transform(usable, feather) / feather
        self.confidence = inside.square() * torch.where(self.cosine > 0, 1, _BACK_CONFIDENCE)

    @property
    def density(self) -> Tensor:  # [B, H, W]
        """Pixels per unit of length on the surface; 0 where there is none."""
        return (self.cosine.abs().sqrt() / self.pixel_width).where(self.covered, 0.0)

    def project(self, points: Tensor, faces: Tensor) -> Projections:
        """Where the views show `points` [N, 3] on `faces` [N]."""
        count, front_facing = len(self.covered), self._front_facing()
        # Depth changes across a pixel with the slope.
        tolerance = 2 * self.pixel_width / self.cosine.abs().clamp(min=0.05)
        tolerance = tolerance.where(self.confidence > 0, -1.0)
        # Only single views come with very many points, and parts would mix the order of several.
        step = 2 * chunk_size(points) if count == 1 else len(points)
        parts = []
        for part in even_slices(len(points), step):
            view, point, grid = self._visible(points[part], faces[part], tolerance, front_facing)
            parts.append((view, point + part.start, grid))
        view, point, grid = (torch.cat(column) for column in zip(*parts, strict=True))
        starts = torch.searchsorted(view, torch.arange(count + 1, device=view.device).int())
        return Projections(point, grid, starts.diff().tolist())

    def _visible(
        self, points: Tensor, faces: Tensor, tolerance: Tensor, front_facing: Tensor
    ) -> list[Tensor]:  # views [K], points [K] and grid [K, 2]
        count, height, width = self.covered.shape
        x, y, z, w = self.camera.project(points).unbind(2)
        view, point = (torch.maximum(x.abs(), y.abs()) < w).nonzero().int().unbind(1)
        pair = view * len(points) + point
        x, y, z, w = (values.flatten().index_select(0, pair) for values in (x, y, z, w))
        x, depth = x / w, self.camera.view_depth(z / w)
        column = ((x + 1) * (width / 2)).int().clamp_(max=width - 1)
        # Kept off the top and bottom edges, past which the next view's image lies.
        row = ((y / w + 1) * (height / 2)).clamp_(0.5, height - 0.5) + view * height
        pixel = row.int() * width + column
        surface, tolerance, cosine = (
            image.flatten().index_select(0, pixel) for image in (self.depth, tolerance, self.cosine)
        )
        # A thin wall's far side is within the tolerance, but faces away.
        face = view * front_facing.shape[1] + faces.index_select(0, point)
        same_side = front_facing.flatten().index_select(0, face) == (cosine > 0)
        seen = (((depth - surface).abs() <= tolerance) & same_side).nonzero()[:, 0]
        grid = torch.stack([x, row * (2 / (count * height)) - 1], 1)
        return [values.index_select(0, seen) for values in (view, point, grid)]

    def _front_facing(self) -> Tensor:  # [B, F] bool
        geometry, camera = self.geometry, self.camera
        to_camera = -camera.camera_from_world[:, 2, None, :3]
        if camera.projection == "perspective":
            to_camera = camera.position[:, None] - geometry.vertices[geometry.faces[:, 0]]
        return (geometry.normals * to_camera).sum(2) > 0

    def _depth_edges(self) -> Tensor:  # [B, H, W] bool
        """Second differences, so that a floor at a grazing angle is not taken for an edge."""
        padded = F.pad(self.depth, (1, 1, 1, 1), mode="replicate")
        down, across = padded[..., 1:-1].diff(2, 1), padded[:, 1:-1].diff(2, 2)
        return torch.maximum(down.abs(), across.abs()) > _EDGE_STEP * self.pixel_width
