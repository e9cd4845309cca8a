"""Grid sampling on CUDA: a kernel each way, and the shapes of their work."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from rastergrad.ops import checks
from rastergrad.ops.blocks.scatter import launch_scatter
from rastergrad.ops.runtime.launch import Pointer, blocks, kernel
from rastergrad.ops.runtime.op import Tensors
from rastergrad.ops.sampling.grid import MAX_TEXELS, Options
from rastergrad.ops.sampling.grid_filter_kernels import gather, scatter
from rastergrad.ops.sampling.grid_tap_kernels import patch_of
from rastergrad.ops.sampling.layout_kernels import Layout, rearranged
from rastergrad.ops.sampling.sampler import SUPPORT

# Packing planes into rows is repaid once each texel is read this often.
PACKING_READS = 6
SUMMING_READS = 1
# How many planes are loaded before the first is used.
PLANES_AHEAD = 8
FORWARD_WARPS, FORWARD_COLUMNS = 4, 16
BACKWARD_WARPS, BACKWARD_ROWS = 4, 8


class Pass(NamedTuple):
    """An array like the input, and how much of it a program reads or writes at once."""

    channels: int
    row: int  # with `channels`, its `Layout`
    points: int
    lanes: int  # channels side by side
    groups: int  # sets of `lanes` channels


def _pass_over(layout: Layout, itemsize: int, warps: int) -> Pass:
    """Each thread gets one vector of a row. With more, Triton shuffles every tap's address."""
    points = 32 * warps // blocks(layout.lanes() * itemsize, 16)
    groups = 1 if layout.row else min(max(layout.channels, 1), PLANES_AHEAD)
    return Pass(*layout, points, layout.lanes(), groups)


class _Call:
    """The sizes of one call, and the launch arguments that follow from them."""

    def __init__(self, options: Options, input: Tensor, grid: Tensor) -> None:
        self.sampler, self.input, self.grid = options.sampler, input, grid
        channels = input.shape[-1 if options.channels_last else 1]
        self.layout = Layout(channels, channels if options.channels_last else 0)
        self.sides = input.shape[1:-1] if options.channels_last else input.shape[2:]
        self.batch = checks.batch("grid_sample", input=input, grid=grid)
        self.texels, self.points = math.prod(self.sides), math.prod(grid.shape[1:-1])
        reads = self.batch * self.points * SUPPORT[self.sampler.filter] ** len(self.sides)
        self.reads, self.all_texels = reads, self.texels * input.shape[0]

    def layout_of_sums(self) -> Layout:
        """In rows one atomic serves four channels, which repays turning them back into planes."""
        if self.layout.row == 0 and self.reads <= SUMMING_READS * self.all_texels:
            return self.layout
        return self.layout.padded()

    def readable(self, warps: int) -> tuple[Tensor, Pass]:
        """The input, packed into rows where that pays, and how to read it."""
        input, layout = self.input, self.layout
        often = self.reads >= PACKING_READS * self.all_texels
        if often and layout.row == 0 and layout.channels > 1:
            layout = layout.padded()
            input = rearranged(input, self.texels, self.layout, layout, input.dtype)
        return input, _pass_over(layout, input.element_size(), warps)

    def arguments(self, rows: int, columns: int) -> tuple[int, tuple[int, ...], dict[str, Any]]:
        """The programs, scalars and constants for patches of `rows` × `columns` points."""
        width = self.grid.shape[-2]
        if not columns < 2 * width <= MAX_TEXELS or self.points < rows * width:
            width = columns  # a list of points, which is folded to fill the patches
        programs = self.batch * blocks(width, columns) * blocks(self.points, rows * width)
        shared = int(self.input.shape[0] == 1), int(self.grid.shape[0] == 1)
        scalars = *(1, *self.sides)[-3:], self.points, width, *shared
        constants = {"SAMPLER": self.sampler, "AXES": len(self.sides), "RESULT": self.layout}
        return programs, scalars, {**constants, "ROWS": rows, "COLUMNS": columns}


