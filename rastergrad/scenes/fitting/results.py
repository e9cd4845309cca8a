"""What a fit returns, and how each photo's figures are measured."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rastergrad import ops
from rastergrad.render.mesh import Mesh
from rastergrad.scenes.files.images import encode_image
from rastergrad.scenes.files.sizes import size_within
from rastergrad.scenes.files.srgb import GAMMA, OFFSET
from rastergrad.scenes.fitting import corrections, planes
from rastergrad.scenes.fitting.observations import Observation

_PICTURE_SIDE = 560
ERROR_MAGNIFICATION = 4


@dataclass(frozen=True)
class PhotoResult:
    name: str
    held_out: bool
    coverage: float  # the share of the surface that it shows
    gain: tuple[float, ...]  # its R, G and B over the texture's, in linear light
    psnr: float  # of its render, in sRGB and after the gain, with no warp
    picture: bytes | None = field(
        repr=False
    )  # JPEG of photo, render and error; not for every photo


@dataclass(frozen=True)
class TextureFit:
    mesh: Mesh  # the given vertices and faces, with UVs and the texture
    photos: Sequence[PhotoResult]
    skipped: dict[str, str]  # why, by the photo's name
    coverage: float  # the share of the surface that was seen; the rest is filled in
    layout: str  # where the UVs came from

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
    name: str,
    observation: Observation,
    texture: ops.Pyramid,
    areas: Tensor,
    *,
    held_out: bool,
    pictured: bool,
) -> PhotoResult:
    """`areas` [N] are the texels' shares of the surface."""
    whole, weight = observation.photo()
    used = weight > 0
    photo, render = whole * used, observation.render(texture)[:3]
    wanted, given = ((image + OFFSET) * used for image in (photo, render))
    gain = (wanted * given).sum((1, 2)) / (given.square().sum((1, 2)) + planes.TINY)
    render = corrections.amplified(render, gain[:, None, None]) * used
    error = (photo.clamp(0, 1) - render.clamp(0, 1)).abs()
    mean_square = float(error.square().mean(0).sum() / used.sum().clamp(min=1))
    picture = None
    if pictured:
        size = size_within(observation.size, _PICTURE_SIDE)
        strip = [
            planes.shrink(image, size) for image in (whole, render, ERROR_MAGNIFICATION * error)
        ]
        picture = encode_image(torch.cat(strip, 2).permute(1, 2, 0), ".jpg", linear=False)
    return PhotoResult(
        name,
        held_out,
        float(areas.index_select(0, observation.texels).sum()),
        tuple((gain**GAMMA).tolist()),
        -10 * math.log10(max(mean_square, 1e-10)),
        picture,
    )
