"""How well photos line up on a mesh: a point should have much the same colour in all of them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from rastergrad.files.captures import Capture
from rastergrad.files.sizes import scaled_size
from rastergrad.files.views import View
from rastergrad.fitting import graphs, planes
from rastergrad.fitting.sight import Shape, Sight
from rastergrad.fitting.survey import thumbnails

Repose = Callable[[Tensor], Tensor]  # from some camera_from_world [B, 4, 4] to others

_MOST_VIEWS, _POINTS = 12, 6000
# Two views are compared if they share this many points, and this share of either's.
_LEAST_SHARED, _LEAST_SHARE = 40, 0.1
_BASELINE = 0.3  # between such views, over their distance from the mesh
# Near its outline, a mesh that is a little too large lies over the background.
_LEAST_COSINE = 0.35
_DETAIL_PIXELS = 16
_PLAIN, _CONTRAST = 0.012, 0.1  # differences of colour that tell nothing, and that are clear


class Verdict(NamedTuple):
    in_view: bool
    decided: bool = False  # not if the photos share too little, or show no pattern
    # Correlations between photos. In a room or a yard, colours line up on any walls.
    colors: float = 0.0
    detail: float = 0.0


class Judge:
    """Reads a few of the photos once, in small, to try any change of their poses on."""

    def __init__(self, shape: Shape, capture: Capture) -> None:
        views = _sample(shape, capture.views)
        self.shape, self.count, self.thumbnails = shape, len(views), list(thumbnails(shape, views))

    def __call__(self, repose: Repose) -> Verdict:
        sights = self._sights(repose)
        points, faces = (torch.cat(part) for part in zip(*map(self._points, sights), strict=True))
        if not len(points):
            return Verdict(in_view=False)
        colors = points.new_full((self.count, len(points), 6), torch.nan)
        for sight, (batch, photos) in zip(sights, self.thumbnails, strict=True):
            cells = scaled_size(batch.size, 1 / _DETAIL_PIXELS)
            images = planes.blur(photos[:3]), planes.local_mean(photos[:3], sight.trust, cells)
            spots = sight.locate(points, faces)
            view = torch.repeat_interleave(torch.tensor(spots.counts, device=points.device))
            colors[batch.span][view, spots.points] = spots.read(torch.cat(images))
        return _correlated(colors)

    def outlines_fit(self, repose: Repose) -> bool:
        """Whether in most photos, the mesh covers another colour than it leaves free."""
        contrasts = []
        for sight, (_, photos) in zip(self._sights(repose), self.thumbnails, strict=True):
            inside, outside = (
                planes.median(photos[:3].where(part, torch.nan).flatten(2), 2)
                for part in (sight.trust > 0, ~sight.covered)
            )
            contrasts.append((inside - outside).norm(dim=0))
        return float((torch.cat(contrasts) > _CONTRAST).float().mean()) > 0.75

    def _sights(self, repose: Repose) -> list[Sight]:
        sights = []
        for batch, photos in self.thumbnails:
            cameras = batch.cameras.to(torch.float64)
            cameras = replace(cameras, camera_from_world=repose(cameras.camera_from_world))
            cameras = self.shape.frame(cameras, batch.size)
            sights.append(Sight(self.shape, cameras, photos[3], least_cosine=_LEAST_COSINE))
        return sights

    def _points(self, sight: Sight) -> tuple[Tensor, Tensor]:  # [N, 3], and their faces [N]
        pixels = (sight.trust.flatten() > 0).nonzero()[:, 0]
        pixels = pixels[:: len(pixels) * self.count // (_POINTS * len(sight.trust)) + 1]
        faces = sight.fragments.face.flatten()[pixels]
        corners = self.shape.vertices[self.shape.faces[faces]]
        return (corners * sight.fragments.weights.reshape(-1, 3, 1)[pixels]).sum(1), faces


def _sample(shape: Shape, views: Sequence[View]) -> list[View]:
    """Short runs of views: near enough to overlap, and far enough apart to tell depth."""
    count, chosen = len(views), set()
    vertices = shape.vertices[:: len(shape.vertices) // 4096 + 1].cpu().nan_to_num(1e9)

    def position(k: int) -> Tensor:
        return (views[k].camera.position.detach().double() - shape.origin) / shape.unit

    for last in torch.linspace(0, max(count - 3, 0), _MOST_VIEWS // 3).round().int().tolist():
        chosen.add(last)
        for _ in range(2):
            here = position(last)
            baseline = _BASELINE * (vertices - here).norm(dim=1).min()
            furthest = min(last + max(count // _MOST_VIEWS, 1), count - 1)
            apart = (k for k in range(last, furthest) if (position(k) - here).norm() > baseline)
            chosen.add(last := next(apart, furthest))
    return [views[k] for k in sorted(chosen)]


def _correlated(colors: Tensor) -> Verdict:
    """Over B views, the median correlation with the best-matching other.

    `colors` [B, N, 6] holds each point's colour and that of its surroundings, or NaN.
    """
    pairs = torch.combinations(torch.arange(len(colors), device=colors.device))  # [P, 2]
    seen = ~colors[..., 0].isnan()[pairs]  # [P, 2, N]
    shared = seen.all(1)
    enough = shared.sum(1) >= (_LEAST_SHARE * seen.sum(2).amin(1)).clamp(min=_LEAST_SHARED)
    if not enough.any():
        return Verdict(in_view=True)
    pairs, shared = pairs[enough], shared[enough]
    both = colors[pairs].where(shared[:, None, :, None], torch.nan)
    own, around = (both - planes.median(both, 2)).split(3, 3)
    marked = (planes.median(own.norm(dim=3), 2) > _PLAIN).flatten(1).all(1)
    views = pairs[marked].flatten()
    if len(judged := views.unique()) < 3:
        return Verdict(in_view=True)
    patterns = torch.stack([own, own - around], 2)[marked]  # [P, 2, 2, N, 3]
    # Evened out, so that a passer-by or a strip of sky cannot decide.
    strength = patterns.norm(dim=4, keepdim=True)
    patterns = patterns / (strength + planes.median(strength, 3))
    patterns = patterns.nan_to_num().flatten(3)
    values = torch.cosine_similarity(patterns[:, 0], patterns[:, 1], 2).repeat_interleave(2, 0)
    best = graphs.reduced(values, views, "amax")[judged]
    return Verdict(True, True, *planes.median(best, 0)[0].tolist())
