"""The direction in which each pixel looks."""

from typing import NamedTuple

import torch
from torch import Tensor

from rastergrad.ops import checks
from rastergrad.ops.formulas.vectors import Vector
from rastergrad.ops.runtime.definition import Tensors
from rastergrad.ops.runtime.op import Op
from rastergrad.ops.runtime.shortcuts import shortcut
from rastergrad.ops.transforms.lenses import Lens, inverse_columns, ray


class Options(NamedTuple):
    height: int
    width: int
    perspective: bool


@shortcut
def pixel_rays(
    matrices: Tensor,  # [B, 4, 4] into a camera's space
    focal: Tensor,  # [B, 2]
    center: Tensor,  # [B, 2]
    size: tuple[int, int],
    perspective: bool,
) -> tuple[Tensor, Tensor]:  # [B, H, W, 3], [B, 3, 2]
    """Directions that are one unit deep, and their change per column and per row."""
    where = "pixel_rays"
    matrices = checks.geometry(where, "matrices", matrices, ("B", 4, 4))
    focal = checks.geometry(where, "focal", focal, (1, 2), (matrices.shape[0], 2))
    center = checks.geometry(where, "center", center, (1, 2), (matrices.shape[0], 2))
    options = Options(*checks.image_size(where, "size", size), perspective)
    directions, steps = _pixel_rays(options, matrices, focal, center)
    return directions, steps


def portable(options: Options, matrices: Tensor, focal: Tensor, center: Tensor) -> Tensors:
    rows = (Vector(*row) for row in matrices[:, :3, :3, None, None].permute(1, 2, 0, 3, 4))
    lens = Lens(*focal.T[..., None, None], *center.T[..., None, None])
    y, x = (torch.arange(n, dtype=matrices.dtype, device=matrices.device) for n in options[:2])
    direction, *steps = ray(*inverse_columns(*rows), lens, y[:, None], x, options.perspective)
    return torch.stack(direction, -1), torch.stack([torch.cat(s, 1)[..., 0] for s in steps], -1)


_pixel_rays = Op("pixel_rays", Options, portable, f"{__name__}_kernels", has_backward=False)
