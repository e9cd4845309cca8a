"""A fit's report: one HTML page that needs no other file and runs no script."""

import base64
from collections.abc import Iterable
from html import escape
from itertools import chain, count
from pathlib import Path

import torch
from torch import Tensor

from rastergrad.files.images import encode_image, to_bytes
from rastergrad.files.sizes import size_within
from rastergrad.fitting import planes

ERROR_MAGNIFICATION = 4
_PICTURE_SIDE = 560
_HEAD = 1024  # bytes of a report, which hold its title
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


def page(title: str, summary: dict[str, str], parts: Iterable[str]) -> bytes:
    """The `parts` are HTML, and follow the main figures."""
    lines = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1><dl>",
        *(f"<div><dt>{label}</dt><dd>{value}</dd></div>" for label, value in summary.items()),
        "</dl>",
        *parts,
        "</html>",
    ]
    return "\n".join(lines).encode(errors="replace")


def skipped_photos(causes: dict[str, str]) -> list[str]:
    rows = [list(item) for item in causes.items()]
    return ["<h2>Skipped photos</h2>", table(["Photo", "Why"], rows)] if rows else []


def table(heads: list[str], rows: list[list[str]]) -> str:
    def line(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return "\n".join(["<table>", line("th", heads), *(line("td", row) for row in rows), "</table>"])


def figure(srgb: Tensor, caption: str) -> str:
    jpeg = encode_image(srgb, ".jpg", linear=False)
    source, text = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}", escape(caption)
    return f'<figure><img src="{source}" alt="{text}"><figcaption>{text}</figcaption></figure>'


def comparison(photo: Tensor, render: Tensor, error: Tensor) -> Tensor:
    """Three images [3, H, W] side by side, as bytes [h, 3 w, 3] on the CPU."""
    size = size_within((photo.shape[1], photo.shape[2]), _PICTURE_SIDE)
    panels = photo, render, ERROR_MAGNIFICATION * error
    strip = [planes.downsample(image, size) for image in panels]
    return to_bytes(torch.cat(strip, 2).permute(1, 2, 0).contiguous()).cpu()


def report_path(model: Path) -> Path:
    """Beside the model, in place of no file but an earlier report on it."""
    title = f"<title>{escape(model.name)}</title>".encode(errors="replace")

    def is_free(path: Path) -> bool:
        if not path.is_file():
            return not path.exists()
        with path.open("rb") as file:
            return title in file.read(_HEAD)

    stems = chain([model.stem], (f"{model.stem}-{number}" for number in count(2)))
    return next(filter(is_free, (model.with_name(f"{stem}.html") for stem in stems)))
