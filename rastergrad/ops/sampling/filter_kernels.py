"""The sampler core on CUDA: Triton functions that read a footprint, and that go back through it."""

from typing import NamedTuple

import triton
import triton.language as tl

from rastergrad.ops.core.binder import for_triton
from rastergrad.ops.core.launch import Pointer
from rastergrad.ops.core.scatter import scatter_add
from rastergrad.ops.core.tiles import lanes_for, load_rows, row_offsets
from rastergrad.ops.core.varying import Varying
from rastergrad.ops.sampling import filters as filter_formulas
from rastergrad.ops.sampling import footprints as footprint_formulas
from rastergrad.ops.sampling.filters import Position
from rastergrad.ops.sampling.footprints import Extent, Footprint
from rastergrad.ops.sampling.pyramid_kernels import Level, load_level
from rastergrad.ops.sampling.sampler import SUPPORT

filters, footprints = for_triton(filter_formulas), for_triton(footprint_formulas)


@triton.constexpr_function
def _support(filter: str) -> int:
    return SUPPORT[filter]


class Mipmaps(NamedTuple):
    """Where a view's levels lie in a packed pyramid, or in its gradient."""

    table: Pointer
    first_texel: tl.tensor  # int64
    last_level: tl.tensor


class Query(NamedTuple):
    """Each lane's lookup."""

    u: tl.tensor
    v: tl.tensor
    footprint: Footprint
    active: tl.tensor


@triton.jit
def _extent(mipmaps: Mipmaps) -> Extent:
    finest = load_level(mipmaps.table, 0)
    return Extent(
        finest.height.to(tl.float32), finest.width.to(tl.float32), mipmaps.last_level.to(tl.float32)
    )


@triton.jit
def make_query(
    mipmaps: Mipmaps,
    u: Varying,
    v: Varying,
    bias: tl.tensor,
    active: tl.tensor,
    SAMPLER: tl.constexpr,
) -> Query:
    footprint = footprints.footprint(u, v, bias, _extent(mipmaps), SAMPLER)
    return Query(footprints.finite(u.value), footprints.finite(v.value), footprint, active)


@triton.jit
def _level(
    mipmaps: Mipmaps, query: Query, COARSER: tl.constexpr, SAMPLER: tl.constexpr
) -> tuple[Level, tl.tensor]:
    """One of the two levels that a lookup blends, and its share."""
    last = mipmaps.last_level
    finer, share = footprints.blend_levels(query.footprint.level, last.to(tl.float32), SAMPLER)
    level = load_level(mipmaps.table, tl.minimum(finer + COARSER, last))
    level = Level(mipmaps.first_texel + level.first, level.height, level.width)
    return level, share if COARSER else 1 - share


@triton.jit
def _most_taps(query: Query, live: tl.tensor, SAMPLER: tl.constexpr) -> tl.tensor:
    if SAMPLER.anisotropy == 1:
        return 1
    else:
        return tl.max(tl.where(live, tl.ceil(query.footprint.taps), 0.0).to(tl.int32))


class Tap(NamedTuple):
    x: Position
    y: Position
    distance: tl.tensor
    weight: tl.tensor  # 0 past the lane's last tap


@triton.jit
def _tap(query: Query, level: Level, index: tl.tensor, SAMPLER: tl.constexpr) -> Tap:
    u, v, footprint = query.u, query.v, query.footprint
    distance, weight = tl.zeros_like(u), query.active.to(tl.float32)
    if SAMPLER.anisotropy > 1:
        distance, weight = footprints.tap(index, footprint.taps)
        weight = tl.where(query.active & (index < footprint.taps), weight, 0.0)
        u, v = u + distance * footprint.step_u, v + distance * footprint.step_v
    x = filters.locate(u, level.width, SAMPLER.wrap_u, SAMPLER)
    return Tap(x, filters.locate(v, level.height, SAMPLER.wrap_v, SAMPLER), distance, weight)


