"""What a batch of cameras sees of the mesh, and how well."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rastergrad import ops
from rastergrad.files.views import resample
from rastergrad.fitting import planes
from rastergrad.ops.portable.chunks import chunk_size, even_slices
from rastergrad.render.camera import Camera
from rastergrad.render.mesh import Mesh, bounding_box

# A bend in the depth image of more than this many pixel widths is an occluding edge.
_EDGE_STEP = 10.0
# Photos are trusted fully from this share of their longer side away from any edge.
_FEATHER = 0.003
# The back of an open surface is seldom what a photo shows, but windings can be wrong too.
_BACK_TRUST = 0.05
_OPAQUE = 0.95
_NEAR = 1e-5


def with_usable_mask(stored: Tensor) -> Tensor:  # [4, B, H, W]
    """The mask as 0 or 1, less the rim from which resampling would reach past it."""
    hidden = (stored[3:] <= _OPAQUE).float()
    return torch.cat([stored[:3], planes.blur(hidden) == 0])


class Spots(NamedTuple):
    """The K times that one of a batch's views shows one of some points, ordered by view."""

    points: Tensor  # [K] int32
    places: Tensor  # [K, 2] from -1 to 1, in the views' images stacked one below the other
    counts: list[int]  # for each view

    def read(self, images: Tensor) -> Tensor:  # [C, B, H, W] to [K, C]
        return resample(images.flatten(1, 2), self.places).T.contiguous()


class Shape:
    """The mesh's triangles, centred and scaled to about a unit so that float32 is enough."""

    def __init__(self, mesh: Mesh, device: torch.device) -> None:
        vertices = mesh.vertices.detach().cpu().double()
        self.origin = vertices.nanmedian(0).values
        low, high = bounding_box(vertices)
        self.unit = 2.0 ** math.frexp(float((high - low).norm()))[1]  # so that scaling is exact
        self.vertices = ((vertices - self.origin) / self.unit).float().to(device)  # [V, 3]
        self.faces = mesh.faces.to(device)  # [F, 3]
        a, b, c = self.vertices[self.faces].unbind(1)
        across = torch.linalg.cross(b - a, c - a).nan_to_num()
        self.areas = across.norm(dim=1) / 2  # [F]
        self.normals = F.normalize(across, dim=1, eps=planes.TINY)  # [F, 3]
        self.device = self.vertices.device

    def frame(self, camera: Camera, size: tuple[int, int]) -> Camera:
        """The user's cameras in this frame, at `size`."""
        camera = camera.to(torch.float64).resized(size)
        pose = camera.camera_from_world.detach().clone()
        pose[:, :3, 3] = (pose[:, :3, :3] @ self.origin + pose[:, :3, 3]) / self.unit
        focal, near = camera.focal, _NEAR
        if camera.projection == "orthographic":
            focal, near = focal * self.unit, camera.near / self.unit
        moved = replace(camera, camera_from_world=pose, focal=focal, near=near, far=torch.inf)
        return moved.to(torch.float32).to(self.device)


class Sight:
    """The mesh in B views. `mask` [B, H, W] is 1 where a photo may be used."""

    def __init__(
        self,
        shape: Shape,
        camera: Camera,
        mask: Tensor,
        *,
        derivatives: bool = False,
        least_cosine: float = 0.0,
    ) -> None:
        self.shape, self.camera = shape, camera
        near, far = camera.depth_bounds
        self.fragments = ops.rasterize(
            camera.project(shape.vertices),
            shape.faces,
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
        self.cosine = self._cosine(perspective)  # negative on back faces
        feather = max(round(_FEATHER * max(camera.size)), 2)
        inside = planes.distance_inside(self.covered & (mask > _OPAQUE) & ~self._edges(), feather)
        self.trust = (inside / feather).square() * torch.where(self.cosine > 0, 1, _BACK_TRUST)
        if least_cosine:
            self.trust *= self.cosine.abs() > least_cosine

    @property
    def density(self) -> Tensor:  # [B, H, W]
        """Pixels per unit of length on the surface; 0 where there is none."""
        return (self.cosine.abs().sqrt() / self.pixel_width).where(self.covered, 0.0)

    def locate(self, points: Tensor, faces: Tensor) -> Spots:
        """Where the views show `points` [N, 3] on `faces` [N]."""
        count, fronts = len(self.covered), self._fronts()
        # Depth changes across a pixel with the slope.
        slack = 2 * self.pixel_width / self.cosine.abs().clamp(min=0.05)
        slack = slack.where(self.trust > 0, -1.0)
        # Only single views come with very many points, and parts would mix the order of several.
        step = 2 * chunk_size(points) if count == 1 else len(points)
        parts = []
        for part in even_slices(len(points), step):
            view, point, places = self._shown(points[part], faces[part], slack, fronts)
            parts.append((view, point + part.start, places))
        view, point, places = (torch.cat(column) for column in zip(*parts, strict=True))
        starts = torch.searchsorted(view, torch.arange(count + 1, device=view.device).int())
        return Spots(point, places, starts.diff().tolist())

    def _shown(
        self, points: Tensor, faces: Tensor, slack: Tensor, fronts: Tensor
    ) -> list[Tensor]:  # views [K], points [K] and places [K, 2]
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
        surface, slack, cosine = (
            image.flatten().index_select(0, pixel) for image in (self.depth, slack, self.cosine)
        )
        # A thin wall's far side is within the slack, but faces away.
        face = view * fronts.shape[1] + faces.index_select(0, point)
        same_side = fronts.flatten().index_select(0, face) == (cosine > 0)
        seen = (((depth - surface).abs() <= slack) & same_side).nonzero()[:, 0]
        places = torch.stack([x, row * (2 / (count * height)) - 1], 1)
        return [values.index_select(0, seen) for values in (view, point, places)]

    def _fronts(self) -> Tensor:  # [B, F] bool
        toward = -self.camera.camera_from_world[:, 2, None, :3]
        if self.camera.projection == "perspective":
            toward = self.camera.position[:, None] - self.shape.vertices[self.shape.faces[:, 0]]
        return (self.shape.normals * toward).sum(2) > 0

    def _cosine(self, perspective: bool) -> Tensor:
        camera, face = self.camera, self.fragments.face
        axes = camera.camera_from_world[:, :3, None, :3].transpose(0, 1)
        normals = (axes * self.shape.normals).sum(3)  # [3, B, F]
        index = face.flatten(1).clamp(min=0).long().expand(3, -1, -1)
        nx, ny, nz = normals.gather(2, index).view(3, *face.shape)
        if not perspective:
            return torch.neg(nz)
        rows, columns = (torch.arange(side, device=face.device) + 0.5 for side in camera.size)
        (fx, fy), (cx, cy) = (pair.T[..., None, None] for pair in (camera.focal, camera.center))
        x, y = (columns - cx) / fx, (rows[:, None] - cy) / fy
        return -torch.rsqrt(x * x + (y * y + 1)).mul(nx * x + ny * y + nz)

    def _edges(self) -> Tensor:  # [B, H, W] bool
        """Second differences, so that a floor at a grazing angle is not taken for an edge."""
        padded = F.pad(self.depth, (1, 1, 1, 1), mode="replicate")
        down, across = padded[..., 1:-1].diff(2, 1), padded[:, 1:-1].diff(2, 2)
        return torch.maximum(down.abs(), across.abs()) > _EDGE_STEP * self.pixel_width
