"""Triangle rasterization on CUDA."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.scatter import launch_scatter
from rastergrad.ops.blocks.tiles import (
    any_lane,
    load_or,
    load_pair,
    pixel_tile,
    stack4,
    store_pair,
    store_rows,
    tiling,
)
from rastergrad.ops.formulas.binder import for_triton
from rastergrad.ops.runtime.launch import Pointer, kernel
from rastergrad.ops.runtime.op import Tensors
from rastergrad.ops.triangles import barycentric as barycentric_formulas
from rastergrad.ops.triangles.corner_kernels import (
    Indexed,
    corner_rows,
    indexed_sizes,
    load_clip,
    load_face,
    scatter_clip,
)
from rastergrad.ops.triangles.rasterization import Options
from rastergrad.ops.triangles.visibility import Geometry
from rastergrad.ops.triangles.visibility_kernels import find_visible, read_visible

barycentric = for_triton(barycentric_formulas)


def forward(options: Options, *geometry: Any) -> Tensors:
    seen, (clip, faces) = options.visibility, geometry[:2]
    shape = seen.batch, seen.height, seen.width
    keys = find_visible(seen, Geometry(*geometry))
    face, depth = clip.new_empty(shape, dtype=torch.int32), clip.new_empty(shape)
    packed = clip.new_empty(*shape, 4) if options.packed else None
    slopes = clip.new_empty(*shape, 2, 2) if options.derivatives else None
    programs, tile = tiling(*shape, per_lane=2)
    _resolve(
        programs,
        *(face, keys, packed, depth, slopes, clip, faces),
        *(*indexed_sizes(clip, faces), seen.height, seen.width),
        TIE=seen.tie,
        **tile,
    )
    return face, keys if packed is None else packed, depth, slopes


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
        *(*indexed_sizes(clip, faces), *face.shape[1:]),
        WEIGHT_CHANNELS=4 if options.packed else 2,
        **tile,
    )


@kernel
def _resolve(
    out_face: Pointer,
    keys: Pointer,  # which turn into barycentrics, unless those are packed
    out_packed: Pointer,
    out_depth: Pointer,
    out_slopes: Pointer,
    clip: Pointer,
    faces: Pointer,
    face_count: tl.int32,
    face_stride: tl.int32,
    vertex_count: tl.int32,
    vertex_stride: tl.int32,
    height: tl.int32,
    width: tl.int32,
    TIE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = pixel_tile(height, width, TILE)
    face, depth = read_visible(keys, tile, TIE)
    mesh = Indexed(faces, face_count, face_stride, vertex_count, vertex_stride)
    # Empty pixels read corners of zeros, whose barycentrics are zero.
    a, b, c = load_clip(clip, corner_rows(mesh, tile.view, face))
    pixel = barycentric.pixel_at(tile.row, tile.column, height, width, depth)
    first, second = barycentric.barycentrics(a, b, c, pixel)
    tl.store(out_face + tile.index, face, tile.inside)
    tl.store(out_depth + tile.index, depth, tile.inside)
    store_pair(None, out_slopes, tile, first, second, 2)
    if out_packed is None:
        # The key of an empty pixel already reads as two zeros.
        store_rows(keys, tile.index, tl.join(first.value, second.value), face >= 0, 2)
    else:
        number = (face + 1).to(tl.float32)
        packed = stack4(first.value, second.value, tl.where(face >= 0, depth, 0.0), number)
        store_rows(out_packed, tile.index, packed, tile.inside, 4)


@kernel
def _resolve_backward(
    grad_clip: Pointer,
    grad_weights: Pointer,
    grad_depth: Pointer,
    grad_slopes: Pointer,
    face_image: Pointer,
    clip: Pointer,
    faces: Pointer,
    face_count: tl.int32,
    face_stride: tl.int32,
    vertex_count: tl.int32,
    vertex_stride: tl.int32,
    height: tl.int32,
    width: tl.int32,
    WEIGHT_CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = pixel_tile(height, width, TILE)
    face = load_face(face_image, tile.index, tile.inside)
    if any_lane(face >= 0):
        mesh = Indexed(faces, face_count, face_stride, vertex_count, vertex_stride)
        rows = corner_rows(mesh, tile.view, face)
        a, b, c = load_clip(clip, rows)
        pixel = barycentric.pixel_at(tile.row, tile.column, height, width, a.x)
        first, second = load_pair(grad_weights, grad_slopes, tile, rows.valid, WEIGHT_CHANNELS)
        grad_z = load_or(grad_depth, tile.index, rows.valid, 0.0)
        corners = barycentric.surface_vjp(a, b, c, pixel, first, second, grad_z)
        scatter_clip(grad_clip, rows, *corners)
