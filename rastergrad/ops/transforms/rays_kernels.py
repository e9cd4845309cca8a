"""Rays on CUDA. Cameras that need a gradient take the portable code."""

import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.row_blocks import block_programs, own_block, store_vector
from rastergrad.ops.formulas.vectors import Vector
from rastergrad.ops.runtime.definition import Tensors
from rastergrad.ops.runtime.launch import Pointer, kernel
from rastergrad.ops.transforms.lenses import Frustum
from rastergrad.ops.transforms.rays import Options
from rastergrad.ops.transforms.transform_kernels import Cameras, cameras_of, lenses, load_lens


def forward(options: Options, matrices: Tensor, focal: Tensor, center: Tensor) -> Tensors:
    batch, (height, width, perspective) = matrices.shape[0], options
    directions, steps = matrices.new_empty(batch, height, width, 3), matrices.new_empty(batch, 3, 2)
    cameras = cameras_of(matrices, focal, center, Frustum(height, width, 0.0), perspective)
    _rays(block_programs(batch, height * width), directions, steps, cameras)
    return directions, steps


@triton.jit
def _load_row(row: Pointer) -> Vector:
    return Vector(tl.load(row), tl.load(row + 1), tl.load(row + 2))


@kernel
def _rays(directions: Pointer, steps: Pointer, cameras: Cameras) -> None:
    height, width, _ = cameras.frustum
    view, index, row, exists = own_block(height * width)
    matrix = cameras.matrices + view * 16
    axes = lenses.inverse_columns(_load_row(matrix), _load_row(matrix + 4), _load_row(matrix + 8))
    lens, y, x = load_lens(cameras, view), index // width, index % width
    direction, across, down = lenses.ray(*axes, lens, y, x, cameras.perspective)
    store_vector(directions, row, direction, exists)
    if tl.min(index) == 0:
        for axis in tl.static_range(3):
            tl.store(steps + view * 6 + axis * 2, across[axis])
            tl.store(steps + view * 6 + axis * 2 + 1, down[axis])
