"""DRTK's functions. Images are channels first, and pixel centres are at integers.

The ops in this folder have that layout, because transposing images would cost more than they do.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from rastergrad import ops
from rastergrad.compat.drtk import rasterization
from rastergrad.compat.drtk.edges import with_edge_gradients
from rastergrad.compat.drtk.mipmaps import sample_levels
from rastergrad.compat.drtk.surfaces import render
from rastergrad.compat.drtk.vertices import checked_with_faces
from rastergrad.ops import checks
from rastergrad.ops.runtime.shortcuts import shortcut
from rastergrad.ops.triangles.interpolation import Options, interpolate_op

__all__ = [
    "edge_grad_estimator",
    "interpolate",
    "mipmap_grid_sample",
    "rasterize",
    "render",
    "screen_space_uv_derivative",
]

Mode = Literal["bilinear", "bicubic"]
Padding = Literal["zeros", "border", "reflection"]


def rasterize(v: Tensor, vi: Tensor, height: int, width: int, wireframe: bool = False) -> Tensor:
    """Each pixel's face [N, H, W], or -1, among `vi` [F, 3] or [N, F, 3].

    `v` [N, V, 3] holds pixel x, pixel y and camera z. A face with a corner at or behind the camera
    is not drawn.
    """
    if wireframe:
        raise ValueError("rasterize: wireframe must be False, as lines are not drawn; got True")
    return rasterization.rasterize(v, vi, (height, width))


@shortcut
def interpolate(vert_attributes: Tensor, vi: Tensor, index_img: Tensor, bary_img: Tensor) -> Tensor:
    """`vert_attributes` [N, V, C] under the weights `bary_img` [N, 3, H, W], as [N, C, H, W].

    Empty pixels hold their own place in [-1, 1]: x in even channels, and y in odd ones.
    """
    where = "interpolate"
    values, faces = checked_with_faces(where, "vert_attributes", vert_attributes, vi, index_img)
    batch, height, width = index_img.shape
    weights = checks.geometry(where, "bary_img", bary_img, (batch, 3, height, width))
    return interpolate_op(Options(planar=True), values, faces, index_img, weights, None)[0]


def screen_space_uv_derivative(
    v: Tensor,
    vt: Tensor,
    vi: Tensor,
    vti: Tensor,
    index_img: Tensor,
    bary_img: Tensor,
    mask: Tensor,
    campos: Tensor,
    camrot: Tensor,
    focal: Tensor,
    dist_mode: Sequence[str | None] | str | None = None,
    dist_coeff: Tensor | None = None,
) -> Tensor:
    """(du/dx, dv/dx) and (du/dy, dv/dy) as [N, H, W, 2, 2], or 0 outside `mask` [N, H, W].

    `v` [N, V, 3] is in world space, `vt` is [N, T, 2], and their faces are [F, 3]. The cameras are
    pinholes, with `campos` [N, 3], `camrot` [N, 3, 3] and `focal` [N, 2, 2].
    """
    where = "screen_space_uv_derivative"
    modes = {dist_mode} if dist_mode is None or isinstance(dist_mode, str) else set(dist_mode)
    if modes - {None, "pinhole"}:
        raise ValueError(f"{where}: dist_mode must be None or 'pinhole', got {dist_mode!r}")
    in_camera = (camrot[:, None] * (v - campos[:, None])[:, :, None]).sum(-1)
    in_pixels = (focal[:, None] * in_camera[:, :, None, :2]).sum(-1)
    corners = torch.cat([in_pixels, in_camera[..., 2:]], -1)[:, vi]  # [N, F, 3, 3]
    uv = vt[..., vti, :]
    # The inverse of the corners' matrix: how each weight, divided by depth, changes per pixel.
    following, sides = corners.roll(-1, 2), corners.roll(1, 2) - corners.roll(-1, 2)
    volume = (corners[:, :, 0] * torch.linalg.cross(sides[:, :, 0], sides[:, :, 1])).sum(-1)
    volume = volume.where(volume != 0, math.inf)[..., None, None]
    rates = torch.linalg.cross(following, sides)[..., :2] / volume
    # The derivative divided by depth is linear over a face, so its corners' values interpolate.
    towards = uv[..., None, :, :] - uv[..., :, None, :]
    at_corners = (rates[:, :, None, :, :, None] * towards[..., None, :]).sum(3).flatten(3)
    values = torch.cat([at_corners, corners[..., 2:]], -1).flatten(1, 2)
    own_corners = torch.arange(values.shape[1], device=v.device).view(-1, 3)
    image = interpolate(values, own_corners, index_img, bary_img).permute(0, 2, 3, 1)
    derivatives = (image[..., :4] * image[..., 4:]).where((mask & (index_img >= 0))[..., None], 0.0)
    return torch.unflatten(derivatives.contiguous(), -1, (2, 2))


def edge_grad_estimator(
    v_pix: Tensor,
    vi: Tensor,
    bary_img: Tensor,
    img: Tensor,
    index_img: Tensor,
    v_pix_img_hook: Callable[[Tensor], Tensor | None] | None = None,
    max_dp_dr: float = 1e4,
) -> Tensor:
    """`img` [N, C, H, W], which now gives `v_pix` [N, V, 3] the gradient of visibility.

    The hook sees that gradient per pixel, as [N, 3, H, W].
    """
    positions, limit = None, float(max_dp_dr) or math.inf
    if v_pix_img_hook is not None and v_pix.requires_grad and torch.is_grad_enabled():
        positions = interpolate(v_pix, vi, index_img, bary_img.detach())
        positions.register_hook(v_pix_img_hook)
    return with_edge_gradients(img, v_pix, vi, index_img, bary_img, positions, limit)


def mipmap_grid_sample(
    input: Sequence[Tensor],
    grid: Tensor,
    vt_dxdy_img: Tensor,
    max_aniso: int,
    mode: Mode = "bilinear",
    padding_mode: Padding = "zeros",
    align_corners: bool | None = None,
    force_max_aniso: bool = False,
    clip_grad: bool = False,
) -> Tensor:
    """A lookup [N, C, Ho, Wo] in any number of levels [N, C, H, W], finest first.

    `grid` [N, Ho, Wo, 2] is in [-1, 1]. `vt_dxdy_img` [N, Ho, Wo, 2, 2] holds (du/dx, dv/dx) and
    (du/dy, dv/dy), where uv = (grid + 1) / 2. Differentiable in the levels and `grid`.
    """
    where = "mipmap_grid_sample"
    checks.choice(where, "mode", mode, Mode)
    checks.choice(where, "padding_mode", padding_mode, Padding)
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
    return sample_levels(input, grid, vt_dxdy_img, sampler)
