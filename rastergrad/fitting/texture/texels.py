"""The texels of an atlas as points on the surface."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rastergrad import ops
from rastergrad.fitting import planes
from rastergrad.fitting.normalized_mesh import NormalizedMesh
from rastergrad.fitting.unwrapping.atlas import Atlas
from rastergrad.ops.portable.chunks import chunk_size
from rastergrad.ops.triangles import barycentric
from rastergrad.ops.triangles.rasterization import triangles_at

# Texels this near a chart are fitted too, on its faces' planes, so that seams do not show.
_RIM = 2


class Texels:
    """The N texels that lie on a chart or its rim. All others are gutter."""

    def __init__(self, geometry: NormalizedMesh, atlas: Atlas, size: int) -> None:
        self.geometry, self.atlas, self.size = geometry, atlas, size
        owner = atlas.owners(size)
        # A face may be too small or thin to hold a texel's centre.
        column, row = (atlas.uv[atlas.faces].mean(1) * size).long().clamp(0, size - 1).T
        claims = torch.full_like(owner, -1).flatten()
        numbers = torch.arange(len(atlas.faces), dtype=torch.int32, device=geometry.device)
        claims.scatter_reduce_(0, row * size + column, numbers, "amax")
        owner = _dilated(owner.where(owner >= 0, claims.view_as(owner)), _RIM)

        self.index = (owner.flatten() >= 0).nonzero()[:, 0]  # [N] into the flattened image
        self.faces = owner.flatten()[self.index]  # [N]
        parts = self.index.split(4 * chunk_size(owner))
        self.points = torch.cat([self._points(owner, part) for part in parts])  # [N, 3]
        counts = self.faces.bincount(minlength=len(atlas.faces))
        self.areas = geometry.areas[self.faces] / counts[self.faces]  # [N] of the surface
        owner.view(-1)[self.index] = torch.arange(len(self.index), device=owner.device).int()
        self._nearest = _filled(owner).flatten()

    @property
    def shares(self) -> Tensor:  # [N] of the surface
        return self.areas / self.areas.sum()

    def image(self, values: Tensor) -> Tensor:
        """The texture [size, size, C] of `values` [N, C]. Gutters repeat their nearest chart."""
        return values.index_select(0, self._nearest).view(self.size, self.size, -1)

    def values(self, image: Tensor) -> Tensor:
        """The values [N, C] of a texture of any size."""
        stretched = planes.upsample(image.permute(2, 0, 1), (self.size, self.size))
        return stretched.permute(1, 2, 0).flatten(0, 1).index_select(0, self.index)

    def _points(self, owner: Tensor, index: Tensor) -> Tensor:
        """The points [K, 3] of the texels at `index` [K], which may lie outside their faces."""
        atlas, geometry = self.atlas, self.geometry
        a, b, c, texel = triangles_at(atlas.clip, atlas.faces[None], owner[None], index, index)
        weights = torch.stack([edge.value for edge in barycentric.edges(a, b, c, texel)])
        # A sliver's plane is a poor guide far from it.
        weights = (weights / weights.sum(0)).nan_to_num(1.0).clamp(-0.5, 2.0)
        weights = (weights / weights.sum(0)).nan_to_num(1 / 3)[:2].T[None, None]
        faces = owner.flatten()[index][None, None]
        fragments = ops.Fragments(faces, weights, weights[..., 0], None)
        return ops.interpolate(geometry.vertices, geometry.faces, fragments)[0, 0].nan_to_num()


def _dilated(labels: Tensor, steps: int) -> Tensor:
    """`labels` [H, W] spread by `steps` pixels into those that are -1."""
    for _ in range(steps):
        padded = F.pad(labels, (1, 1, 1, 1), value=-1)
        rows = torch.maximum(torch.maximum(padded[:-2], padded[2:]), padded[1:-1])
        around = torch.maximum(torch.maximum(rows[:, :-2], rows[:, 2:]), rows[:, 1:-1])
        labels = labels.where(labels >= 0, around)
    return labels


def _filled(labels: Tensor) -> Tensor:
    """Every -1 of `labels` [S, S] replaced by a near label, the more roughly the further it is."""
    labels = _dilated(labels, 2)
    if len(labels) <= 2:
        return labels
    coarse = _filled(labels[::2, ::2]).repeat_interleave(2, 0).repeat_interleave(2, 1)
    return labels.where(labels >= 0, coarse[: len(labels), : len(labels)])
