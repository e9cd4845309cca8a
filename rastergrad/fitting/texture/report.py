"""The texture fit's report."""

from rastergrad.files.images import to_unit
from rastergrad.files.sizes import size_within
from rastergrad.fitting import planes
from rastergrad.fitting.reports import ERROR_MAGNIFICATION, figure, page, skipped_photos, table
from rastergrad.fitting.texture.results import PhotoResult, TextureFit
from rastergrad.render.srgb import linear_to_srgb

_PREVIEW_SIDE = 768


def report_page(fit: TextureFit, title: str) -> bytes:
    size = len(fit.mesh.texture.image)
    texture = fit.mesh.texture.image.detach().permute(2, 0, 1)
    preview = planes.downsample(texture, size_within((size, size), _PREVIEW_SIDE))
    parts = [
        "<h2>Photos</h2>",
        "<p>Coverage is the share of the surface that a photo shows. Gain is its brightness over "
        "the texture's, in linear light. PSNR compares it with a render after that gain; a low "
        "one points to a wrong pose, blur, or something in the way.</p>",
        table(["Photo", "Use", "Coverage", "Gain (R, G, B)", "PSNR"], list(map(_row, fit.photos))),
        *skipped_photos(fit.skipped),
        f"<h2>Photo | render | error × {ERROR_MAGNIFICATION}</h2>",
        "<p>Black parts of a render are not compared: background, masks and depth edges.</p>",
        *(
            figure(to_unit(photo.picture), f"{photo.name}, {_use(photo)}, {photo.psnr:.2f} dB")
            for photo in sorted(fit.photos, key=lambda photo: not photo.held_out)
            if photo.picture is not None
        ),
        "<h2>Texture</h2>",
        figure(linear_to_srgb(preview.permute(1, 2, 0)), f"Layout: {fit.layout}"),
    ]
    return page(title, fit.summary(), parts)


def _use(photo: PhotoResult) -> str:
    return "held out" if photo.held_out else "fitted"


def _row(photo: PhotoResult) -> list[str]:
    gain = ", ".join(f"{channel:.2f}" for channel in photo.gain)
    return [photo.name, _use(photo), f"{photo.coverage:.1%}", gain, f"{photo.psnr:.2f} dB"]
