"""SSIM on CUDA. Each pass filters four statistics across in one kernel, and down in another."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.arrays import load_rows, stack4, store_rows, unstack4
from rastergrad.ops.blocks.row_blocks import BLOCK
from rastergrad.ops.formulas.binder import for_triton
from rastergrad.ops.images import formulas as similarity_formulas
from rastergrad.ops.images import similarity
from rastergrad.ops.images.formulas import Statistics
from rastergrad.ops.runtime.definition import Backward, NoOptions, Tensors
from rastergrad.ops.runtime.launch import Pointer, blocks, empty_like, kernel

formulas = for_triton(similarity_formulas)

REACH, WINDOW = tl.constexpr(similarity_formulas.REACH), tl.constexpr(similarity.WINDOW)


class Grid(NamedTuple):
    """A lane for each value of [B, H, W, C]."""

    programs: int
    warps: tl.constexpr
    height: int
    row: int  # its values
    channels: int


def _grid(image: Tensor) -> Grid:
    batch, height, width, channels = image.shape
    programs = batch * height * blocks(width * channels, BLOCK.value)
    return Grid(programs, 8, height, width * channels, channels)


def forward(options: NoOptions, image: Tensor, reference: Tensor) -> Tensors:
    grid, result = _grid(image), empty_like(image)
    halfway, slopes = image.new_empty(*image.shape, 4), image.new_empty(*image.shape, 4)
    _statistics_across(grid, halfway, image, reference)
    _similarity(grid, result, slopes, halfway)
    return result, slopes


def backward(options: NoOptions, call: Backward) -> Tensors:
    grid, (slopes,) = _grid(call.inputs[0]), call.kept
    halfway, found = empty_like(slopes), [empty_like(each) for each in call.wanted]
    _slopes_across(grid, halfway, slopes, call.grads[0])
    _gradients(grid, *found, halfway, *call.inputs)
    return found


@triton.jit
def _own_values(grid: Grid) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Their index, their row in the image, and their place in that row."""
    per_row = tl.cdiv(grid.row, BLOCK)
    line, place = tl.program_id(0) // per_row, tl.program_id(0) % per_row * BLOCK
    place += tl.arange(0, BLOCK)
    return line.to(tl.int64) * grid.row + place, tl.zeros_like(place) + line % grid.height, place


@triton.jit
def _beside(grid: Grid, place: tl.tensor, TAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The step to a value of the window's row, and whether it is in the image."""
    step = grid.channels * (TAP - REACH)
    return step, (place < grid.row) & (place + step >= 0) & (place + step < grid.row)


@triton.jit
def _filtered_down(grid: Grid, halfway: Pointer) -> Statistics:
    index, row, place = _own_values(grid)
    total = tl.zeros([BLOCK, 4], tl.float32)
    for tap in tl.static_range(2 * REACH + 1):
        inside = (
            (place < grid.row) & (row + (tap - REACH) >= 0) & (row + (tap - REACH) < grid.height)
        )
        total += (
            load_rows(halfway, index + tl.cast(grid.row, tl.int64) * (tap - REACH), inside, 4)
            * WINDOW[tap]
        )
    return Statistics(*unstack4(total))


@kernel
def _statistics_across(grid: Grid, halfway: Pointer, image: Pointer, reference: Pointer) -> None:
    index, _, place = _own_values(grid)
    total = tl.zeros([BLOCK, 4], tl.float32)
    for tap in tl.static_range(2 * REACH + 1):
        step, inside = _beside(grid, place, tap)
        x, y = (
            tl.load(image + index + step, inside, 0.0),
            tl.load(reference + index + step, inside, 0.0),
        )
        total += stack4(*formulas.statistics(x, y)) * WINDOW[tap]
    store_rows(halfway, index, total, place < grid.row, 4)


@kernel
def _similarity(grid: Grid, result: Pointer, slopes: Pointer, halfway: Pointer) -> None:
    index, _, place = _own_values(grid)
    means = _filtered_down(grid, halfway)
    tl.store(result + index, formulas.similarity(means), place < grid.row)
    store_rows(slopes, index, stack4(*formulas.similarity_slopes(means)), place < grid.row, 4)


@kernel
def _slopes_across(grid: Grid, halfway: Pointer, slopes: Pointer, grad: Pointer) -> None:
    index, _, place = _own_values(grid)
    total = tl.zeros([BLOCK, 4], tl.float32)
    for tap in tl.static_range(2 * REACH + 1):
        step, inside = _beside(grid, place, tap)
        weight = tl.load(grad + index + step, inside, 0.0) * WINDOW[tap]
        total += load_rows(slopes, index + step, inside, 4) * weight[:, None]
    store_rows(halfway, index, total, place < grid.row, 4)


@kernel
def _gradients(
    grid: Grid,
    grad_image: Pointer,
    grad_reference: Pointer,
    halfway: Pointer,
    image: Pointer,
    reference: Pointer,
) -> None:
    index, _, place = _own_values(grid)
    exists = place < grid.row
    x, y = tl.load(image + index, exists), tl.load(reference + index, exists)
    grad_x, grad_y = formulas.statistics_vjp(x, y, _filtered_down(grid, halfway))
    if grad_image is not None:
        tl.store(grad_image + index, grad_x, exists)
    if grad_reference is not None:
        tl.store(grad_reference + index, grad_y, exists)