def forward(options: Options, input: Tensor, grid: Tensor) -> Tensors:
    call, shape = _Call(options, input, grid), list(grid.shape[1:-1])
    shape.insert(len(shape) if options.channels_last else 0, call.layout.channels)
    sampled = input.new_empty(call.batch, *shape)
    texels, read = call.readable(FORWARD_WARPS)
    columns = min(read.points, FORWARD_COLUMNS)
    programs, scalars, constants = call.arguments(read.points // columns, columns)
    _sample(
        programs, sampled, texels, grid, *scalars, READ=read, num_warps=FORWARD_WARPS, **constants
    )
    return (sampled,)


def backward(
    options: Options,
    needed: Sequence[bool],
    inputs: Sequence[Tensor],
    kept: Tensors,
    grads: Sequence[Tensor],
) -> Tensors:
    input, grid = inputs
    if needed[1] and options.sampler.filter == "nearest":
        grad_input = backward(options, (True, False), inputs, kept, grads)[0] if needed[0] else None
        return grad_input, grid.new_zeros(grid.shape)
    call = _Call(options, input, grid)
    summed = call.layout_of_sums()
    like = grid.new_empty(()).expand(input.shape[0], call.texels * (summed.row or summed.channels))
    write = _pass_over(summed, 4, BACKWARD_WARPS)
    texels, read = call.readable(BACKWARD_WARPS) if needed[1] else (None, write)
    grad_grid = grid.new_empty(call.batch, *grid.shape[1:]) if needed[1] else None
    # A lane that walks down several rows saves atomics only where points share texels.
    walks = needed[0] and call.reads > call.all_texels
    rows = max(read.points // write.points, BACKWARD_ROWS if walks else 1)
    programs, scalars, constants = call.arguments(rows, write.points)
    (sums,) = launch_scatter(
        _sample_backward,
        programs,
        [like if needed[0] else None],
        *(grad_grid, grads[0], texels, grid, *scalars),
        READ=read,
        WRITE=write,
        num_warps=BACKWARD_WARPS,
        **constants,
    )
    if sums is not None and summed != call.layout and summed.row > 1:
        sums = rearranged(sums, call.texels, summed, call.layout, input.dtype)
    return (
        None if sums is None else sums.view(input.shape).to(input.dtype),
        None if grad_grid is None else grad_grid.sum_to_size(grid.shape),
    )


@kernel
def _sample(
    sampled: Pointer,
    input: Pointer,
    grid: Pointer,
    depth: tl.int32,
    height: tl.int32,
    width: tl.int32,
    points: tl.int64,
    points_per_row: tl.int32,
    input_is_shared: tl.int32,
    grid_is_shared: tl.int32,
    SAMPLER: tl.constexpr,
    AXES: tl.constexpr,
    RESULT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    READ: tl.constexpr,
) -> None:
    patch = patch_of(points, points_per_row, input_is_shared, grid_is_shared, ROWS, COLUMNS)
    extents = width, height, depth
    gather(sampled, None, input, grid, patch, 0, extents, SAMPLER, AXES, RESULT, COLUMNS, READ)


@kernel
def _sample_backward(
    grad_input: Pointer,
    grad_grid: Pointer,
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
    SAMPLER: tl.constexpr,
    AXES: tl.constexpr,
    RESULT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    READ: tl.constexpr,
    WRITE: tl.constexpr,
) -> None:
    """Both gradients in one kernel: loads overlap the atomics, and `upstream` is fetched once."""
    patch = patch_of(points, points_per_row, input_is_shared, grid_is_shared, ROWS, COLUMNS)
    extents = width, height, depth
    if grad_grid is not None:
        for row in range(0, ROWS, READ.points // COLUMNS):
            gather(
                grad_grid,
                upstream,
                input,
                grid,
                patch,
                row,
                extents,
                SAMPLER,
                AXES,
                RESULT,
                COLUMNS,
                READ,
            )
    if grad_input is not None:
        scatter(grad_input, upstream, grid, patch, extents, SAMPLER, AXES, RESULT, ROWS, WRITE)
