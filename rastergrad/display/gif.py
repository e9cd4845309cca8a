"""Animations."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from rastergrad.files.atomic import write_files
from rastergrad.files.errors import PathLike, blaming
from rastergrad.files.images import to_bytes
from rastergrad.ops import checks
from rastergrad.render.srgb import linear_to_srgb

# Viewers slow a GIF down if its frames are shorter than this.
_SHORTEST_FRAME_MILLISECONDS = 20


def write_gif(path: PathLike, frames: Iterable[Tensor], *, seconds: float = 4.0) -> None:
    """Write `frames` [H, W, 3] of linear light as a loop that lasts about `seconds`."""
    import imageio.v3 as imageio

    path, samples = Path(path), list[Tensor]()
    for frame in frames:
        shape = samples[0].shape if samples else ("H", "W", 3)
        checks.floating("write_gif", "each frame", frame, shape)
        samples.append(to_bytes(linear_to_srgb(frame.detach().float())).cpu())
    with blaming(path):
        if path.suffix.lower() != ".gif":
            raise ValueError("an animation is written as a .gif file")
        if not samples:
            raise ValueError("an animation needs frames, got none")
        pixels = torch.stack(samples).numpy()
        duration = max(round(1000 * seconds / len(samples)), _SHORTEST_FRAME_MILLISECONDS)
        encoded = imageio.imwrite(
            "<bytes>", pixels, plugin="pillow", extension=".gif", duration=duration, loop=0
        )
        write_files({path: encoded})
