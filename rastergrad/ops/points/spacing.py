"""How far apart the points of a cloud are."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from rastergrad.ops import checks
from rastergrad.ops.portable.chunks import chunk_size, even_slices

NEIGHBOURS = 6
# Neighbours are sought this far each way along each of a few space-filling curves.
_WINDOW = 8
_CURVES = 2
_BITS = 21
_SPREAD_MASKS = {
    32: 0x001F00000000FFFF,
    16: 0x001F0000FF0000FF,
    8: 0x100F00F00F00F00F,
    4: 0x10C30C30C30C30C3,
    2: 0x1249249249249249,
}


@torch.no_grad()
def point_spacing(positions: Tensor) -> Tensor:
    """About the distance [P] from each of `positions` [P, 3] to its sixth nearest, and never less.

    Coincident points count as one. It is NaN for a point that is not finite or has no other. The
    time is O(P log P).
    """
    positions = checks.geometry("point_spacing", "positions", positions, ("P", 3))
    spacing = torch.full_like(positions[:, 0], math.inf)
    finite = positions.isfinite().all(1).nonzero()[:, 0]
    if len(finite) > 1:
        points = positions[finite]
        for curve in range(_CURVES):
            order = _curve_codes(points, curve / (_CURVES + 1)).argsort()
            spacing.scatter_reduce_(0, finite[order], _spacing_along(points[order]), "amin")
    return spacing.nan_to_num(posinf=math.nan)


def _curve_codes(points: Tensor, shift: float) -> Tensor:  # [P] int64
    """Places on a Morton curve, whose jumps fall elsewhere for each `shift`."""
    # The curve spans the bulk of the cloud many times over, but no stray point can stretch it.
    sample = points[:: -(-len(points) // 4096)]
    middle = sample.median(0).values
    distances = (sample - middle).abs().amax(1)
    reach = 256 * distances.where(distances > 0, math.nan).nanquantile(0.9).nan_to_num(1.0)
    unit = (points - middle) / reach + (0.3 + shift)
    cells = (unit * 2**_BITS).clamp(0, 2**_BITS - 1).long()
    for step, mask in _SPREAD_MASKS.items():
        cells = (cells | cells << step) & mask
    return torch.sum(cells << torch.arange(3, device=cells.device), 1)


def _spacing_along(points: Tensor) -> Tensor:  # [P]
    distinct = F.pad((points[1:] != points[:-1]).any(1), (1, 0), value=True)
    planes = F.pad(points[distinct].T, (_WINDOW, _WINDOW), value=math.inf)
    windows = planes.unfold(1, 2 * _WINDOW + 1, 1)  # [3, distinct points, window]
    rank = min(NEIGHBOURS, windows.shape[1] - 1) + 1  # the nearest is the point itself
    found = []
    for part in even_slices(windows.shape[1], chunk_size(points) // _WINDOW):
        offsets = windows[:, part] - windows[:, part, _WINDOW, None]
        found.append(offsets.square().sum(0).kthvalue(rank, 1).values.sqrt())
    spacing = torch.cat(found)
    return spacing.where(spacing > 0, math.inf)[distinct.cumsum(0) - 1]
