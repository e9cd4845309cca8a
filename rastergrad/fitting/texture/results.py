"""What a fit returns, and how each photo's figures are measured."""

import statistics
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from rastergrad import ops
from rastergrad.files.views import View
from rastergrad.fitting import planes
from rastergrad.fitting.reports import comparison
from rastergrad.fitting.texture import corrections
from rastergrad.fitting.texture.observations import Observation
from rastergrad.render.mesh import Mesh
from rastergrad.render.srgb import GAMMA, OFFSET


@dataclass(frozen=True)
class PhotoResult:
    name: str
    held_out: bool
    coverage: float  # the share of the surface that it shows
    gain: tuple[float, ...]  # its R, G and B over the texture's, in linear light
    psnr: float  # of its render, in sRGB and after the gain, with no warp
    picture: Tensor | None = field(repr=False)  # [H, W, 3] uint8: photo, render and error; for some


@dataclass(frozen=True)
class TextureFit:
    mesh: Mesh  # the given vertices, faces and normals, with UVs and the texture
    photos: Sequence[PhotoResult]
    skipped: dict[str, str]  # why, by the photo's name
    coverage: float  # the share of the surface that was seen; the rest is filled in
    layout: str  # where the UVs came from
    files: Sequence[Path] = ()  # that were written

    def psnr(self, *, held_out: bool) -> float | None:
        """The mean over the photos that were held out, or over those that were fitted."""
        values = [photo.psnr for photo in self.photos if photo.held_out == held_out]
        return statistics.fmean(values) if values else None

    def summary(self) -> dict[str, str]:
        """The main figures as text, by their labels."""
        size = len(self.mesh.texture.image)
        figures = {"Texture": f"{size} x {size}", "Surface seen": f"{self.coverage:.1%}"}
        for label, held_out in ("Fitted", False), ("Held-out", True):
            if count := sum(photo.held_out == held_out for photo in self.photos):
                figures[f"{label} photos ({count})"] = f"{self.psnr(held_out=held_out):.2f} dB PSNR"
        return figures | ({"Skipped photos": str(len(self.skipped))} if self.skipped else {})


def measure(
    observation: Observation,
    texture: ops.Pyramid,
    areas: Tensor,  # [N] the texels' shares of the surface
    *,
    held_out: bool,
    pictured: Container[View],
) -> Iterator[PhotoResult]:
    whole, weight = observation.photos()
    used = weight > 0
    photos, render = whole * used, observation.render(texture)[:3]
    wanted, given = ((images + OFFSET) * used for images in (photos, render))
    gain = (wanted * given).sum((2, 3)) / (given.square().sum((2, 3)) + planes.TINY)
    render = corrections.amplified(render, gain[..., None, None]) * used
    error = (photos.clamp(0, 1) - render.clamp(0, 1)).abs()
    mean_square = error.square().mean(0).sum((1, 2)) / used.sum((1, 2)).clamp(min=1)
    psnrs, gains = (-10 * mean_square.clamp(min=1e-10).log10()).tolist(), (gain.T**GAMMA).tolist()
    texels = observation.projections
    seen = areas.index_select(0, texels.points).split(texels.counts)
    for k, view in enumerate(observation.batch.views):
        picture = comparison(whole[:, k], render[:, k], error[:, k]) if view in pictured else None
        coverage = float(seen[k].sum())
        yield PhotoResult(view.name, held_out, coverage, tuple(gains[k]), psnrs[k], picture)
