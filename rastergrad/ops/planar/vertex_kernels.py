"""Clip positions of vertices in pixels, on CUDA."""

import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.row_blocks import block_programs, load_vector, own_block
from rastergrad.ops.blocks.tiles import stack4, store_rows
from rastergrad.ops.formulas.binder import for_triton
from rastergrad.ops.planar import pixel_space as pixel_formulas
from rastergrad.ops.runtime.launch import Pointer, exact_kernel

pixel_space = for_triton(pixel_formulas)


def clip_positions(vertices: Tensor, height: int, width: int, *, for_coverage: bool) -> Tensor:
    """[B, V, 4] from [B, V, 3], by the formula `for_coverage` or else `flat`."""
    batch, count, _ = vertices.shape
    clip = vertices.new_empty(batch, count, 4)
    programs = block_programs(batch, count)
    _to_clip(programs, clip, vertices, count, height, width, FOR_COVERAGE=for_coverage)
    return clip


@exact_kernel
def _to_clip(
    clip: Pointer,
    vertices: Pointer,
    count: tl.int32,
    height: tl.int32,
    width: tl.int32,
    FOR_COVERAGE: tl.constexpr,
) -> None:
    block = own_block(count)
    vertex = load_vector(vertices, block.row, block.exists)
    if FOR_COVERAGE:
        corner = pixel_space.for_coverage(vertex, height, width)
    else:
        corner = pixel_space.flat(vertex, height, width)
    store_rows(clip, block.row, stack4(*corner), block.exists, 4)
