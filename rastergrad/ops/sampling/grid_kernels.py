"""Grid sampling on CUDA: a gather, its derivative by the grid, and its transpose."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from rastergrad.ops.core import checks
from rastergrad.ops.core.launch import Pointer, blocks, kernel
from rastergrad.ops.core.op import Tensors
from rastergrad.ops.core.scatter import launch_scatter, scatter_add
from rastergrad.ops.sampling.filter_kernels import support
from rastergrad.ops.sampling.grid import Options
from rastergrad.ops.sampling.grid_tap_kernels import (
    block_of_points,
    locate_points,
    slots,
    taps,
)
from rastergrad.ops.sampling.layout_kernels import Layout, addresses, load_channels, rearranged
from rastergrad.ops.sampling.sampler import SUPPORT

# Packing planes into rows is repaid once each texel is read this often.
PACKING_READS = 6
GATHER_WARPS, GATHER_COLUMNS, PLANAR_POINTS = 4, 16, 256
SCATTER_WARPS, SCATTER_ROWS = 2, 8


class Block(NamedTuple):
    """A program's share of the result: `points` in rows of `columns`, `steps` times downwards."""

    points: int
    columns: int
    steps: int
    lanes: int  # channels at once


class _Call:
    """The sizes of one call, and the launch arguments that follow from them."""

    def __init__(self, options: Options, input: Tensor, grid: Tensor) -> None:
        self.sampler, self.input, self.grid = options.sampler, input, grid
        channels = input.shape[-1 if options.channels_last else 1]
        self.layout = Layout(channels, channels if options.channels_last else 0)
        self.sides = input.shape[1:-1] if options.channels_last else input.shape[2:]
        self.batch = checks.batch("grid_sample", input=input, grid=grid)
        self.texels, self.points = math.prod(self.sides), math.prod(grid.shape[1:-1])

    def arguments(self, block: Block, warps: int) -> tuple[int, tuple[int, ...], dict[str, Any]]:
        """The programs, scalars and constants."""
        width, rows = self.grid.shape[-2], block.points // block.columns * block.steps
        if width < block.columns or self.points < rows * width:
            width = block.columns  # a list of points, which is folded to fill the blocks
        programs = self.batch * blocks(width, block.columns) * blocks(self.points, rows * width)
        shared = int(self.input.shape[0] == 1), int(self.grid.shape[0] == 1)
        scalars = *(1, *self.sides)[-3:], self.points, width, *shared
        constants = {"SAMPLER": self.sampler, "AXES": len(self.sides), "RESULT": self.layout}
        return programs, scalars, {**constants, "BLOCK": block, "num_warps": warps}

    def gather(self, result: Tensor, upstream: Tensor | None) -> None:
        texels, layout = self.input, self.layout
        reads = self.batch * self.points * SUPPORT[self.sampler.filter] ** len(self.sides)
        often = reads >= PACKING_READS * self.texels * texels.shape[0]
        if often and layout.row == 0 and layout.channels > 1:
            layout = layout.padded()
            texels = rearranged(texels, self.texels, self.layout, layout, texels.dtype)
        points = PLANAR_POINTS
        if layout.row:
            points = _one_vector_each(GATHER_WARPS, layout.lanes() * texels.element_size())
        block = Block(points, min(points, GATHER_COLUMNS), 1, layout.lanes())
        programs, scalars, constants = self.arguments(block, GATHER_WARPS)
        _gather(programs, result, upstream, texels, self.grid, *scalars, INPUT=layout, **constants)

    def scatter(self, upstream: Tensor) -> Tensor:
        """The input's gradient. It is summed in rows, where one atomic serves four channels."""
        layout = self.layout.padded()
        points = _one_vector_each(SCATTER_WARPS, layout.lanes() * 4)
        block = Block(points, points, SCATTER_ROWS, layout.lanes())
        programs, scalars, constants = self.arguments(block, SCATTER_WARPS)
        like = upstream.new_empty(()).expand(self.input.shape[0], self.texels * layout.row)
        (sums,) = launch_scatter(
            _scatter, programs, [like], upstream, self.grid, *scalars, INPUT=layout, **constants
        )
        assert sums is not None
        if layout != self.layout and layout.row > 1:
            sums = rearranged(sums, self.texels, layout, self.layout, self.input.dtype)
        return sums.view(self.input.shape).to(self.input.dtype)


def _one_vector_each(warps: int, row_bytes: int) -> int:
    """How many rows give each thread 16 bytes. With more, Triton shuffles every tap's address."""
    return 32 * warps // blocks(row_bytes, 16)


def forward(options: Options, input: Tensor, grid: Tensor) -> Tensors:
    call, shape = _Call(options, input, grid), list(grid.shape[1:-1])
    shape.insert(len(shape) if options.channels_last else 0, call.layout.channels)
    sampled = input.new_empty(call.batch, *shape)
    call.gather(sampled, None)
    return (sampled,)


