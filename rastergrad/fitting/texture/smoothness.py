"""The smoothness term. It acts on voxels along the surface, and so knows nothing of UV seams."""

import math

import torch
from torch import Tensor

from rastergrad.fitting import planes
from rastergrad.fitting.texture.texels import Texels

_VOXEL_TEXELS = 3  # the finest voxel's side
_BITS = 20  # of a voxel's key for each axis
_SWEEPS = 8
_STIFFNESS = 0.05  # against a weight of about 1 for a voxel that is fully seen


def smoothed(texels: Texels, values: Tensor, confidence: Tensor) -> Tensor:
    """`values` [N, C] where `confidence` [N, 1] is 1, and a membrane between those elsewhere."""
    points = texels.points - texels.points.amin(0)
    side = _VOXEL_TEXELS * math.sqrt(float(texels.areas.mean()))
    side = max(side, float(points.max()) / 2 ** (_BITS - 1), planes.TINY)
    weighted = torch.cat([values * confidence, confidence], 1)
    membrane = _solve((points / side).long(), weighted / _VOXEL_TEXELS**2)
    return blurred(texels, membrane).lerp(values, confidence)


def blurred(texels: Texels, values: Tensor) -> Tensor:
    """`values` [N, C] averaged with their neighbours in the chart."""
    return texels.values(planes.blur(texels.image(values).permute(2, 0, 1)).permute(1, 2, 0))


def _solve(cells: Tensor, weighted: Tensor) -> Tensor:
    """Multigrid from coarse to fine. `weighted` [N, C + 1] ends in the weight; gives [N, C]."""
    strides = cells.new_tensor([1 << 2 * _BITS, 1 << _BITS, 1])
    keys, voxel = (cells * strides).sum(1).unique(return_inverse=True)
    sums = weighted.new_zeros(len(keys), weighted.shape[1]).index_add_(0, voxel, weighted)
    total, weight = sums[:, :-1], sums[:, -1:]
    if len(keys) == 1:
        return (total / (weight + planes.TINY))[voxel]
    values = _solve(keys[:, None] // strides % (1 << _BITS) // 2, sums)

    wanted = keys + torch.cat([strides, -strides])[:, None]  # [6, K]
    found = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
    neighbours = found.where(keys[found] == wanted, torch.arange(len(keys), device=keys.device))
    neighbours, scale = neighbours.flatten(), 1 / (weight + _STIFFNESS)
    own, pull = total * scale, _STIFFNESS / 6 * scale
    for _ in range(_SWEEPS):
        around = values.index_select(0, neighbours).view(6, *values.shape).sum(0)
        values = torch.addcmul(own, pull, around)
    return values.index_select(0, voxel)
