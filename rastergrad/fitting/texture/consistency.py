"""How well photos line up on a mesh: a point should have much the same colour in all of them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from rastergrad import ops
from rastergrad.files.sizes import scaled_size
from rastergrad.files.views import View
from rastergrad.fitting import planes
from rastergrad.fitting.normalized_mesh import NormalizedMesh
from rastergrad.fitting.texture.batches import Batch
from rastergrad.fitting.texture.gbuffer import GBuffer
from rastergrad.fitting.texture.survey import thumbnails
from rastergrad.fitting.unwrapping.graphs import segment_reduce

PoseChange = Callable[[Tensor], Tensor]  # from some camera_from_world [B, 4, 4] to others

_MOST_VIEWS, _POINTS = 12, 6000
# Two views are compared if they share this many points, and this share of either's.
_LEAST_SHARED, _LEAST_SHARE = 40, 0.1
_BASELINE = 0.3  # between such views, over their distance from the mesh
# Near its silhouette, a mesh that is a little too large lies over the background.
_LEAST_COSINE = 0.35
_DETAIL_PIXELS = 16
_PLAIN, _CONTRAST = 0.012, 0.1  # differences of colour that tell nothing, and that are clear


class Consistency(NamedTuple):
    in_view: bool
    decided: bool = False
    # Correlations between photos. In a room or a yard, colours line up on any walls.
    colors: float = 0.0
    detail: float = 0.0
    silhouettes_fit: bool = False  # looked at only if nothing was decided


class PhotoConsistency:
    """Reads a few of the photos once, in small, to try any change of their poses on."""

    def __init__(self, geometry: NormalizedMesh, views: Sequence[View]) -> None:
        views = _sample(geometry, views)
        self.geometry, self.count = geometry, len(views)
        self.thumbnails = list(thumbnails(geometry, views))

    def __call__(self, change: PoseChange) -> Consistency:
        gbuffers = [self._gbuffer(batch, photos, change) for batch, photos in self.thumbnails]
        samples = [self._surface_points(gbuffer) for gbuffer in gbuffers]
        points, faces = (torch.cat(part) for part in zip(*samples, strict=True))
        if not len(points):
            return Consistency(in_view=False)
        colors = points.new_full((self.count, len(points), 7), torch.nan)
        for gbuffer, (batch, photos) in zip(gbuffers, self.thumbnails, strict=True):
            cells = scaled_size(batch.size, 1 / _DETAIL_PIXELS)
            surroundings = planes.local_mean(photos[:3], gbuffer.confidence, cells)
            radii = planes.squared_radii(photos[3:])
            images = torch.cat([planes.blur(photos[:3]), surroundings, radii])
            seen = gbuffer.project(points, faces)
            colors[batch.span][seen.views, seen.points] = seen.read(images).T
        if correlations := _correlations(colors):
            return Consistency(True, True, colors=correlations[0], detail=correlations[1])
        return Consistency(in_view=True, silhouettes_fit=self._silhouettes_fit(gbuffers))

    def _gbuffer(self, batch: Batch, photos: Tensor, change: PoseChange) -> GBuffer:
        cameras = batch.cameras.to(torch.float64)
        cameras = replace(cameras, camera_from_world=change(cameras.camera_from_world))
        gbuffer = GBuffer(self.geometry, cameras, photos[3])
        gbuffer.confidence *= gbuffer.cosine.abs() > _LEAST_COSINE
        return gbuffer

    def _surface_points(self, gbuffer: GBuffer) -> tuple[Tensor, Tensor]:  # [N, 3], faces [N]
        pixels = (gbuffer.confidence.flatten() > 0).nonzero()[:, 0]
        pixels = pixels[:: len(pixels) * self.count // (_POINTS * len(gbuffer.confidence)) + 1]
        points = ops.interpolate(self.geometry.vertices, self.geometry.faces, gbuffer.fragments)
        return points.flatten(0, 2)[pixels], gbuffer.fragments.face.flatten()[pixels]

    def _silhouettes_fit(self, gbuffers: list[GBuffer]) -> bool:
        """Whether in most photos, the mesh covers another colour than it leaves free."""
        contrasts = []
        for gbuffer, (_, photos) in zip(gbuffers, self.thumbnails, strict=True):
            inside, outside = (
                planes.median(photos[:3].where(part, torch.nan).flatten(2), 2)
                for part in (gbuffer.confidence > 0, ~gbuffer.covered)
            )
            contrasts.append((inside - outside).norm(dim=0))
        return float((torch.cat(contrasts) > _CONTRAST).float().mean()) > 0.75


def _sample(geometry: NormalizedMesh, views: Sequence[View]) -> list[View]:
    """Short runs of views: near enough to overlap, and far enough apart to tell depth."""
    count, chosen = len(views), set()
    vertices = geometry.vertices[:: len(geometry.vertices) // 4096 + 1].cpu().nan_to_num(1e9)

    def position(k: int) -> Tensor:
        return (views[k].camera.position.detach().double() - geometry.origin) / geometry.unit

    for last in torch.linspace(0, max(count - 3, 0), _MOST_VIEWS // 3).round().int().tolist():
        chosen.add(last)
        for _ in range(2):
            here = position(last)
            baseline = _BASELINE * (vertices - here).norm(dim=1).min()
            furthest = min(last + max(count // _MOST_VIEWS, 1), count - 1)
            apart = (k for k in range(last, furthest) if (position(k) - here).norm() > baseline)
            chosen.add(last := next(apart, furthest))
    return [views[k] for k in sorted(chosen)]


def _correlations(colors: Tensor) -> list[float]:
    """Over B views, the median correlation with the best-matching other: of colours, and detail.

    `colors` [B, N, 7] holds each point's colour, that of its surroundings and its squared radius
    in the photo, or NaN. The result is empty if the views share too little, or show no pattern.
    """
    pairs = torch.combinations(torch.arange(len(colors), device=colors.device))  # [P, 2]
    seen = ~colors[..., 0].isnan()[pairs]  # [P, 2, N]
    shared = seen.all(1)
    enough = shared.sum(1) >= (_LEAST_SHARE * seen.sum(2).amin(1)).clamp(min=_LEAST_SHARED)
    if not enough.any():
        return []
    pairs, shared = pairs[enough], shared[enough]
    both = colors[pairs].where(shared[:, None, :, None], torch.nan)
    own, around, radii = (both - planes.median(both, 2)).split([3, 3, 1], 3)
    own, detail = _less_vignetting(own, radii), own - around
    marked = (_contrast(own) > _PLAIN).flatten(1).all(1)
    views = pairs[marked].flatten()
    if len(judged := views.unique()) < 3:
        return []
    patterns = torch.stack([own, detail], 2)[marked]  # [P, 2, 2, N, 3]
    # Evened out, so that a passer-by or a strip of sky cannot decide.
    strength = patterns.norm(dim=4, keepdim=True)
    patterns = patterns / (strength + planes.median(strength, 3))
    patterns = patterns.nan_to_num().flatten(3)
    values = torch.cosine_similarity(patterns[:, 0], patterns[:, 1], 2).repeat_interleave(2, 0)
    best = segment_reduce(values, views, "amax")[judged]
    return planes.median(best, 0)[0].tolist()


def _less_vignetting(colors: Tensor, radii: Tensor) -> Tensor:
    """Pairs of centred `colors` [P, 2, N, 3], less what their squared `radii` make them differ."""
    changes, steps = (each.diff(dim=1).flatten(0, 2) for each in (colors, radii))
    falloff = (changes * steps).nansum(0) / (steps.square().nansum() + planes.TINY)
    evened = colors - falloff.clamp(max=0) * radii
    # Where a mesh strays over the background, this would paint both photos with one pattern.
    return evened.where(_contrast(evened) < _contrast(colors), colors)


def _contrast(colors: Tensor) -> Tensor:  # [P, 2, N, 3] to [P, 2, 1, 1]
    return planes.median(colors.norm(dim=3, keepdim=True), 2)
