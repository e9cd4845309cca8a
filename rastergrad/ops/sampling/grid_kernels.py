"""Grid sampling on CUDA: a kernel each way, and the shapes of their work."""

import math
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from rastergrad.ops import checks
from rastergrad.ops.blocks.scatter import launch_scatter
from rastergrad.ops.runtime.definition import Backward, Tensors
from rastergrad.ops.runtime.launch import Pointer, blocks, kernel
from rastergrad.ops.sampling.grid import MAX_TEXELS, Options
from rastergrad.ops.sampling.grid_filter_kernels import gather, gather_vjp, scatter
from rastergrad.ops.sampling.grid_tap_kernels import Grid, locate_points, own_patch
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


class _Sizes:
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

    def in_patches(self, rows: int, columns: int, warps: int) -> Grid:
        width = self.grid.shape[-2]
        if not columns < 2 * width <= MAX_TEXELS or self.points < rows * width:
            width = columns  # a list of points, which is folded to fill the patches
        programs = self.batch * blocks(width, columns) * blocks(self.points, rows * width)
        depth, height, input_width = (1, *self.sides)[-3:]
        points = self.grid, self.points, width, int(self.grid.shape[0] == 1)
        input = int(self.input.shape[0] == 1), depth, height, input_width, len(self.sides)
        return Grid(programs, warps, rows, columns, *points, *input, self.sampler, self.layout)


def forward(options: Options, input: Tensor, grid: Tensor) -> Tensors:
    sizes, shape = _Sizes(options, input, grid), list(grid.shape[1:-1])
    shape.insert(len(shape) if options.channels_last else 0, sizes.layout.channels)
    sampled = input.new_empty(sizes.batch, *shape)
    texels, read = sizes.readable(FORWARD_WARPS)
    columns = min(read.points, FORWARD_COLUMNS)
    _sample(sizes.in_patches(read.points // columns, columns, FORWARD_WARPS), sampled, texels, read)
    return (sampled,)


def backward(options: Options, call: Backward) -> Tensors:
    (input, grid), (input_needed, grid_needed) = call.inputs, call.needed
    if grid_needed and options.sampler.filter == "nearest":
        alone = call._replace(needed=(True, False))
        return backward(options, alone)[0] if input_needed else None, grid.new_zeros(grid.shape)
    sizes = _Sizes(options, input, grid)
    summed = sizes.layout_of_sums()
    like = grid.new_empty(()).expand(input.shape[0], sizes.texels * (summed.row or summed.channels))
    write = _pass_over(summed, 4, BACKWARD_WARPS)
    texels, read = sizes.readable(BACKWARD_WARPS) if grid_needed else (None, write)
    grad_grid = grid.new_empty(sizes.batch, *grid.shape[1:]) if grid_needed else None
    # A lane that walks down several rows saves atomics only where points share texels.
    walks = input_needed and sizes.reads > sizes.all_texels
    rows = max(read.points // write.points, BACKWARD_ROWS if walks else 1)
    patches = sizes.in_patches(rows, write.points, BACKWARD_WARPS)
    arguments = grad_grid, call.grads[0], texels, read, write
    (sums,) = launch_scatter(
        _sample_backward, patches, [like if input_needed else None], *arguments
    )
    if sums is not None and summed != sizes.layout and summed.row > 1:
        sums = rearranged(sums, sizes.texels, summed, sizes.layout, input.dtype)
    grad_input = None if sums is None else sums.view(input.shape).to(input.dtype)
    return grad_input, None if grad_grid is None else grad_grid.sum_to_size(grid.shape)


@kernel
def _sample(grid: Grid, sampled: Pointer, input: Pointer, READ: tl.constexpr) -> None:
    gather(grid, own_patch(grid), sampled, input, READ)


@kernel
def _sample_backward(
    grid: Grid,
    grad_input: Pointer,
    grad_grid: Pointer,
    upstream: Pointer,
    input: Pointer,
    READ: tl.constexpr,
    WRITE: tl.constexpr,
) -> None:
    """Both gradients in one kernel: loads overlap the atomics, and `upstream` is fetched once."""
    patch = own_patch(grid)
    if grad_grid is not None:
        for row in range(0, grid.rows, READ.points // grid.columns):
            at = locate_points(grid, patch, row, READ.points)
            gather_vjp(grid, patch, at, grad_grid, upstream, input, READ)
    if grad_input is not None:
        scatter(grid, patch, grad_input, upstream, WRITE)