@triton.jit
def _texel(
    level: Level, row: tl.tensor, column: tl.tensor, weight: tl.tensor, SAMPLER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A texel's place in the pyramid and its weight, under the wrap rules."""
    weight = filters.wrap_weight(weight, row, level.height, SAMPLER.wrap_v)
    weight = filters.wrap_weight(weight, column, level.width, SAMPLER.wrap_u)
    row = filters.wrap_index(row, level.height, SAMPLER.wrap_v, SAMPLER)
    column = filters.wrap_index(column, level.width, SAMPLER.wrap_u, SAMPLER)
    return level.first + (row * level.width + column), weight


@triton.jit
def _visit(
    texels: Pointer,
    color: tl.tensor,
    level: Level,
    row: tl.tensor,
    column: tl.tensor,
    weight: tl.tensor,
    SCATTER: tl.constexpr,
    SAMPLER: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    """Add the weighted texel to `color`, or the weighted `color` to the texel."""
    texel, weight = _texel(level, row, column, weight, SAMPLER)
    if SCATTER:
        offsets, mask = row_offsets(texel, weight != 0, PADDED)
        scatter_add(texels, offsets, weight[:, None] * color, mask)
    else:
        color += weight[:, None] * load_rows(texels, texel, weight != 0, PADDED)
    return color


@triton.jit
def _visit_taps(
    texels: Pointer,
    color: tl.tensor,
    query: Query,
    level: Level,
    share: tl.tensor,
    SCATTER: tl.constexpr,
    SAMPLER: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    for index in range(_most_taps(query, query.active & (share > 0), SAMPLER)):
        tap = _tap(query, level, index, SAMPLER)
        for i in tl.static_range(_support(SAMPLER.filter)):
            row_weight = share * tap.weight * filters.texel_weight(i, tap.y.fraction, SAMPLER)
            for j in tl.static_range(_support(SAMPLER.filter)):
                weight = row_weight * filters.texel_weight(j, tap.x.fraction, SAMPLER)
                row, column = tap.y.first + i, tap.x.first + j
                color = _visit(texels, color, level, row, column, weight, SCATTER, SAMPLER, PADDED)
    return color


@triton.jit
def _cell_weights(tap: Tap, share: tl.tensor, SAMPLER: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A bilinear tap's four weights, row by row."""
    top = share * tap.weight * filters.texel_weight(0, tap.y.fraction, SAMPLER)
    bottom = share * tap.weight * filters.texel_weight(1, tap.y.fraction, SAMPLER)
    left = filters.texel_weight(0, tap.x.fraction, SAMPLER)
    right = filters.texel_weight(1, tap.x.fraction, SAMPLER)
    return top * left, top * right, bottom * left, bottom * right


@triton.jit
def _stays(k: tl.constexpr, move: tl.tensor) -> tl.tensor:
    """Whether row or column k of a 2×2 cell is still in the cell after it moves."""
    return (move == k) | (move == k - 1)


@triton.jit
def _slide(first: tl.tensor, second: tl.tensor, move: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two neighbouring weights, as seen from a cell that has moved."""
    return (
        tl.where(move == 0, first, tl.where(move == 1, second, 0.0)),
        tl.where(move == 0, second, tl.where(move == -1, first, 0.0)),
    )


@triton.jit
def _visit_merged_taps(
    texels: Pointer,
    color: tl.tensor,
    query: Query,
    level: Level,
    share: tl.tensor,
    SCATTER: tl.constexpr,
    SAMPLER: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    """`_visit_taps` for bilinear taps, which overlap: each texel is visited once, not once a tap.

    The weights of the current 2×2 cell are held back until the next tap leaves their texel.
    """
    tap = _tap(query, level, 0, SAMPLER)
    row, column, held = tap.y.first, tap.x.first, _cell_weights(tap, share, SAMPLER)
    for index in range(_most_taps(query, query.active & (share > 0), SAMPLER)):
        tap = _tap(query, level, index + 1, SAMPLER)
        down, right = tl.where(tap.weight > 0, tap.y.first - row, 2), tap.x.first - column
        for i in tl.static_range(2):
            for j in tl.static_range(2):
                weight = tl.where(_stays(i, down) & _stays(j, right), 0.0, held[2 * i + j])
                color = _visit(
                    texels, color, level, row + i, column + j, weight, SCATTER, SAMPLER, PADDED
                )
        top, bottom = _slide(held[0], held[1], right), _slide(held[2], held[3], right)
        west, east = _slide(top[0], bottom[0], down), _slide(top[1], bottom[1], down)
        new = _cell_weights(tap, share, SAMPLER)
        held = west[0] + new[0], east[0] + new[1], west[1] + new[2], east[1] + new[3]
        row, column = tap.y.first, tap.x.first
    return color


@triton.jit
def _visit_footprint(
    texels: Pointer,
    color: tl.tensor,
    mipmaps: Mipmaps,
    query: Query,
    SCATTER: tl.constexpr,
    SAMPLER: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    for coarser in tl.static_range(2 if SAMPLER.blend_levels else 1):
        level, share = _level(mipmaps, query, coarser, SAMPLER)
        if (
            SAMPLER.filter == "bilinear"
            and SAMPLER.anisotropy > 1
            and (not SAMPLER.all_taps or SAMPLER.footprint == "screen")
        ):
            color = _visit_merged_taps(texels, color, query, level, share, SCATTER, SAMPLER, PADDED)
        else:
            color = _visit_taps(texels, color, query, level, share, SCATTER, SAMPLER, PADDED)
    return color


@triton.jit
def gather(
    texels: Pointer, mipmaps: Mipmaps, query: Query, SAMPLER: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    """The filtered colour [N, C]; 0 in lanes that are not active."""
    color = tl.zeros([query.u.shape[0], lanes_for(PADDED)], tl.float32)
    return _visit_footprint(texels, color, mipmaps, query, False, SAMPLER, PADDED)


@triton.jit
def scatter(
    grad_texels: Pointer,
    mipmaps: Mipmaps,
    query: Query,
    grad: tl.tensor,
    SAMPLER: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """The transpose of `gather`. Lanes whose gradient is zero make no atomics."""
    active = query.active & (tl.max((grad != 0).to(tl.int32), 1) != 0)
    query = Query(query.u, query.v, query.footprint, active)
    _visit_footprint(grad_texels, grad, mipmaps, query, True, SAMPLER, PADDED)


@triton.jit
def _tap_vjp(
    texels: Pointer,
    level: Level,
    tap: Tap,
    live: tl.tensor,
    grad: tl.tensor,
    SAMPLER: tl.constexpr,
    PADDED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One tap's colour dotted with `grad`, and the derivatives of that by u and v."""
    zero = tl.zeros(live.shape, tl.float32)
    value, by_x, by_y = zero, zero, zero
    for i in tl.static_range(_support(SAMPLER.filter)):
        row_value, row_by_x = zero, zero
        for j in tl.static_range(_support(SAMPLER.filter)):
            texel, exists = _texel(level, tap.y.first + i, tap.x.first + j, tap.weight, SAMPLER)
            dotted = tl.sum(grad * load_rows(texels, texel, live & (exists != 0), PADDED), 1)
            row_value += dotted * filters.texel_weight(j, tap.x.fraction, SAMPLER)
            row_by_x += dotted * filters.texel_slope(j, tap.x.fraction, SAMPLER)
        value += row_value * filters.texel_weight(i, tap.y.fraction, SAMPLER)
        by_x += row_by_x * filters.texel_weight(i, tap.y.fraction, SAMPLER)
        by_y += row_value * filters.texel_slope(i, tap.y.fraction, SAMPLER)
    return value, by_x * tap.x.rate, by_y * tap.y.rate


@triton.jit
def query_vjp(
    texels: Pointer,
    mipmaps: Mipmaps,
    u: Varying,
    v: Varying,
    query: Query,
    grad: tl.tensor,
    SAMPLER: tl.constexpr,
    PADDED: tl.constexpr,
) -> tuple[Varying, Varying, tl.tensor]:
    """The gradients of u, v and the bias, through `make_query` and `gather`."""
    footprint, extent, zero = query.footprint, _extent(mipmaps), tl.zeros_like(query.u)
    grad_u, grad_v, grad_level, grad_taps, grad_step_u, grad_step_v = (
        zero,
        zero,
        zero,
        zero,
        zero,
        zero,
    )
    blended = footprints.between_levels(footprint.level, extent.last_level)
    for coarser in tl.static_range(2 if SAMPLER.blend_levels else 1):
        level, share = _level(mipmaps, query, coarser, SAMPLER)
        live = query.active & blended if coarser else query.active
        for index in range(_most_taps(query, live, SAMPLER)):
            tap = _tap(query, level, index, SAMPLER)
            value, by_u, by_v = _tap_vjp(texels, level, tap, live, grad, SAMPLER, PADDED)
            by_u, by_v = by_u * share * tap.weight, by_v * share * tap.weight
            grad_u, grad_v = grad_u + by_u, grad_v + by_v
            if SAMPLER.blend_levels:
                grad_level += tl.where(blended, (2 * coarser - 1) * tap.weight * value, 0.0)
            if SAMPLER.anisotropy > 1:
                grad_step_u += by_u * tap.distance
                grad_step_v += by_v * tap.distance
                grad_distance = by_u * footprint.step_u + by_v * footprint.step_v
                grad_taps += footprints.tap_vjp(index, footprint.taps, grad_distance, share * value)
    slopes_u, slopes_v = Varying(zero, zero, zero), Varying(zero, zero, zero)
    if SAMPLER.footprint == "ellipse":
        grad_footprint = Footprint(grad_level, grad_taps, grad_step_u, grad_step_v)
        slopes_u, slopes_v = footprints.footprint_vjp(u, v, extent, SAMPLER, grad_footprint)
    return (
        Varying(footprints.finite_vjp(u.value, grad_u), slopes_u.dx, slopes_u.dy),
        Varying(footprints.finite_vjp(v.value, grad_v), slopes_v.dx, slopes_v.dy),
        grad_level,
    )
