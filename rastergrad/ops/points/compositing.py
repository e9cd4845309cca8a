"""Compositing of given fragments."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rastergrad.ops import checks
from rastergrad.ops.portable.chunks import chunk_size, even_slices, map_chunks
from rastergrad.ops.portable.rows import spread, take, weighted_sums
from rastergrad.ops.runtime.op import Op
from rastergrad.ops.runtime.shortcuts import shortcut

Mode = Literal["alpha", "sum", "normalized"]

LEAST_TOTAL = 1e-4
MAX_ROWS = 2**31 - 1


class Options(NamedTuple):
    mode: Mode


@shortcut
def composite(features: Tensor, point: Tensor, alphas: Tensor, mode: Mode = "alpha") -> Tensor:
    """Sum each pixel's `features` [P, C] or [B, P, C] under weights, into an image [B, H, W, C].

    `point` [B, H, W, K] indexes the view's features, nearest first, and is negative where empty.
    `alphas` has its shape. Differentiable in `features` and `alphas`.

    A fragment's weight is its alpha: in mode "alpha" times 1 - alpha of all before it, in mode
    "sum" as it is, and in mode "normalized" over the pixel's total (or 1e-4, if that is more).
    Alphas are not clamped, and their gradients are exact at 0 and 1.
    """
    where = "composite"
    checks.choice(where, "mode", mode, Mode)
    checks.integer(where, "point", point, ("B", "H", "W", "K"))
    alphas = checks.geometry(where, "alphas", alphas, point.shape)
    checks.floating(where, "features", features, ("P", "C"), (1, "P", "C"), (len(point), "P", "C"))
    if features.shape[-2] > MAX_ROWS:
        raise ValueError(f"{where}: features may have {MAX_ROWS} rows, got {features.shape[-2]}")
    if point.is_cpu:
        checks.index_range_on_cpu(where, "point", point.clamp(min=-1), features.shape[-2], -1)
    return _composite(Options(mode), features, point, alphas)[0]


def weights(alphas: Tensor, mode: Mode) -> Tensor:  # [N, K] -> [N, K]
    if mode == "alpha":
        return alphas * F.pad(1 - alphas, (1, 0), value=1.0)[:, :-1].cumprod(1)
    if mode == "normalized":
        return alphas / alphas.sum(1, keepdim=True).clamp(min=LEAST_TOTAL)
    return alphas


def fragments_per_chunk(table: Tensor) -> int:
    return max(16 * chunk_size(table) // max(table.shape[1], 8), 1)


def portable(options: Options, features: Tensor, point: Tensor, alphas: Tensor) -> tuple[Tensor]:
    count, per_view = features.shape[-2], features.dim() == 3 and len(features) > 1
    dtype = torch.promote_types(features.dtype, alphas.dtype)
    table = features.flatten(0, -2).to(dtype).contiguous()
    pixels = (point >= 0).any(-1)
    covered = pixels.flatten().nonzero()[:, 0]
    points = point.flatten(0, 2)

    def blend(part: slice, table: Tensor, alphas: Tensor) -> Tensor:
        rows = take(points, covered[part]).long()
        filled = rows >= 0
        if per_view:
            first = covered[part, None] // pixels.shape[1:].numel() * count
            # An index out of range must not land in another view: make it one PyTorch refuses.
            rows = torch.where(rows < count, rows + first, -1)
        own = take(alphas, covered[part]).where(filled, 0.0)
        slot = filled.flatten().nonzero()[:, 0]
        rows, weight = take(rows.flatten(), slot), take(weights(own, options.mode).flatten(), slot)
        return weighted_sums(table, rows[None], weight[None], filled.sum(1))

    parts = even_slices(len(covered), fragments_per_chunk(table) // max(point.shape[3], 1))
    return (spread(map_chunks(blend, parts, table, alphas.flatten(0, 2)), covered, pixels),)


_composite = Op("composite", Options, portable, f"{__name__}_kernels")
