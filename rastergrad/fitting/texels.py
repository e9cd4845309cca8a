"""The texels of an atlas as points on the surface."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rastergrad import ops
from rastergrad.fitting import planes
from rastergrad.fitting.atlas import Atlas
from rastergrad.fitting.sight import Shape
from rastergrad.ops.portable.chunks import chunk_size

# Texels this near a chart are fitted too, on its faces' planes, so that seams do not show.
_RIM = 2


class Texels:
    """The N texels that lie on a chart or its rim. All others are gutter."""

    def __init__(self, shape: Shape, atlas: Atlas, size: int) -> None:
        self.size = size
        owner = atlas.owners(size).clone()
        corners = atlas.uv[atlas.faces] * size  # [F, 3, 2]
        # A face may be too small or thin to hold a texel's centre.
        column, row = corners.mean(1).long().clamp(0, size - 1).T
        claims = torch.full_like(owner, -1).flatten()
        numbers = torch.arange(len(corners), dtype=torch.int32, device=shape.device)
        claims.scatter_reduce_(0, row * size + column, numbers, "amax")
        owner = _grown(owner.where(owner >= 0, claims.view_as(owner)), _RIM).flatten()

        self.index = (owner >= 0).nonzero()[:, 0]  # [N] into the flattened image
        self.faces = owner[self.index]  # [N]
        step = 4 * chunk_size(owner)
        parts = zip(self.index.split(step), self.faces.split(step), strict=True)
        self.points = torch.cat([self._points(shape, corners, *part) for part in parts])  # [N, 3]
        # How much surface each stands for.
        self.areas = (shape.areas / (self.faces.bincount(minlength=len(corners)) + planes.TINY))[
            self.faces
        ]
        owner[self.index] = torch.arange(len(self.index), dtype=torch.int32, device=shape.device)
        self._nearest = _filled(owner.view(size, size)).flatten()

    def image(self, values: Tensor) -> Tensor:
        """The texture [size, size, C] of `values` [N, C]. Gutters repeat their nearest chart."""
        return values.index_select(0, self._nearest).view(self.size, self.size, -1)

    def values(self, image: Tensor) -> Tensor:
        """The values [N, C] of a texture of any size."""
        stretched = planes.stretch(image.permute(2, 0, 1), (self.size, self.size))
        return stretched.permute(1, 2, 0).flatten(0, 1).index_select(0, self.index)

    def _points(self, shape: Shape, corners: Tensor, index: Tensor, faces: Tensor) -> Tensor:
        x, y = corners.flatten(1).index_select(0, faces).view(-1, 3, 2).permute(2, 1, 0)
        x, y = x - (index % self.size + 0.5), y - (index // self.size + 0.5)
        weights = x.roll(-1, 0) * y.roll(1, 0) - x.roll(1, 0) * y.roll(-1, 0)  # [3, N]
        # A sliver's plane is a poor guide far from it.
        weights = (weights / weights.sum(0)).nan_to_num(1.0).clamp(-0.5, 2.0)
        weights = (weights / weights.sum(0)).nan_to_num(1 / 3)[:2].T[None, None]
        fragments = ops.Fragments(faces[None, None], weights, weights[..., 0], None)
        return ops.interpolate(shape.vertices, shape.faces, fragments)[0, 0].nan_to_num()


def _grown(labels: Tensor, steps: int) -> Tensor:
    """`labels` [H, W] spread by `steps` pixels into those that are -1."""
    for _ in range(steps):
        padded = F.pad(labels, (1, 1, 1, 1), value=-1)
        rows = torch.maximum(torch.maximum(padded[:-2], padded[2:]), padded[1:-1])
        around = torch.maximum(torch.maximum(rows[:, :-2], rows[:, 2:]), rows[:, 1:-1])
        labels = labels.where(labels >= 0, around)
    return labels


def _filled(labels: Tensor) -> Tensor:
    """Every -1 of `labels` [S, S] replaced by a near label, the more roughly the further it is."""
    labels = _grown(labels, 2)
    if len(labels) <= 2:
        return labels
    coarse = _filled(labels[::2, ::2]).repeat_interleave(2, 0).repeat_interleave(2, 1)
    return labels.where(labels >= 0, coarse[: len(labels), : len(labels)])
