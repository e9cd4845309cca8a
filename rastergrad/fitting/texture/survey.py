"""A first look at every photo, in small: whether it shows the mesh, and how finely."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rastergrad.display.progress import Progress
from rastergrad.files.sizes import size_within
from rastergrad.files.views import View
from rastergrad.fitting import planes
from rastergrad.fitting.normalized_mesh import NormalizedMesh
from rastergrad.fitting.ranks import Ranks
from rastergrad.fitting.texture.batches import Batch, batched, read_ahead
from rastergrad.fitting.texture.gbuffer import GBuffer

_THUMBNAIL = 256


def survey(
    geometry: NormalizedMesh,
    views: Sequence[View],
    held_out: set[View],
    ranks: Ranks,
    progress: Progress,
) -> tuple[list[str], Tensor]:
    """Why each view is unusable, if it is, and each face's best density [F] in the fitted views."""
    mine, best = ranks.share(views), torch.zeros_like(geometry.areas)
    faults: list[str] = []
    for batch, photos in thumbnails(geometry, mine):
        gbuffer = GBuffer(geometry, batch.cameras, photos[3])
        used = gbuffer.confidence > 0
        in_view, in_use = (pixels.flatten(1).any(1).tolist() for pixels in (gbuffer.covered, used))
        faults += map(_fault, in_view, in_use)
        used &= used.new_tensor([view not in held_out for view in batch.views])[:, None, None]
        scale = math.sqrt(math.prod(batch.views[0].camera.size) / math.prod(batch.size))
        faces = gbuffer.fragments.face[used].long()
        best.scatter_reduce_(0, faces, gbuffer.density[used] * scale, "amax")
        progress("Reading photos", len(faults), len(mine))
    ranks.keep_greatest(best)
    return ranks.collect(faults), best


def thumbnails(geometry: NormalizedMesh, views: Sequence[View]) -> Iterator[tuple[Batch, Tensor]]:
    """The views in batches, with their undistorted sRGB and masks [4, B, H, W]."""
    sizes = [size_within(view.camera.size, _THUMBNAIL) for view in views]
    batches = batched(views, sizes, geometry.device, len(geometry.faces))
    for batch, stored in zip(batches, read_ahead(batches, geometry.device), strict=True):
        yield batch, planes.warped(stored, batch.grid(geometry.device), padding="zeros")


def _fault(in_view: bool, in_use: bool) -> str:
    if not in_view:
        return "the mesh is not in view"
    return "" if in_use else "the mesh is masked out, or only a few pixels large"
