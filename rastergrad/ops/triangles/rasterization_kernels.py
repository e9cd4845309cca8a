"""Triangle rasterization on CUDA."""

from typing import Any

import torch
import triton.language as tl

from rastergrad.ops.blocks.arrays import load_or, stack4, store_rows
from rastergrad.ops.blocks.images import load_pair, store_pair
from rastergrad.ops.blocks.scatter import launch_scatter
from rastergrad.ops.blocks.tiles import Tiles, any_lane, own_tile, tiles_over
from rastergrad.ops.formulas.varying import Varying
from rastergrad.ops.runtime.definition import Backward, Tensors
from rastergrad.ops.runtime.launch import Pointer, kernel
from rastergrad.ops.triangles.corner_kernels import (
    Indexed,
    barycentric,
    corner_rows,
    indexed,
    load_clip,
    load_face,
    pixel_centre,
    scatter_clip,
)
from rastergrad.ops.triangles.fragments import Fragments
from rastergrad.ops.triangles.rasterization import Options
from rastergrad.ops.triangles.visibility import Geometry
from rastergrad.ops.triangles.visibility_kernels import find_visible, read_visible


def forward(options: Options, *inputs: Any) -> Tensors:
    geometry, shape = Geometry(*inputs), options.visibility.shape
    clip, keys = geometry.clip, find_visible(options.visibility, geometry)
    face, depth = clip.new_empty(shape, dtype=torch.int32), clip.new_empty(shape)
    packed = clip.new_empty(*shape, 4) if options.packed else None
    derivatives = clip.new_empty(*shape, 2, 2) if options.derivatives else None
    out = Fragments(face, packed, depth, derivatives)  # type: ignore[arg-type]
    mesh = indexed(clip, geometry.faces, shape[0])
    _resolve(tiles_over(shape, per_lane=2), out, keys, mesh, options.visibility.tie)
    return face, keys if packed is None else packed, depth, derivatives


def backward(options: Options, call: Backward) -> Tensors:
    (clip, faces, *_), (face,) = call.inputs, call.kept
    tiles, mesh = tiles_over(face.shape), indexed(clip, faces, face.shape[0])
    grad = Fragments(*call.grads)
    return launch_scatter(_resolve_backward, tiles, [clip], grad, face, mesh, options.packed)


@kernel
def _resolve(tiles: Tiles, out: Fragments, keys: Pointer, mesh: Indexed, TIE: tl.constexpr) -> None:
    """`out.barycentrics` is the packed image. Without that, barycentrics take the keys' place."""
    tile = own_tile(tiles)
    face, depth = read_visible(keys, tile, TIE)
    # First, which frees their registers for more warps while the corners load.
    tl.store(out.face + tile.index, face, tile.inside)
    tl.store(out.depth + tile.index, depth, tile.inside)
    zero = tl.zeros_like(depth)
    first, second = Varying(zero, zero, zero), Varying(zero, zero, zero)
    if any_lane(face >= 0):  # where empty pixels read corners of zeros, whose barycentrics are zero
        a, b, c = load_clip(mesh, corner_rows(mesh, tile.view, face))
        first, second = barycentric.barycentrics(a, b, c, pixel_centre(tile))
    store_pair(None, out.derivatives, tile, first, second, 2)
    if out.barycentrics is None:
        # The key of an empty pixel already reads as two zeros.
        store_rows(keys, tile.index, tl.join(first.value, second.value), face >= 0, 2)
    else:
        number = (face + 1).to(tl.float32)
        packed = stack4(first.value, second.value, tl.where(face >= 0, depth, 0.0), number)
        store_rows(out.barycentrics, tile.index, packed, tile.inside, 4)


@kernel
def _resolve_backward(
    tiles: Tiles,
    grad_clip: Pointer,
    grad: Fragments,
    face_image: Pointer,
    mesh: Indexed,
    PACKED: tl.constexpr,
) -> None:
    tile = own_tile(tiles)
    face = load_face(face_image, tile.index, tile.inside)
    if any_lane(face >= 0):
        rows = corner_rows(mesh, tile.view, face)
        a, b, c = load_clip(mesh, rows)
        channels: tl.constexpr = 4 if PACKED else 2
        first, second = load_pair(grad.barycentrics, grad.derivatives, tile, rows.valid, channels)
        grad_z = load_or(grad.depth, tile.index, rows.valid, 0.0)
        corners = barycentric.surface_vjp(a, b, c, pixel_centre(tile), first, second, grad_z)
        scatter_clip(grad_clip, rows, *corners)
