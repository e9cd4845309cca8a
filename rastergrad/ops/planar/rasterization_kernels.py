"""Which face each pixel sees, on CUDA."""

import torch
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.tiles import pixel_tile, tiling
from rastergrad.ops.planar.vertex_kernels import clip_positions
from rastergrad.ops.runtime.launch import Pointer, kernel
from rastergrad.ops.runtime.op import Tensors
from rastergrad.ops.triangles.visibility import Geometry, Visibility
from rastergrad.ops.triangles.visibility_kernels import find_visible, read_visible


def forward(options: Visibility, vertices: Tensor, faces: Tensor) -> Tensors:
    batch, height, width = options[:3]
    clip = clip_positions(vertices, height, width, for_coverage=True)
    keys = find_visible(options, Geometry(clip, faces))
    face = clip.new_empty(batch, height, width, dtype=torch.int32)
    programs, tile = tiling(batch, height, width, per_lane=4)
    _read_faces(programs, face, keys, height, width, TIE=options.tie, **tile)
    return (face,)


@kernel
def _read_faces(
    out_face: Pointer,
    keys: Pointer,
    height: tl.int32,
    width: tl.int32,
    TIE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = pixel_tile(height, width, TILE)
    face, _ = read_visible(keys, tile, TIE)
    tl.store(out_face + tile.index, face, tile.inside)