def backward(
    options: Options,
    needed: Sequence[bool],
    inputs: Sequence[Tensor],
    kept: Tensors,
    grads: Sequence[Tensor],
) -> Tensors:
    input, grid = inputs
    call, grad_grid = _Call(options, input, grid), None
    if needed[1] and options.sampler.filter == "nearest":
        grad_grid = grid.new_zeros(grid.shape)
    elif needed[1]:
        grad_grid = grid.new_empty(call.batch, *grid.shape[1:])
        call.gather(grad_grid, grads[0])
        grad_grid = grad_grid.sum_to_size(grid.shape)
    return call.scatter(grads[0]) if needed[0] else None, grad_grid


@kernel
def _gather(
    result: Pointer,  # the samples or, given their gradient `upstream`, the grid's gradient
    upstream: Pointer,
    input: Pointer,
    grid: Pointer,
    depth: tl.int32,
    height: tl.int32,
    width: tl.int32,
    points: tl.int64,
    points_per_row: tl.int32,
    input_is_shared: tl.int32,
    grid_is_shared: tl.int32,
    INPUT: tl.constexpr,
    SAMPLER: tl.constexpr,
    AXES: tl.constexpr,
    RESULT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    view, point, inside = block_of_points(points, points_per_row, BLOCK)
    inside &= point < points
    extents, texels = (width, height, depth), depth * height * width
    grid += tl.where(grid_is_shared != 0, 0, view) * points * AXES
    input_view = tl.where(input_is_shared != 0, 0, view)
    place = locate_points(grid, point, inside, extents, SAMPLER, AXES)
    texel, exists, weight, slopes = taps(place, inside, extents, SAMPLER, AXES)
    # Each tap's texel dotted with `upstream`.
    products = ()
    for _ in tl.static_range(len(texel)):
        products += (tl.zeros([BLOCK.points], tl.float32),)

    for first in range(0, RESULT.channels, BLOCK.lanes):
        channel = first + tl.arange(0, BLOCK.lanes)
        if upstream is None:
            sample = tl.zeros([BLOCK.points, BLOCK.lanes], tl.float32)
            for k in tl.static_range(len(texel)):
                value = load_channels(
                    input, input_view, texels, texel[k], channel, exists[k], INPUT
                )
                sample += weight[k][:, None] * value
            offsets, stored = addresses(view, points, point, channel, RESULT)
            tl.store(result + offsets, sample, inside[:, None] & stored)
        else:
            grad, sums = load_channels(upstream, view, points, point, channel, inside, RESULT), ()
            for k in tl.static_range(len(texel)):
                value = load_channels(
                    input, input_view, texels, texel[k], channel, exists[k], INPUT
                )
                sums += (products[k] + tl.sum(value * grad, 1),)
            products = sums

    if upstream is not None:
        rates = place.x.rate, place.y.rate, place.z.rate
        for axis in tl.static_range(AXES):
            slope = tl.zeros([BLOCK.points], tl.float32)
            for k in tl.static_range(len(texel)):
                slope += products[k] * slopes[k][axis]
            offset = (view * points + point) * AXES + axis
            tl.store(result + offset, slope * rates[axis], inside)


@kernel
def _scatter(
    grad_input: Pointer,
    upstream: Pointer,
    grid: Pointer,
    depth: tl.int32,
    height: tl.int32,
    width: tl.int32,
    points: tl.int64,
    points_per_row: tl.int32,
    input_is_shared: tl.int32,
    grid_is_shared: tl.int32,
    INPUT: tl.constexpr,
    SAMPLER: tl.constexpr,
    AXES: tl.constexpr,
    RESULT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each lane walks down the grid, and holds a slot's sum back while it stays on one texel."""
    view, top, in_row = block_of_points(points, points_per_row, BLOCK)
    extents, texels = (width, height, depth), depth * height * width
    grid += tl.where(grid_is_shared != 0, 0, view) * points * AXES
    input_view = tl.where(input_is_shared != 0, 0, view)
    side: tl.constexpr = support(SAMPLER.filter)
    for first in range(0, RESULT.channels, BLOCK.lanes):
        channel = first + tl.arange(0, BLOCK.lanes)
        for layer in range(side if AXES == 3 else 1):
            held, sums = (), ()
            for _ in tl.static_range(side * side):
                held += (tl.full([BLOCK.points], -1, tl.int32),)
                sums += (tl.zeros([BLOCK.points, BLOCK.lanes], tl.float32),)
            # The step after the last has no points, and so releases every slot.
            for step in range(BLOCK.steps + 1):
                point = top + step * points_per_row
                inside = in_row & (point < points) & (step < BLOCK.steps)
                grad = load_channels(upstream, view, points, point, channel, inside, RESULT)
                place = locate_points(grid, point, inside, extents, SAMPLER, AXES)
                texel, weight = slots(place, layer, inside, extents, SAMPLER, AXES)
                next_sums = ()
                for k in tl.static_range(side * side):
                    stays = texel[k] == held[k]
                    offsets, stored = addresses(input_view, texels, held[k], channel, INPUT)
                    leaves = (~stays & (held[k] >= 0))[:, None]
                    scatter_add(grad_input, offsets, sums[k], leaves & stored)
                    kept = tl.where(stays[:, None], sums[k], 0.0)
                    next_sums += (kept + weight[k][:, None] * grad,)
                held, sums = texel, next_sums
