"""The fit as one HTML page that needs no other file and runs no script."""

import base64
from html import escape

from torch import Tensor

from rastergrad.files.images import encode_image, to_unit
from rastergrad.files.sizes import size_within
from rastergrad.fitting import planes
from rastergrad.fitting.texture.results import ERROR_MAGNIFICATION, PhotoResult, TextureFit
from rastergrad.render.srgb import linear_to_srgb

_PREVIEW_SIDE = 768
_STYLE = """
:root { color-scheme: light dark; --line: #8884; }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
h1, td, figcaption { overflow-wrap: anywhere; }
dl { display: flex; flex-wrap: wrap; gap: 1rem 3rem; }
dt, figcaption, p { opacity: .75; }
dd { margin: 0; font-size: 1.6rem; font-weight: 600; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .6rem; border-bottom: 1px solid var(--line); text-align: left; }
figure { margin: 1.2rem 0; }
img { display: block; max-width: 100%; }
"""


def report_page(fit: TextureFit, title: str) -> bytes:
    size = len(fit.mesh.texture.image)
    texture = fit.mesh.texture.image.detach().permute(2, 0, 1)
    preview = planes.downsample(texture, size_within((size, size), _PREVIEW_SIDE))
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1><dl>",
        *(f"<div><dt>{label}</dt><dd>{value}</dd></div>" for label, value in fit.summary().items()),
        "</dl><h2>Photos</h2>",
        "<p>Coverage is the share of the surface that a photo shows. Gain is its brightness over "
        "the texture's, in linear light. PSNR compares it with a render after that gain; a low "
        "one points to a wrong pose, blur, or something in the way.</p>",
        _table(["Photo", "Use", "Coverage", "Gain (R, G, B)", "PSNR"], list(map(_row, fit.photos))),
    ]
    if fit.skipped:
        rows = [list(item) for item in fit.skipped.items()]
        parts += ["<h2>Skipped photos</h2>", _table(["Photo", "Why"], rows)]
    parts += [
        f"<h2>Photo | render | error × {ERROR_MAGNIFICATION}</h2>",
        "<p>Black parts of a render are not compared: background, masks and depth edges.</p>",
        *(
            _figure(to_unit(photo.picture), f"{photo.name}, {_use(photo)}, {photo.psnr:.2f} dB")
            for photo in sorted(fit.photos, key=lambda photo: not photo.held_out)
            if photo.picture is not None
        ),
        "<h2>Texture</h2>",
        _figure(linear_to_srgb(preview.permute(1, 2, 0)), f"Layout: {fit.layout}"),
        "</html>",
    ]
    return "\n".join(parts).encode(errors="replace")


def _use(photo: PhotoResult) -> str:
    return "held out" if photo.held_out else "fitted"


def _row(photo: PhotoResult) -> list[str]:
    gain = ", ".join(f"{channel:.2f}" for channel in photo.gain)
    return [photo.name, _use(photo), f"{photo.coverage:.1%}", gain, f"{photo.psnr:.2f} dB"]


def _table(heads: list[str], rows: list[list[str]]) -> str:
    def line(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return "\n".join(["<table>", line("th", heads), *(line("td", row) for row in rows), "</table>"])


def _figure(srgb: Tensor, caption: str) -> str:
    jpeg = encode_image(srgb, ".jpg", linear=False)
    source, text = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}", escape(caption)
    return f'<figure><img src="{source}" alt="{text}"><figcaption>{text}</figcaption></figure>'
