"""Whether a capture is good, and whether the corrections have spoilt it.

Registration lays whatever is smooth in a photo to the light. Where the surface has nothing but soft
shades, it then follows noise, and moves cameras that were right. Here a photo has only one gain,
and all share their vignetting, so those shades count.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rastergrad.files.views import View
from rastergrad.fitting import planes
from rastergrad.fitting.normalized_mesh import NormalizedMesh
from rastergrad.fitting.texture.gbuffer import GBuffer
from rastergrad.fitting.texture.refinement.registration import log_brightness
from rastergrad.fitting.texture.survey import thumbnails
from rastergrad.fitting.texture.texels import Texels
from rastergrad.fitting.unwrapping.atlas import Atlas
from rastergrad.fitting.unwrapping.graphs import segment_reduce

_TEXTURE_SIDE = 256
_MOST_PAIRS = 1 << 21  # of a view and a point
_MOST_VIEWS, _GAIN_ROUNDS = 200, 8
# Photos that disagree more do so by their light, of which a mesh that is too small sees less.
_GOOD = 0.03
_SPOILT = 1.1  # times the disagreement of the photos as they were given
# Where they agree this closely, a move of the mesh must prove itself, and leave only such a share.
_CLOSE, _MENDED = 0.01, 0.5
_LEAST = 0.0005  # less proves nothing, since gains alone explain photos that hardly overlap

Alignment = tuple[NormalizedMesh, Sequence[View]]


class _Disagreement(NamedTuple):
    """How far a photo's log brightness at a point lies from that of all the photos."""

    mean: float
    rms: float  # in which a sparse pattern, such as print, counts too


def is_spoilt(atlas: Atlas, given: Alignment, corrected: Alignment, *, moves_mesh: bool) -> bool:
    before = _disagreement(atlas, *given)
    limit = before.mean * (_MENDED if moves_mesh and before.rms < _CLOSE else _SPOILT)
    return before.mean < _GOOD and (limit < _LEAST or _disagreement(atlas, *corrected).mean > limit)


def agree_closely(atlas: Atlas, geometry: NormalizedMesh, views: Sequence[View]) -> bool:
    return _disagreement(atlas, geometry, views).rms < _CLOSE


def _disagreement(atlas: Atlas, geometry: NormalizedMesh, views: Sequence[View]) -> _Disagreement:
    """NaN if no two photos show one point."""
    views = views[:: math.ceil(len(views) / _MOST_VIEWS)]
    texels = Texels(geometry, atlas, _TEXTURE_SIDE)
    step = len(texels.points) * len(views) // _MOST_PAIRS + 1
    parts = []
    for batch, photos in thumbnails(geometry, views):
        gbuffer = GBuffer(geometry, batch.cameras, photos[3])
        seen = gbuffer.project(texels.points[::step], texels.faces[::step])
        weight = gbuffer.confidence * gbuffer.cosine.abs()
        images = log_brightness(photos)[0], planes.squared_radii(weight), weight
        numbers = seen.views.long() + batch.span.start
        parts.append((numbers, seen.points, *seen.read(torch.stack(images))))
    view, point, brightness, radii, weight = map(torch.cat, zip(*parts, strict=True))
    if not len(point):
        return _Disagreement(math.nan, math.nan)
    weight = weight * (point.bincount()[point] > 1)

    def less_means(values: Tensor, groups: Tensor) -> Tensor:
        sums, weights = (segment_reduce(each, groups) for each in (values * weight, weight))
        return values - (sums / (weights + planes.TINY))[groups]

    def less_texture_and_gains(values: Tensor) -> Tensor:
        for _ in range(_GAIN_ROUNDS):
            values = less_means(less_means(values, point), view)
        return less_means(values, point)

    shares = weight / weight.sum()
    brightness, radii = map(less_texture_and_gains, (brightness, radii))
    falloff = (brightness * radii) @ shares / (radii.square() @ shares + planes.TINY)
    residual = brightness - falloff * radii
    return _Disagreement(float(residual.abs() @ shares), float(residual.square() @ shares) ** 0.5)
