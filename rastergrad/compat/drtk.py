"""DRTK's functions. Images are channels first, and pixel centres are at integers."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from rastergrad import ops
from rastergrad.ops.core import checks

__all__ = ["mipmap_grid_sample"]

Mode = Literal["bilinear", "bicubic"]
Padding = Literal["zeros", "border", "reflection"]


def mipmap_grid_sample(
    input: Sequence[Tensor],  # levels [N, C, H, W], finest first
    grid: Tensor,  # [N, Ho, Wo, 2] in [-1, 1]
    vt_dxdy_img: Tensor,  # [N, Ho, Wo, 2, 2]: (du/dx, dv/dx), (du/dy, dv/dy); uv = (grid + 1) / 2
    max_aniso: int,
    mode: Mode = "bilinear",
    padding_mode: Padding = "zeros",
    align_corners: bool | None = None,
    force_max_aniso: bool = False,
    clip_grad: bool = False,
) -> Tensor:  # [N, C, Ho, Wo]
    """Differentiable in the levels and `grid`. Any number of levels works, as do aligned corners."""
    where = "mipmap_grid_sample"
    checks.choice(where, "mode", mode, Mode)
    checks.choice(where, "padding_mode", padding_mode, Padding)
    grid = checks.geometry(where, "grid", grid, ("N", "Ho", "Wo", 2))
    checks.floating(where, "vt_dxdy_img", vt_dxdy_img, (*grid.shape, 2))
    for level in input:
        checks.floating(where, "each level of input", level, ("N", "C", "H", "W"))
    sampler = ops.Sampler(
        mode,
        padding_mode,
        padding_mode,
        max_aniso,
        "screen",
        align_corners=bool(align_corners),
        all_taps=bool(force_max_aniso),
        shorten_taps=bool(clip_grad),
    )
    pyramid = ops.mip_pyramid([level.permute(0, 2, 3, 1) for level in input])
    uv = grid.mul(0.5).add_(0.5)
    color = ops.sample_texture(pyramid, uv, vt_dxdy_img.detach().mT, sampler=sampler)
    return color.permute(0, 3, 1, 2)
