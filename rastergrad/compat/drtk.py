"""DRTK's functions. Images are channels first, and pixel centres are at integers."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from rastergrad import ops
from rastergrad.ops.core import checks
from rastergrad.ops.triangles import rasterization, silhouettes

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

_NEAR = 1e-8


def _ndc(where: str, v: Tensor, height: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    x, y, z = checks.geometry(where, "v", v, ("N", "V", 3)).unbind(-1)
    return (x + 0.5) * (2 / width) - 1, (y + 0.5) * (2 / height) - 1, z


def rasterize(
    v: Tensor,  # [N, V, 3] pixel x, pixel y and camera z
    vi: Tensor,  # [F, 3] or [N, F, 3]
    height: int,
    width: int,
    wireframe: bool = False,
) -> Tensor:  # [N, H, W] int32; -1 where empty
    """A face with a corner at or behind the camera is not drawn."""
    if wireframe:
        raise ValueError("rasterize: wireframe must be False, as lines are not drawn; got True")
    size = checks.image_size("rasterize", "height and width", (height, width))
    x, y, z = _ndc("rasterize", v.detach(), *size)
    clip = torch.stack([x, y, torch.where(z > _NEAR, -_NEAR / z, math.nan), torch.ones_like(z)], -1)
    return ops.rasterize(clip, vi, size).face


def render(v: Tensor, vi: Tensor, index_img: Tensor) -> tuple[Tensor, Tensor]:
    """Depth [N, H, W] and barycentrics [N, 3, H, W], 0 where empty. Differentiable in `v`."""
    checks.integer("render", "index_img", index_img, ("N", "H", "W"))
    x, y, z = _ndc("render", v, *index_img.shape[1:])
    clip = torch.stack([x * z, y * z, torch.ones_like(z), z], -1)
    fragments = rasterization.fragments_of(clip, vi, index_img)
    return fragments.depth.reciprocal(), fragments.weights.permute(0, 3, 1, 2).contiguous()


def _interpolate(where: str, values: Tensor, vi: Tensor, index_img: Tensor, bary: Tensor) -> Tensor:
    """Channels last, and 0 where empty."""
    checks.integer(where, "index_img", index_img, ("N", "H", "W"))
    checks.floating(where, "bary_img", bary, (len(index_img), 3, *index_img.shape[1:]))
    weights = bary.permute(0, 2, 3, 1)[..., :2]
    return ops.interpolate(values, vi, ops.Fragments(index_img, weights, bary.new_empty(0), None))


def interpolate(
    vert_attributes: Tensor,  # [N, V, C]
    vi: Tensor,
    index_img: Tensor,
    bary_img: Tensor,  # [N, 3, H, W]
) -> Tensor:  # [N, C, H, W]
    """Empty pixels hold their own place in [-1, 1]: x in even channels, and y in odd ones."""
    image = _interpolate("interpolate", vert_attributes, vi, index_img, bary_img)
    # The op gives the third corner 1 less the other weights, which need not be its own weight.
    third = _interpolate(
        "interpolate", vert_attributes, vi[..., 2:].expand_as(vi), index_img, bary_img.detach()
    )
    image = torch.addcmul(image, third, bary_img.sum(1)[..., None] - 1)
    y, x, channel = (
        torch.arange(n, device=image.device, dtype=image.dtype) for n in image.shape[1:]
    )
    x, y = (2 * x + 1) / len(x) - 1, (2 * y + 1) / len(y) - 1
    empty = torch.where(channel % 2 == 0, x[:, None], y[:, None, None])
    return image.where(index_img[..., None] >= 0, empty).permute(0, 3, 1, 2).contiguous()


def screen_space_uv_derivative(
    v: Tensor,  # [N, V, 3] in world space
    vt: Tensor,  # [N, T, 2]
    vi: Tensor,  # [F, 3]
    vti: Tensor,  # [F, 3]
    index_img: Tensor,
    bary_img: Tensor,
    mask: Tensor,  # [N, H, W] bool
    campos: Tensor,  # [N, 3]
    camrot: Tensor,  # [N, 3, 3]
    focal: Tensor,  # [N, 2, 2]
    dist_mode: Sequence[str | None] | str | None = None,
    dist_coeff: Tensor | None = None,
) -> Tensor:  # [N, H, W, 2, 2]: (du/dx, dv/dx), (du/dy, dv/dy); 0 outside `mask`
    """For pinhole cameras."""
    where = "screen_space_uv_derivative"
    modes = {dist_mode} if dist_mode is None or isinstance(dist_mode, str) else set(dist_mode)
    if modes - {None, "pinhole"}:
        raise ValueError(f"{where}: dist_mode must be None or 'pinhole', got {dist_mode!r}")
    in_camera = (camrot[:, None] * (v - campos[:, None])[:, :, None]).sum(-1)
    in_pixels = (focal[:, None] * in_camera[:, :, None, :2]).sum(-1)
    corners, uv = (
        torch.cat([in_pixels, in_camera[..., 2:]], -1)[:, vi],
        vt[..., vti, :],
    )  # [N, F, 3, *]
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
    image = _interpolate(where, values, own_corners, index_img.where(mask, -1), bary_img)
    return torch.unflatten(image[..., :4] * image[..., 4:], -1, (2, 2))


def edge_grad_estimator(
    v_pix: Tensor,  # [N, V, 3] as for `rasterize`
    vi: Tensor,
    bary_img: Tensor,
    img: Tensor,  # [N, C, H, W]
    index_img: Tensor,
    v_pix_img_hook: Callable[[Tensor], Tensor | None] | None = None,
    max_dp_dr: float = 1e4,
) -> Tensor:
    """`img`, which now gives `v_pix` the gradient of visibility.

    The hook sees that gradient per pixel, as [N, 3, H, W].
    """
    where = "edge_grad_estimator"
    checks.floating(where, "img", img, ("N", "C", "H", "W"))
    positions = _interpolate(where, v_pix, vi, index_img, bary_img.detach())
    if v_pix_img_hook is not None and positions.requires_grad:
        channels_first = positions.permute(0, 3, 1, 2)
        channels_first.register_hook(v_pix_img_hook)
        positions = channels_first.permute(0, 2, 3, 1)
    x, y, z = _ndc(where, v_pix.detach(), *index_img.shape[1:])
    clip = torch.stack([x, y, z, torch.ones_like(z)], -1)
    options = silhouettes.Options(float(max_dp_dr) or math.inf, drtk=True)
    (image,) = silhouettes.checked_call(
        where, options, [img.permute(0, 2, 3, 1)], clip, vi, index_img, None, positions
    )
    return image.permute(0, 3, 1, 2).contiguous()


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
    """Differentiable in the levels and `grid`. Takes any number of levels, and aligned corners."""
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
    ).checked(where)
    pyramid = ops.mip_pyramid([level.permute(0, 2, 3, 1) for level in input])
    uv = grid.mul(0.5).add_(0.5)
    color = ops.sample_texture(pyramid, uv, vt_dxdy_img.detach().mT, sampler=sampler)
    return color.permute(0, 3, 1, 2).contiguous()
