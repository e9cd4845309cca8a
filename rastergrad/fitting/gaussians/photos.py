"""The photos of a fit, as they are kept on its device."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from rastergrad.files.images import to_bytes, to_unit
from rastergrad.files.sizes import size_within
from rastergrad.files.views import View
from rastergrad.render.camera import Camera
from rastergrad.render.srgb import linear_to_srgb


class Photo(NamedTuple):
    """Undistorted. Its alpha says where nothing is, and `usable` where anything may be."""

    name: str
    camera: Camera
    pixels: Tensor  # [1, H, W, 4] uint8: sRGB, not premultiplied, and alpha
    usable: Tensor | None  # [1, H, W, 1] uint8; None if all of it is

    def over(self, background: Tensor) -> Tensor:
        """[1, H, W, 3] in sRGB."""
        color, alpha = to_unit(self.pixels).split([3, 1], 3)
        return background.lerp(color, alpha)

    def masked(self, image: Tensor) -> Tensor:
        """Black where the photo must not be used."""
        return image if self.usable is None else image * to_unit(self.usable)


def read_photo(view: View, side: int, device: torch.device) -> Photo:
    size = size_within(view.camera.size, side)
    color, covered = view.read(size).split([3, 1], 2)
    # A view multiplies its photo's alpha, its masks, and what its lens sees.
    usable = replace(view, photo=torch.zeros(*size, 3, dtype=torch.uint8)).read(size)[..., 3:]
    alpha = (covered / usable).where(usable > 0, 1.0)
    pixels = to_bytes(torch.cat([linear_to_srgb(color), alpha], 2))[None].to(device)
    weights = to_bytes(usable)[None].to(device)
    camera = view.camera.resized(size).to(torch.float32).to(device)
    return Photo(view.name, camera, pixels, None if weights.min() == 255 else weights)
