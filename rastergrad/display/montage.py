"""Images side by side under their titles, for a file or a notebook."""

from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rastergrad.files.images import encode_image
from rastergrad.ops import checks
from rastergrad.render.srgb import srgb_to_linear

_MARGIN = 2
_SMALLEST_LETTERS = 14


def montage(panels: Mapping[str, Tensor], *, zoom: int = 1) -> Tensor:
    """An image [H, W, 3] on the CPU, with a column on white for each title. All is linear light.

    A panel is an image [H, W, 1 or 3], or a batch [B, H, W, 1 or 3] that runs down its column.
    `zoom` repeats each pixel so many times each way.
    """
    if not panels or zoom < 1:
        raise ValueError(f"montage: needs panels and a zoom of 1 or more, got {[*panels]}, {zoom}")
    columns = {title: _column(title, images, zoom) for title, images in panels.items()}
    height = max(len(column) for column in columns.values())
    letters = max(min(column.shape[1] for column in columns.values()) // 20, _SMALLEST_LETTERS)
    titled = [_titled(title, column, height, letters) for title, column in columns.items()]
    return torch.cat(titled, 1)


def show(panels: Mapping[str, Tensor], *, zoom: int = 1) -> None:
    """Display a `montage` in a notebook. This needs IPython."""
    from IPython.display import Image, display

    display(Image(encode_image(montage(panels, zoom=zoom), ".png"), alt=", ".join(panels)))


def _column(title: str, images: Tensor, zoom: int) -> Tensor:  # [H, W, 3]
    shapes = [(*batch, "H", "W", channels) for batch in ((), ("B",)) for channels in (1, 3)]
    checks.shape("montage", f"the panel {title!r}", images, *shapes)
    images = images.detach().cpu().float().reshape(-1, *images.shape[-3:]).expand(-1, -1, -1, 3)
    images = images.repeat_interleave(zoom, 1).repeat_interleave(zoom, 2)
    return F.pad(images, (0, 0, _MARGIN, _MARGIN, _MARGIN, _MARGIN), value=1.0).flatten(0, 1)


def _titled(title: str, column: Tensor, height: int, letters: int) -> Tensor:  # [H, W, 3]
    """The `column` under its title, padded to `height` and to the title's width."""
    from PIL import Image, ImageDraw, ImageFont

    font = ImageFont.load_default(letters)
    extra = max(int(font.getlength(title)) + 4 * _MARGIN - column.shape[1], 0)
    padding = 0, 0, extra // 2, extra - extra // 2, 0, height - len(column)
    heading = Image.new("RGB", (column.shape[1] + extra, 3 * letters // 2), "white")
    centre = heading.width / 2, heading.height / 2
    ImageDraw.Draw(heading).text(centre, title, "black", font, anchor="mm")
    lettered = srgb_to_linear(torch.from_numpy(np.array(heading)) / 255)
    return torch.cat([lettered, F.pad(column, padding, value=1.0)])
