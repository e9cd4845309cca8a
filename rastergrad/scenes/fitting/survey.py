"""A first look at every photo, in small: whether it shows the mesh, and how finely."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rastergrad.scenes.files.sizes import size_within
from rastergrad.scenes.files.views import View, resample
from rastergrad.scenes.fitting.ranks import Ranks
from rastergrad.scenes.fitting.sight import Shape, Sight, usable
from rastergrad.scenes.fitting.streaming import read_ahead
from rastergrad.scenes.progress import Progress

_THUMBNAIL = 256


class Glimpse(NamedTuple):
    unusable: str  # why; empty if the photo can be used
    density: float  # in its nearer parts: pixels per unit of length


def survey(
    shape: Shape, views: Sequence[View], held_out: set[View], ranks: Ranks, progress: Progress
) -> tuple[list[Glimpse], Tensor]:
    """A glimpse of each view, and each face's best density [F] in those that are not held out."""
    mine, glimpses = ranks.share(views), []
    best = torch.zeros_like(shape.areas)
    sizes = [thumbnail_size(view) for view in mine]
    for view, size, photo in zip(mine, sizes, read_ahead(mine, sizes, shape.device), strict=True):
        mask = resample(usable(photo[3])[None], view.grid(size, shape.device), padding="zeros")[0]
        sight = Sight(shape, shape.frame(view.camera, size), mask)
        used = sight.trust > 0
        density = sight.density[used] * math.sqrt(math.prod(view.camera.size) / math.prod(size))
        if len(density):
            glimpses.append(Glimpse("", float(density.quantile(0.9))))
        elif sight.covered.any():
            glimpses.append(Glimpse("the mesh is masked out, or only a few pixels large", 0.0))
        else:
            glimpses.append(Glimpse("the mesh is not in view", 0.0))
        if view not in held_out:
            best.scatter_reduce_(0, sight.fragments.face[0][used].long(), density, "amax")
        progress("Reading photos", len(glimpses), len(mine))
    ranks.keep_greatest(best)
    return ranks.collect(glimpses), best


def thumbnail_size(view: View) -> tuple[int, int]:
    return size_within(view.camera.size, _THUMBNAIL)
