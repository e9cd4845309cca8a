"""From vertices in pixels to the face that each pixel sees, on CUDA."""

import torch
import triton.language as tl
from torch import Tensor

from rastergrad.compat.drtk import pixel_space as pixel_formulas
from rastergrad.ops.blocks.arrays import stack4, store_rows
from rastergrad.ops.blocks.row_blocks import block_programs, load_vector, own_block
from rastergrad.ops.blocks.tiles import Tiles, own_tile, tiles_over
from rastergrad.ops.formulas.binder import for_triton
from rastergrad.ops.runtime.definition import Tensors
from rastergrad.ops.runtime.launch import Pointer, exact_kernel, kernel
from rastergrad.ops.triangles.visibility import Geometry, Visibility
from rastergrad.ops.triangles.visibility_kernels import find_visible, read_visible

pixel_space = for_triton(pixel_formulas)


def forward(options: Visibility, vertices: Tensor, faces: Tensor) -> Tensors:
    clip = clip_positions(vertices, options.height, options.width, for_coverage=True)
    keys = find_visible(options, Geometry(clip, faces))
    face = clip.new_empty(options.shape, dtype=torch.int32)
    _read_faces(tiles_over(options.shape, per_lane=4), face, keys)
    return (face,)


def clip_positions(vertices: Tensor, height: int, width: int, *, for_coverage: bool) -> Tensor:
    """[B, V, 4] from [B, V, 3], by the formula `for_coverage` or else `flat`."""
    batch, count, _ = vertices.shape
    clip = vertices.new_empty(batch, count, 4)
    _to_clip(block_programs(batch, count), clip, vertices, count, height, width, for_coverage)
    return clip


@exact_kernel
def _to_clip(
    clip: Pointer,
    vertices: Pointer,
    count: int,
    height: int,
    width: int,
    FOR_COVERAGE: tl.constexpr,
) -> None:
    block = own_block(count)
    vertex = load_vector(vertices, block.row, block.exists)
    if FOR_COVERAGE:
        corner = pixel_space.for_coverage(vertex, height, width)
    else:
        corner = pixel_space.flat(vertex, height, width)
    store_rows(clip, block.row, stack4(*corner), block.exists, 4)


@kernel
def _read_faces(tiles: Tiles, out_face: Pointer, keys: Pointer) -> None:
    tile = own_tile(tiles)
    face, _ = read_visible(keys, tile, "first")
    tl.store(out_face + tile.index, face, tile.inside)
