"""Triton functions that filter a patch of a grid: a gather, its derivative, and its transpose."""

import triton
import triton.language as tl

from rastergrad.ops.blocks.scatter import scatter_add
from rastergrad.ops.runtime.launch import Pointer
from rastergrad.ops.sampling.filter_kernels import support
from rastergrad.ops.sampling.grid_tap_kernels import Patch, locate_points, points_from, slots, taps
from rastergrad.ops.sampling.layout_kernels import addresses, load_channels


@triton.jit
def gather(
    result: Pointer,  # the samples or, given their gradient `upstream`, the grid's gradient
    upstream: Pointer,
    input: Pointer,
    grid: Pointer,
    patch: Patch,
    first_row: tl.tensor,
    extents: tl.tuple,
    SAMPLER: tl.constexpr,
    AXES: tl.constexpr,
    RESULT: tl.constexpr,
    COLUMNS: tl.constexpr,
    READ: tl.constexpr,
) -> None:
    view, input_view, texels = patch.view, patch.input_view, extents[0] * extents[1] * extents[2]
    point, inside = points_from(patch, first_row, READ.points, COLUMNS)
    place = locate_points(grid, patch, point, inside, extents, SAMPLER, AXES)
    texel, exists, weight, slopes = taps(place, inside, extents, SAMPLER, AXES)
    dotted: tl.tuple = ()  # each tap's texel with `upstream`
    for _ in tl.static_range(len(texel)):
        dotted += (tl.zeros([READ.points], tl.float32),)

    for first in range(0, RESULT.channels, READ.lanes * READ.groups):
        samples: tl.tuple = ()
        for group in tl.static_range(READ.groups):
            channel = first + group * READ.lanes + tl.arange(0, READ.lanes)
            sample = tl.zeros([READ.points, READ.lanes], tl.float32)
            if upstream is not None:
                grad = load_channels(upstream, view, patch.points, point, channel, inside, RESULT)
            sums: tl.tuple = ()
            for k in tl.static_range(len(texel)):
                value = load_channels(input, input_view, texels, texel[k], channel, exists[k], READ)
                sample += weight[k][:, None] * value
                sums += (dotted[k] if upstream is None else dotted[k] + tl.sum(value * grad, 1),)
            samples += (sample,)
            dotted = sums
        # A store would hold back the loads after it.
        for group in tl.static_range(READ.groups if upstream is None else 0):
            channel = first + group * READ.lanes + tl.arange(0, READ.lanes)
            offsets, stored = addresses(view, patch.points, point, channel, RESULT)
            tl.store(result + offsets, samples[group], inside[:, None] & stored)

    if upstream is not None:
        rates = place.x.rate, place.y.rate, place.z.rate
        for axis in tl.static_range(AXES):
            slope = tl.zeros([READ.points], tl.float32)
            for k in tl.static_range(len(texel)):
                slope += dotted[k] * slopes[k][axis]
            offset = (view * patch.points + point) * AXES + axis
            tl.store(result + offset, slope * rates[axis], inside)


@triton.jit
def scatter(
    target: Pointer,
    upstream: Pointer,
    grid: Pointer,
    patch: Patch,
    extents: tl.tuple,
    SAMPLER: tl.constexpr,
    AXES: tl.constexpr,
    RESULT: tl.constexpr,
    ROWS: tl.constexpr,
    WRITE: tl.constexpr,
) -> None:
    """Each lane walks down the patch, and holds a slot's sum back while it stays on one texel."""
    view, input_view, texels = patch.view, patch.input_view, extents[0] * extents[1] * extents[2]
    side: tl.constexpr = support(SAMPLER.filter)
    for first in range(0, RESULT.channels, WRITE.lanes):
        channel = first + tl.arange(0, WRITE.lanes)
        for layer in range(side if AXES == 3 else 1):
            held: tl.tuple = ()
            sums: tl.tuple = ()
            for _ in tl.static_range(side * side):
                held += (tl.full([WRITE.points], -1, tl.int32),)
                sums += (tl.zeros([WRITE.points, WRITE.lanes], tl.float32),)
            # The row after the last has no points, and so releases every slot.
            for row in range(ROWS + 1):
                point, inside = points_from(patch, row, WRITE.points, WRITE.points)
                inside &= row < ROWS
                place = locate_points(grid, patch, point, inside, extents, SAMPLER, AXES)
                grad = load_channels(upstream, view, patch.points, point, channel, inside, RESULT)
                texel, weight = slots(place, layer, inside, extents, SAMPLER, AXES)
                next_sums: tl.tuple = ()
                for k in tl.static_range(side * side):
                    stays = (texel[k] == held[k])[:, None]
                    offsets, stored = addresses(input_view, texels, held[k], channel, WRITE)
                    scatter_add(target, offsets, sums[k], ~stays & (held[k] >= 0)[:, None] & stored)
                    next_sums += (tl.where(stays, sums[k], 0.0) + weight[k][:, None] * grad,)
                held, sums = texel, next_sums
