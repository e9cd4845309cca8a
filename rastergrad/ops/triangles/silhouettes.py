"""Gradients through visibility: rasterized edge gradients (Pidhorskyi et al., ECCV 2024)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rastergrad.ops import checks
from rastergrad.ops.portable.chunks import chunk_size, even_slices, map_chunks
from rastergrad.ops.portable.rows import take
from rastergrad.ops.runtime.op import Op
from rastergrad.ops.runtime.shortcuts import shortcut
from rastergrad.ops.triangles import barycentric, boundaries
from rastergrad.ops.triangles.pixel_pairs import differing_pairs
from rastergrad.ops.triangles.rasterization import triangles_at
from rastergrad.ops.triangles.visibility import checked_triangles


class Options(NamedTuple):
    limit: float = 100.0
    drtk: bool = False


@shortcut
def with_silhouette_gradients(
    images: Sequence[Tensor],  # each [B, H, W, C] or [B, H, W]
    clip: Tensor,  # [B, V, 4]
    faces: Tensor,  # [F, 3] or [B, F, 3]
    face: Tensor,  # [B, H, W] as rasterized
    *,
    in_front: Tensor | None = None,  # [B, H, W] z/w of the layer that was peeled off before
) -> list[Tensor]:
    """The same `images`, which now also give `clip` the gradient of moving occlusion boundaries.

    It needs no topology, so split vertices and triangle soups do no harm, and it handles surfaces
    that cut each other. Call it last: the images must be shaded and premultiplied, with each
    pixel's value depending on that pixel's face. Values and upstream gradients that are not finite,
    as the logarithm of an empty background gives, add nothing here.
    """
    where = "with_silhouette_gradients"
    clip, faces = checked_triangles(where, clip, faces)
    checks.integer(where, "face", face, ("B", "H", "W"))
    checks.index_range_on_cpu(where, "face", face, faces.shape[1], lowest=-1)
    checks.shape(where, "clip", clip, (face.shape[0], "V", 4), (1, "V", 4))
    checks.shape(where, "faces", faces, (face.shape[0], "F", 3), (1, "F", 3))
    for image in images:
        checks.floating(where, "each image", image, (*face.shape, "C"), face.shape)
    if in_front is not None:
        in_front = checks.geometry(where, "in_front", in_front, face.shape).detach()
    if not (torch.is_grad_enabled() and clip.requires_grad):
        return list(images)
    return list(_silhouettes(Options(), clip, faces, face, in_front, *images))


def portable(
    options: Options,
    clip: Tensor,
    faces: Tensor,
    face: Tensor,
    in_front: Tensor | None,
    *images: Tensor,
    positions: Tensor | None = None,  # [B·H·W, 3]
) -> list[Tensor]:
    """If there are `positions`, they get the gradient of each fragment's column, row and z/w."""
    pairs = differing_pairs(face, skip_last=options.drtk)

    def boundary_shift(part: slice, clip: Tensor, positions: Tensor | None) -> Tensor:
        """Zeros that have the gradient of each boundary's way towards the other pixel."""
        own, other, step = take(pairs, part)
        a, b, c, pixel = triangles_at(clip, faces, face, own, own)
        with torch.no_grad():
            alone = face.take(other) < 0
            triangle = boundaries.facet(a, b, c, pixel)
            beside = boundaries.facet(
                *triangles_at(clip, faces, face, own.where(alone, other), own)
            )
            motion = torch.stack(
                boundaries.boundary_motion(triangle, beside, alone, step, pixel, *options), 1
            )
            if in_front is not None:
                peeled = boundaries.peeled_at_neighbour(
                    triangle.depth.value, in_front.take(own), in_front.take(other)
                )
                motion[peeled] = 0
            weights = barycentric.barycentrics(a, b, c, pixel)
        if positions is None:
            position = torch.stack(boundaries.fragment_position(a, b, c, *weights, pixel), 1)
        else:
            position = take(positions, own)
        shift = (motion * position).sum(1)
        return shift - shift.detach()

    parts = even_slices(len(pairs.own), chunk_size(clip))
    shift = map_chunks(boundary_shift, parts, clip, positions)
    results = []
    for image in images:
        rows = image.reshape(face.numel(), math.prod(image.shape[3:]))
        jump = (take(rows, pairs.own) - take(rows, pairs.other)).detach().nan_to_num(0, 0, 0)
        change = (0.5 * shift[:, None] * jump).to(image.dtype).repeat(2, 1)
        if change.requires_grad:
            change.register_hook(lambda grad: grad if grad is None else grad.nan_to_num(0, 0, 0))
        results.append(
            rows.index_add(0, torch.cat([pairs.own, pairs.other]), change).view_as(image)
        )
    return results


_silhouettes = Op("silhouette_gradients", Options, portable, f"{__name__}_kernels")
