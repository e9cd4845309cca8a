"""A first look at every photo, in small: whether it shows the mesh, and how finely."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rastergrad.display.progress import Progress
from rastergrad.files.sizes import size_within
from rastergrad.files.views import View
from rastergrad.fitting import planes
from rastergrad.fitting.batches import Batch, batched, read_ahead
from rastergrad.fitting.ranks import Ranks
from rastergrad.fitting.sight import Shape, Sight, with_usable_mask

_THUMBNAIL = 256


def survey(
    shape: Shape, views: Sequence[View], held_out: set[View], ranks: Ranks, progress: Progress
) -> tuple[list[str], Tensor]:
    """Why each view is unusable, if it is, and each face's best density [F] in the fitted views."""
    mine, best = ranks.share(views), torch.zeros_like(shape.areas)
    faults: list[str] = []
    for batch, photos in thumbnails(shape, mine):
        sight = Sight(shape, shape.frame(batch.cameras, batch.size), photos[3])
        used = sight.trust > 0
        in_view, in_use = (pixels.flatten(1).any(1).tolist() for pixels in (sight.covered, used))
        faults += map(_fault, in_view, in_use)
        used &= used.new_tensor([view not in held_out for view in batch.views])[:, None, None]
        scale = math.sqrt(math.prod(batch.views[0].camera.size) / math.prod(batch.size))
        faces = sight.fragments.face[used].long()
        best.scatter_reduce_(0, faces, sight.density[used] * scale, "amax")
        progress("Reading photos", len(faults), len(mine))
    ranks.keep_greatest(best)
    return ranks.collect(faults), best


def thumbnails(shape: Shape, views: Sequence[View]) -> Iterator[tuple[Batch, Tensor]]:
    """The views in batches, with their undistorted sRGB and masks [4, B, H, W]."""
    sizes = [size_within(view.camera.size, _THUMBNAIL) for view in views]
    batches = batched(views, sizes, shape.device, len(shape.faces))
    for batch, stored in zip(batches, read_ahead(batches, shape.device), strict=True):
        grid = batch.grid(shape.device)
        yield batch, planes.warped(with_usable_mask(stored), grid, padding="zeros")


def _fault(in_view: bool, in_use: bool) -> str:
    if not in_view:
        return "the mesh is not in view"
    return "" if in_use else "the mesh is masked out, or only a few pixels large"
