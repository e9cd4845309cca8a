"""What a fit of Gaussians returns, how each photo is measured, and the report."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from rastergrad import ops
from rastergrad.files.images import to_unit
from rastergrad.fitting.gaussians.photos import Photo
from rastergrad.fitting.reports import (
    ERROR_MAGNIFICATION,
    comparison,
    figure,
    page,
    skipped_photos,
    table,
)
from rastergrad.render.gaussians import Gaussians
from rastergrad.render.srgb import GAMMA


@dataclass(frozen=True)
class PhotoResult:
    name: str
    held_out: bool
    gain: tuple[float, ...]  # its R, G and B over the render's, in linear light
    psnr: float  # of its render on white, in sRGB and after the gain
    picture: Tensor | None = field(repr=False)  # [H, W, 3] uint8: photo, render and error; for some


@dataclass(frozen=True)
class GaussianFit:
    gaussians: Gaussians  # in the cameras' world
    photos: Sequence[PhotoResult]
    skipped: dict[str, str]  # why, by the photo's name
    files: Sequence[Path] = ()  # that were written

    def psnr(self, *, held_out: bool) -> float | None:
        """The mean over the photos that were held out, or over those that were fitted."""
        values = [photo.psnr for photo in self.photos if photo.held_out == held_out]
        return statistics.fmean(values) if values else None

    def summary(self) -> dict[str, str]:
        """The main figures as text, by their labels."""
        figures = {"Gaussians": f"{len(self.gaussians.positions):,}"}
        for label, held_out in ("Fitted", False), ("Held-out", True):
            if count := sum(photo.held_out == held_out for photo in self.photos):
                figures[f"{label} photos ({count})"] = f"{self.psnr(held_out=held_out):.2f} dB PSNR"
        return figures | ({"Skipped photos": str(len(self.skipped))} if self.skipped else {})


@torch.no_grad()
def measure(gaussians: Gaussians, photo: Photo, *, held_out: bool, pictured: bool) -> PhotoResult:
    color, alpha, _ = ops.blend_gaussians(*gaussians.seen_by(photo.camera), photo.camera.size)
    target = photo.over(color.new_ones(3))
    weight = torch.ones_like(alpha) if photo.usable is None else to_unit(photo.usable)
    pixels = 0, 1, 2
    gain = (weight * color * (target - (1 - alpha))).sum(pixels)
    gain = (gain / (weight * color.square()).sum(pixels)).nan_to_num(1.0).clamp(min=0)
    render = (color * gain + (1 - alpha)).clamp(0, 1)
    error = (render - target).abs()
    mean_square = (weight * error.square()).sum() / (3 * weight.sum()).clamp(min=1)
    panels = [image[0].permute(2, 0, 1) for image in (target, weight * render, weight * error)]
    psnr, gains = float(-10 * mean_square.clamp(min=1e-10).log10()), tuple((gain**GAMMA).tolist())
    return PhotoResult(photo.name, held_out, gains, psnr, comparison(*panels) if pictured else None)


def report_page(fit: GaussianFit, title: str) -> bytes:
    def use(photo: PhotoResult) -> str:
        return "held out" if photo.held_out else "fitted"

    rows = [
        [photo.name, use(photo), ", ".join(f"{g:.2f}" for g in photo.gain), f"{photo.psnr:.2f} dB"]
        for photo in fit.photos
    ]
    parts = [
        "<h2>Photos</h2>",
        "<p>Gain is a photo's brightness over the render's, in linear light. PSNR compares the two "
        "after that gain; a low one points to a wrong pose, blur, or something in the way.</p>",
        table(["Photo", "Use", "Gain (R, G, B)", "PSNR"], rows),
        *skipped_photos(fit.skipped),
        f"<h2>Photo | render | error × {ERROR_MAGNIFICATION}</h2>",
        *(
            figure(to_unit(photo.picture), f"{photo.name}, {use(photo)}, {photo.psnr:.2f} dB")
            for photo in sorted(fit.photos, key=lambda photo: not photo.held_out)
            if photo.picture is not None
        ),
    ]
    return page(title, fit.summary(), parts)
