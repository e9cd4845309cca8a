"""Triangle rasterization on CUDA."""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from rastergrad.ops.core.binder import for_triton
from rastergrad.ops.core.launch import Pointer, batch_stride, kernel
from rastergrad.ops.core.op import Tensors
from rastergrad.ops.core.scatter import launch_scatter
from rastergrad.ops.core.tiles import (
    any_lane,
    load_or,
    load_pair,
    pixel_tile,
    store_pair,
    store_rows,
    tiling,
)
from rastergrad.ops.triangles import barycentric as barycentric_formulas
from rastergrad.ops.triangles.corner_kernels import Indexed, corner_rows, load_clip, scatter_clip
from rastergrad.ops.triangles.rasterization import Options
from rastergrad.ops.triangles.visibility import Geometry
from rastergrad.ops.triangles.visibility_kernels import find_visible, read_visible

barycentric = for_triton(barycentric_formulas)
PER_LANE = 2


def forward(options: Options, clip: Tensor, faces: Tensor, *bounds: Tensor | None) -> Tensors:
    seen = options.visibility
    weights = find_visible(seen, Geometry(clip, faces, *bounds))  # keys, until they are resolved
    shape = clip.shape[0], seen.height, seen.width
    face, depth = clip.new_empty(shape, dtype=torch.int32), clip.new_empty(shape)
    slopes = clip.new_empty(*shape, 2, 2) if options.derivatives else None
    programs, tile = tiling(*shape, per_lane=PER_LANE)
    _resolve(
        programs,
        *(face, weights, depth, slopes, clip, faces),
        *(clip.shape[1], batch_stride(faces), seen.height, seen.width),
        TIE=seen.tie,
        **tile,
    )
    return face, weights, depth, slopes


def backward(
    options: Options,
    needed: Sequence[bool],
    inputs: Sequence[Tensor],
    kept: Sequence[Tensor],
    grads: Tensors,
) -> Tensors:
    (clip, faces, *_), (face,) = inputs, kept
    programs, tile = tiling(*face.shape)
    return launch_scatter(
        _resolve_backward,
        programs,
        [clip],
        *(*grads[1:], face, clip, faces),
        *(clip.shape[1], batch_stride(faces), *face.shape[1:]),
        **tile,
    )


@kernel
def _resolve(
    out_face: Pointer,
    keys_then_weights: Pointer,
    out_depth: Pointer,
    out_slopes: Pointer,
    clip: Pointer,
    faces: Pointer,
    vertex_count: tl.int32,
    face_stride: tl.int32,
    height: tl.int32,
    width: tl.int32,
    TIE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = pixel_tile(height, width, TILE)
    face, depth = read_visible(keys_then_weights, tile, TIE)
    tl.store(out_face + tile.index, face, tile.inside)
    tl.store(out_depth + tile.index, depth, tile.inside)
    mesh = Indexed(faces, face_stride, vertex_count, vertex_count)
    # Empty pixels read corners of zeros, whose barycentrics are zero.
    a, b, c = load_clip(clip, corner_rows(mesh, tile.view, face, face >= 0))
    pixel = barycentric.pixel_at(tile.row, tile.column, height, width, depth)
    first, second = barycentric.barycentrics(a, b, c, pixel)
    # The key of an empty pixel already reads as two zeros.
    store_rows(keys_then_weights, tile.index, tl.join(first.value, second.value), face >= 0, 2)
    store_pair(None, out_slopes, tile, first, second)


@kernel
def _resolve_backward(
    grad_clip: Pointer,
    grad_weights: Pointer,
    grad_depth: Pointer,
    grad_slopes: Pointer,
    face_image: Pointer,
    clip: Pointer,
    faces: Pointer,
    vertex_count: tl.int32,
    face_stride: tl.int32,
    height: tl.int32,
    width: tl.int32,
    TILE: tl.constexpr,
) -> None:
    tile = pixel_tile(height, width, TILE)
    face = tl.load(face_image + tile.index, tile.inside, other=-1)
    if any_lane(face >= 0):
        mesh = Indexed(faces, face_stride, vertex_count, vertex_count)
        rows = corner_rows(mesh, tile.view, face, face >= 0)
        a, b, c = load_clip(clip, rows)
        pixel = barycentric.pixel_at(tile.row, tile.column, height, width, a.x)
        grad_first, grad_second = load_pair(grad_weights, grad_slopes, tile, rows.valid)
        grad_z = load_or(grad_depth, tile.index, rows.valid, 0.0)
        scatter_clip(
            grad_clip,
            rows,
            *barycentric.surface_vjp(a, b, c, pixel, grad_first, grad_second, grad_z),
        )
