"""Whether the corrections have spoilt a good capture.

Registration lays whatever is smooth in a photo to the light. Where the surface has nothing but soft
shades, it then follows noise, and moves cameras that were right. Here a photo has only one gain,
so those shades count.
"""

import math
from collections.abc import Sequence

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

Alignment = tuple[NormalizedMesh, Sequence[View]]


def is_spoilt(atlas: Atlas, given: Alignment, corrected: Alignment) -> bool:
    before = _disagreement(atlas, *given)
    return before < _GOOD and _disagreement(atlas, *corrected) > _SPOILT * before


def _disagreement(atlas: Atlas, geometry: NormalizedMesh, views: Sequence[View]) -> float:
    """How far a photo's log brightness at a point typically lies from that of all the photos.

    It is NaN if no two of them show one point.
    """
    views = views[:: math.ceil(len(views) / _MOST_VIEWS)]
    texels = Texels(geometry, atlas, _TEXTURE_SIDE)
    step = len(texels.points) * len(views) // _MOST_PAIRS + 1
    parts = []
    for batch, photos in thumbnails(geometry, views):
        gbuffer = GBuffer(geometry, batch.cameras, photos[3])
        seen = gbuffer.project(texels.points[::step], texels.faces[::step])
        images = log_brightness(photos)[0], gbuffer.confidence * gbuffer.cosine.abs()
        numbers = seen.views.long() + batch.span.start
        parts.append((numbers, seen.points, *seen.read(torch.stack(images))))
    view, point, brightness, weight = map(torch.cat, zip(*parts, strict=True))
    if not len(point):
        return math.nan
    weight = weight * (point.bincount()[point] > 1)

    def less_means(values: Tensor, groups: Tensor) -> Tensor:
        sums, weights = (segment_reduce(each, groups) for each in (values * weight, weight))
        return values - (sums / (weights + planes.TINY))[groups]

    residual = less_means(brightness, point)
    for _ in range(_GAIN_ROUNDS):
        residual = less_means(less_means(residual, view), point)
    return float(residual.abs() @ weight / weight.sum())
