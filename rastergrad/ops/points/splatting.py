"""Points drawn in one op: projected, ordered, weighed and composited."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from rastergrad.ops import checks
from rastergrad.ops.points import compositing, coverage, discs
from rastergrad.ops.points.coverage import Coverage, Found, Geometry
from rastergrad.ops.points.discs import Box, Disc
from rastergrad.ops.portable.chunks import even_slices, map_chunks
from rastergrad.ops.portable.rows import add_rows, spread, take
from rastergrad.ops.runtime.definition import Tensors
from rastergrad.ops.runtime.op import Op
from rastergrad.ops.runtime.shortcuts import shortcut


class PointImage(NamedTuple):
    color: Tensor  # [B, H, W, C], premultiplied by `alpha`
    alpha: Tensor  # [B, H, W, 1]
    depth: Tensor  # [B, H, W] z/w of the mean of the points seen; infinity where alpha is 0
    point: Tensor  # [B, H, W] int32, the nearest one seen; -1 where alpha is 0


class Options(NamedTuple):
    coverage: Coverage
    opacity: float  # of all points, unless there are `opacities`


@shortcut
def splat_points(
    clip: Tensor,  # [B, P, 4]
    radii: float | Tensor,  # or [P] or [B, P], in pixels
    size: tuple[int, int],  # height, width
    features: Tensor,  # [P, C] or [B, P, C]
    opacities: float | Tensor = 1.0,  # or [P] or [B, P]
    *,
    k: int | None = None,
    counts: Tensor | None = None,  # [B]
    near: float | Tensor = -1.0,  # or [B, H, W]
    far: float | Tensor = 1.0,  # or [B, H, W]
    perspective: bool = False,
) -> PointImage:
    """`rasterize_points` and `composite` with alpha = opacity · (1 - distance² / radius²).

    No weights, depths or distances are stored. A pixel takes its `k` nearest points, or by default
    all, but may stop once the rest would change its colour and gradients by under 1e-6. Opacities
    are clamped to [0, 1]. Differentiable in `clip`, `radii`, `features` and `opacities`.
    """
    where = "splat_points"
    clip = checks.geometry(where, "clip", clip, ("B", "P", 4))
    count = clip.shape[1]
    checks.floating(where, "features", features, (count, "C"), ("B", count, "C"))
    opacity, each = 1.0, None
    if isinstance(opacities, Tensor):
        each = coverage.per_point(where, "opacities", opacities, count)
    else:
        opacity = float(opacities)
    k = coverage.UNLIMITED if k is None else coverage.checked_k(where, k)
    options, geometry = coverage.checked_arguments(
        *(where, clip, radii, size, k, counts, near, far, perspective),
        features=features if features.dim() == 3 else None,
        opacities=each,
    )
    color, alpha, depth, point, *_ = _splat_points(
        Options(options, opacity), *geometry, features, each
    )
    # As results of one autograd node, all would otherwise seem to depend on the features.
    if not any(t is not None and t.requires_grad for t in (clip, geometry.radii, each)):
        alpha, depth = alpha.detach(), depth.detach()
    return PointImage(color, alpha, depth, point)


def portable(
    options: Options,
    clip: Tensor,
    radii: Tensor | None,
    near: Tensor | None,
    far: Tensor | None,
    features: Tensor,
    opacities: Tensor | None,
) -> Tensors:
    geometry, frame = Geometry(clip, radii, near, far), options.coverage.frame
    point, disc, box = coverage.project_shown(options.coverage, geometry)
    opacity = coverage.flat_values(opacities, options.opacity, clip)
    table = features.flatten(0, -2).to(torch.promote_types(features.dtype, clip.dtype)).contiguous()
    found = _fragments_until_opaque(options.coverage, geometry, disc, box, opacity)
    listed, starts, counts, nearest = _by_pixel(found, opacity, len(clip) * math.prod(frame[:2]))
    image = counts.view(len(clip), frame.height, frame.width)
    homogeneous = torch.stack([torch.ones_like(point.w), point.z, point.w], 1)

    def blend_in_chunks(group: Tensor, slots: int) -> Tensor:  # [N, C + 3]
        def blend(
            part: slice, table: Tensor, homogeneous: Tensor, opacity: Tensor, *fields: Tensor
        ) -> Tensor:
            pixels, slot = group[part], torch.arange(slots, device=clip.device)
            filled = slot < take(counts, pixels)[:, None]
            rows = listed.take(take(starts, pixels)[:, None] + slot * filled).long()
            x, y, radius, own = (take(t, rows.flatten()).view_as(rows) for t in (*fields, opacity))
            position = coverage.pixel_position(pixels[:, None], frame)
            alphas = discs.alpha(Disc(x, y, radius, radius), own, *position)  # depth is not used
            weights = compositing.weights(alphas * filled, "alpha")
            color = compositing.weighted_sum(table, rows % max(len(table), 1), filled, weights)
            sums = compositing.weighted_sum(homogeneous, rows, filled, weights)
            return torch.cat([color, sums], 1)

        parts = even_slices(len(group), compositing.pixels_per_chunk(table, slots))
        return map_chunks(blend, parts, table, homogeneous, opacity, *disc[:3])

    groups = list(_alike_in_count(counts))
    sums = torch.cat([blend_in_chunks(*group) for group in groups])
    covered = torch.cat([pixels for pixels, _ in groups])
    color, alpha, z, w = sums.split([table.shape[1], 1, 1, 1], 1)
    faint_depth, strong = torch.where(w > 0, z / w, math.inf).detach(), w > discs.FAINT
    depth = torch.where(strong, z / w.where(strong, 1.0), faint_depth)[:, 0]
    return (
        spread(color, covered, image),
        spread(alpha, covered, image),
        depth.new_full(counts.shape, math.inf).scatter(0, covered, depth).view_as(image),
        nearest.where(nearest < 0, nearest % max(clip.shape[1], 1)).view_as(image),
    )


@torch.no_grad()
def _fragments_until_opaque(
    options: Coverage, geometry: Geometry, disc: Disc, box: Box, opacity: Tensor
) -> Iterator[Found]:
    least = opacity.new_ones(len(geometry.clip) * options.frame.height * options.frame.width)
    log_light, room = torch.zeros_like(least), torch.full_like(least, options.k, dtype=torch.int64)
    for found in coverage.find_fragments(options, geometry, disc, box, room):
        pixel, position = found.pixel, coverage.pixel_position(found.pixel, options.frame)
        alphas = discs.alpha(take(disc, found.point), take(opacity, found.point), *position)
        clearness = discs.clearness(alphas)
        add_rows(log_light, pixel, clearness.log())  # CUDA has no reproducible scattered product
        least.scatter_reduce_(0, pixel, clearness, "amin")
        room[pixel[discs.is_opaque(take(log_light, pixel).exp(), take(least, pixel))]] = 0
        yield found


def _alike_in_count(counts: Tensor) -> Iterator[tuple[Tensor, int]]:
    """Groups of covered pixels, each with a number of slots that wastes at most half."""
    covered, slots = counts.nonzero()[:, 0], 1
    while True:
        fits = take(counts, covered) <= slots
        if slots == 1 or fits.any():
            yield covered[fits], slots
        covered, slots = covered[~fits], 2 * slots
        if len(covered) == 0:
            return


def _by_pixel(
    found: Iterator[Found], opacity: Tensor, pixel_count: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The pixels' points end to end; and each pixel's start, count and nearest point seen."""
    counts, chunks = opacity.new_zeros(pixel_count, dtype=torch.int64), []
    first_seen = torch.full_like(counts, coverage.UNLIMITED)
    for pixel, point, slot in found:
        counts.scatter_reduce_(0, pixel, slot + 1, "amax")
        clear = ~(take(opacity.detach(), point) > 0)
        first_seen.scatter_reduce_(0, pixel, slot.masked_fill(clear, coverage.UNLIMITED), "amin")
        chunks.append((pixel, point.int(), slot.int()))
    starts = counts.cumsum(0) - counts
    listed = counts.new_full((int(counts.sum()) + 1,), -1, dtype=torch.int32)  # the last is none
    for pixel, point, slot in chunks:
        listed.scatter_(0, take(starts, pixel) + slot, point)
    nearest = take(listed, (starts + first_seen).where(first_seen < counts, len(listed) - 1))
    return listed, starts, counts, nearest


_splat_points = Op("splat_points", Options, portable, f"{__name__}_kernels", extras=3)
