"""The transpose of the sampler core's `gather`: Triton functions that scatter into a pyramid.

Atomics bind this, so it makes few, and those in pairs. Texels are dealt to *slots* by their row and
column modulo the filter's support. A texel thus has the same slot in every tap and pixel that reads
it, and duplicates meet: a slot holds its weight back while taps stay on one texel, and neighbouring
pixels merge theirs. Each pixel gets two lanes, one for the even columns and one for the odd, so
that texels side by side go out in one request.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from rastergrad.ops.blocks.scatter import merge_neighbours, scatter_rows
from rastergrad.ops.blocks.tiles import Tiles
from rastergrad.ops.runtime.launch import Pointer
from rastergrad.ops.sampling.filter_kernels import (
    Mipmaps,
    Query,
    Tap,
    blended_level,
    filters,
    most_taps,
    place_tap,
    support,
    wrapped_texel,
)
from rastergrad.ops.sampling.filters import Position
from rastergrad.ops.sampling.footprints import Footprint
from rastergrad.ops.sampling.pyramid_kernels import Level
from rastergrad.ops.sampling.replica_kernels import Replicated, in_own_replica


@triton.jit
def _twice(values: tl.tensor) -> tl.tensor:
    return tl.interleave(values, values)


@triton.jit
def by_residue(
    position: Position, residue: tl.tensor, SAMPLER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Along one axis, the texel that a tap reads whose index has this residue, and its weight."""
    k = (residue - position.first) & (support(SAMPLER.filter) - 1)
    weight = filters.texel_weight(0, position.fraction, SAMPLER)
    for other in tl.static_range(1, support(SAMPLER.filter)):
        weight = tl.where(
            k == other, filters.texel_weight(other, position.fraction, SAMPLER), weight
        )
    return position.first + k, weight


@triton.jit
def _slots(
    level: Level, tap: Tap, share: tl.tensor, SAMPLER: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """This lane's half of a tap's texels, and their weights."""
    parity = tl.arange(0, share.shape[0]) % 2
    tap_weight = tl.where(parity < support(SAMPLER.filter), share * tap.weight, 0.0)
    texels: tl.tuple = ()
    weights: tl.tuple = ()
    for i in tl.static_range(support(SAMPLER.filter)):
        row, row_weight = by_residue(tap.y, i, SAMPLER)
        for j in tl.static_range(0, support(SAMPLER.filter), 2):
            column, column_weight = by_residue(tap.x, j + parity, SAMPLER)
            weight = tap_weight * row_weight * column_weight
            texel, weight = wrapped_texel(level, row, column, weight, SAMPLER)
            texels += (texel,)
            weights += (weight,)
    return texels, weights


class Target(NamedTuple):
    """The gradient of some mipmaps' texels, and the tiles whose pixels add to it."""

    sums: Pointer
    replicated: Replicated
    tiles: Tiles


@triton.jit
def _add(
    target: Target,
    mipmaps: Mipmaps,
    query: Query,
    texel: tl.tensor,
    weight: tl.tensor,
    grad: tl.tensor,
) -> None:
    texel, terms = tl.where(weight != 0, texel, -1), weight[:, None] * grad
    # Wide rows spread over the warp, which parts the pixels; a cubic takes too long to compile.
    if mipmaps.padded <= 4 and mipmaps.sampler.filter != "bicubic":
        texel, terms = merge_neighbours(texel, terms, 2)
        texel, terms = merge_neighbours(texel, terms, 16 if target.tiles.columns == 8 else 4)
    row = in_own_replica(query.first_texel + texel, target.replicated)
    scatter_rows(target.sums, row, terms, texel >= 0, mipmaps.padded)


@triton.jit
def scatter(target: Target, mipmaps: Mipmaps, query: Query, grad: tl.tensor) -> None:
    """Add `grad` [N, C], times each texel's weight, to the texels."""
    SAMPLER: tl.constexpr = mipmaps.sampler
    u, v, footprint, active, first_row, first_texel = query
    level, taps, step_u, step_v = footprint
    footprint = Footprint(_twice(level), _twice(taps), _twice(step_u), _twice(step_v))
    query = Query(_twice(u), _twice(v), footprint, _twice(active), _twice(first_row), first_texel)
    pairs = tl.broadcast_to(grad[:, None, :], [grad.shape[0], 2, grad.shape[1]])
    grad = tl.reshape(pairs, [2 * grad.shape[0], grad.shape[1]])
    for coarser in range(2 if SAMPLER.blend_levels else 1):
        mip, share = blended_level(mipmaps, query, coarser)
        count = most_taps(query, query.active & (share > 0), SAMPLER)
        if count > 0:
            texels, weights = _slots(mip, place_tap(query, mip, 0, SAMPLER), share, SAMPLER)
            for index in range(1, count):
                tap = place_tap(query, mip, index, SAMPLER)
                held: tl.tuple = ()
                next_texels, next_weights = _slots(mip, tap, share, SAMPLER)
                for k in tl.static_range(len(texels)):
                    stays = (texels[k] == next_texels[k]) & (next_weights[k] != 0)
                    leaving = tl.where(stays, 0.0, weights[k])
                    _add(target, mipmaps, query, texels[k], leaving, grad)
                    held += (next_weights[k] + tl.where(stays, weights[k], 0.0),)
                texels, weights = next_texels, held
            for k in tl.static_range(len(texels)):
                _add(target, mipmaps, query, texels[k], weights[k], grad)
