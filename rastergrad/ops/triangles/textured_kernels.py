"""The fused path on CUDA: one kernel from face to filtered colour, and one back.

Both recompute barycentrics, UVs and their derivatives from the face, which is cheaper than
writing and reading them.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.scatter import scatter_sums
from rastergrad.ops.blocks.tiles import (
    any_lane,
    lanes_for,
    load_or,
    load_rows,
    pixel_tile,
    store_rows,
)
from rastergrad.ops.formulas import linear_depth as depth_formulas
from rastergrad.ops.formulas.binder import for_triton
from rastergrad.ops.formulas.varying import Varying
from rastergrad.ops.runtime.launch import Pointer, empty_if, kernel
from rastergrad.ops.runtime.op import Tensors
from rastergrad.ops.sampling import lookup_kernels as lookup
from rastergrad.ops.sampling.filter_kernels import (
    Mipmaps,
    gather,
    make_query,
    query_vjp,
    where_needed,
)
from rastergrad.ops.sampling.replica_kernels import Crowded, with_replicas
from rastergrad.ops.sampling.transpose_kernels import scatter
from rastergrad.ops.triangles import barycentric as barycentric_formulas
from rastergrad.ops.triangles import silhouettes
from rastergrad.ops.triangles.corner_kernels import (
    Indexed,
    Rows,
    corner_rows,
    indexed_sizes,
    load_clip,
    scatter_clip,
)
from rastergrad.ops.triangles.interpolation_kernels import (
    interpolate_corners,
    scatter_values_vjp,
    weights_vjp,
)
from rastergrad.ops.triangles.silhouettes_kernels import add_boundary_gradients
from rastergrad.ops.triangles.textured import Options
from rastergrad.ops.triangles.visibility import Geometry
from rastergrad.ops.triangles.visibility_kernels import find_visible, read_visible

barycentric, depths = for_triton(barycentric_formulas), for_triton(depth_formulas)


def forward(options: Options, texture: Tensor, given_table: Tensor, *inputs: Tensor) -> Tensors:
    seen, clip = options.visibility, inputs[2]
    keys = find_visible(seen, Geometry(*inputs[2:]))
    texels, table, mipmaps = lookup.mipmaps_for_forward(options.lookup, texture, given_table)
    shape = seen.batch, seen.height, seen.width
    color, alpha = clip.new_empty(*shape, options.lookup.channels), clip.new_empty(*shape, 1)
    outputs = color, alpha, clip.new_empty(shape), clip.new_empty(shape, dtype=torch.int32)
    # Backward gets copies of its own, so that the caller may edit the images in place.
    color_copy = empty_if(options.silhouettes, color)
    depth_copy = empty_if(options.lookup.moves, outputs[2])
    programs, arguments, constants = _layout(options, texels, table, *inputs[:4], gathers=True)
    scale, reciprocal = options.linear_depth
    _shade(
        programs,
        *(*outputs, color_copy, depth_copy, keys, *arguments, scale),
        DEPTH="clip" if scale == 0 else "reciprocal" if reciprocal else "scaled",
        TIE=seen.tie,
        **constants,
    )
    return *outputs, color_copy, depth_copy, *mipmaps


def backward(
    options: Options,
    needed: Sequence[bool],
    inputs: Sequence[Tensor],
    kept: Sequence[Tensor],
    grads: Tensors,
) -> Tensors:
    texture, given_table, uv, uv_faces, clip, faces = inputs[:6]
    (face, color, depth, *mipmaps), (grad_color, grad_alpha, grad_depth) = kept, grads[:3]
    texels, table = lookup.mipmaps_for_backward(options.lookup, texture, given_table, mipmaps)
    programs, arguments, constants = _layout(
        options, texels, table, uv, uv_faces, clip, faces, gathers=False
    )

    grad_z = grad_depth if options.lookup.moves else None
    if grad_z is not None and options.linear_depth.scale:
        grad_z = depth_formulas.linear_depth_vjp(depth, *options.linear_depth, grad_z)
    images = [(color, grad_color), (None, grad_alpha)] if options.silhouettes else []
    if options.silhouettes and grad_depth is not None:
        images.append((depth.where(face >= 0, torch.inf), grad_depth))

    like, crowded = with_replicas(texels, face.numel())

    def launch(*targets: Tensor | None) -> None:
        _shade_backward(
            programs, *targets, grad_color, grad_z, face, *arguments, *crowded, **constants
        )
        for image, grad in images:
            add_boundary_gradients(
                silhouettes.Options(), targets[2], None, grad, image, face, None, clip, faces
            )

    sums, grad_uv, grad_clip = scatter_sums(
        launch,
        [t if need else None for t, need in zip((like, uv, clip), needed[::2], strict=False)],
    )
    grad_texture = lookup.texture_gradient(options.lookup, texture, texels, table, sums, crowded)
    return grad_texture, None, grad_uv, None, grad_clip


def _layout(
    options: Options, *inputs: Tensor, gathers: bool
) -> tuple[int, tuple[Any, ...], dict[str, Any]]:
    texels, table, uv, uv_faces, clip, faces = inputs
    programs, scalars, constants = lookup.layout(
        options.lookup, texels, table, options.visibility[:3], gathers
    )
    sizes = *indexed_sizes(clip, faces), *indexed_sizes(uv, uv_faces)[1:]
    return programs, (*inputs, *sizes, *scalars), constants


@triton.jit
def _interpolate_uv(
    uv: Pointer, rows: Rows, first: Varying, second: Varying
) -> tuple[Varying, Varying]:
    both = interpolate_corners(uv, rows, first, second, 2)
    values, dx, dy = tl.split(both.value), tl.split(both.dx), tl.split(both.dy)
    return Varying(values[0], dx[0], dy[0]), Varying(values[1], dx[1], dy[1])


@kernel
def _shade(
    out_color: Pointer,
    out_alpha: Pointer,
    out_depth: Pointer,
    out_face: Pointer,
    color_copy: Pointer,
    depth_copy: Pointer,
    keys: Pointer,
    texels: Pointer,
    table: Pointer,
    uv: Pointer,
    uv_faces: Pointer,
    clip: Pointer,
    faces: Pointer,
    face_count: tl.int32,
    face_stride: tl.int32,
    vertex_count: tl.int32,
    vertex_stride: tl.int32,
    uv_face_stride: tl.int32,
    uv_count: tl.int32,
    uv_stride: tl.int32,
    texel_stride: tl.int32,
    last_level: tl.int32,
    bias: tl.float32,
    height: tl.int32,
    width: tl.int32,
    depth_scale: tl.float32,
    DEPTH: tl.constexpr,
    TIE: tl.constexpr,
    SAMPLER: tl.constexpr,
    CHANNELS: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = pixel_tile(height, width, TILE)
    face, depth = read_visible(keys, tile, TIE)
    covered = face >= 0
    tl.store(out_face + tile.index, face, tile.inside)
    if DEPTH != "clip":
        depth = depths.linear_depth(depth, depth_scale, DEPTH == "reciprocal")
    tl.store(out_depth + tile.index, depth, tile.inside)
    if depth_copy is not None:
        tl.store(depth_copy + tile.index, depth, tile.inside)
    tl.store(out_alpha + tile.index, covered.to(tl.float32), tile.inside)
    color = tl.zeros([TILE.pixels, lanes_for(CHANNELS)], tl.float32)
    if any_lane(covered):
        mesh = Indexed(faces, face_count, face_stride, vertex_count, vertex_stride)
        uv_mesh = Indexed(uv_faces, face_count, uv_face_stride, uv_count, uv_stride)
        rows = corner_rows(mesh, tile.view, face)
        uv_rows = corner_rows(uv_mesh, tile.view, face)
        a, b, c = load_clip(clip, rows)
        pixel = barycentric.pixel_at(tile.row, tile.column, height, width, depth)
        first, second = barycentric.barycentrics(a, b, c, pixel)
        u, v = _interpolate_uv(uv, uv_rows, first, second)
        mipmaps = Mipmaps(table, tile.view * texel_stride, last_level)
        query = make_query(mipmaps, u, v, bias, tl.where(covered, 0, -1), SAMPLER)
        color = gather(texels, mipmaps, query, SAMPLER, PADDED)
    store_rows(out_color, tile.index, color, tile.inside, CHANNELS)
    if color_copy is not None:
        store_rows(color_copy, tile.index, color, tile.inside, CHANNELS)


@kernel
def _shade_backward(
    grad_texels: Pointer,
    grad_uv: Pointer,
    grad_clip: Pointer,
    grad_color: Pointer,
    grad_depth: Pointer,
    face_image: Pointer,
    texels: Pointer,
    table: Pointer,
    uv: Pointer,
    uv_faces: Pointer,
    clip: Pointer,
    faces: Pointer,
    face_count: tl.int32,
    face_stride: tl.int32,
    vertex_count: tl.int32,
    vertex_stride: tl.int32,
    uv_face_stride: tl.int32,
    uv_count: tl.int32,
    uv_stride: tl.int32,
    texel_stride: tl.int32,
    last_level: tl.int32,
    bias: tl.float32,
    height: tl.int32,
    width: tl.int32,
    first_crowded: tl.int64,
    crowded_count: tl.int32,
    SAMPLER: tl.constexpr,
    CHANNELS: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = pixel_tile(height, width, TILE)
    face = tl.load(face_image + tile.index, tile.inside, other=-1)
    covered = face >= 0
    if any_lane(covered):
        mesh = Indexed(faces, face_count, face_stride, vertex_count, vertex_stride)
        uv_mesh = Indexed(uv_faces, face_count, uv_face_stride, uv_count, uv_stride)
        rows = corner_rows(mesh, tile.view, face)
        uv_rows = corner_rows(uv_mesh, tile.view, face)
        grad = tl.zeros([TILE.pixels, lanes_for(CHANNELS)], tl.float32)
        if grad_color is not None:
            grad = load_rows(grad_color, tile.index, covered, CHANNELS)
        a, b, c = load_clip(clip, rows)
        pixel = barycentric.pixel_at(tile.row, tile.column, height, width, a.x)
        first, second = barycentric.barycentrics(a, b, c, pixel)
        u, v = _interpolate_uv(uv, uv_rows, first, second)
        mipmaps = Mipmaps(table, tile.view * texel_stride, last_level)
        query = make_query(mipmaps, u, v, bias, tl.where(covered, 0, -1), SAMPLER)
        query = where_needed(query, grad)
        if grad_texels is not None:
            crowded = Crowded(first_crowded, crowded_count)
            scatter(grad_texels, crowded, mipmaps, query, grad, SAMPLER, PADDED, TILE)
        if grad_uv is not None or grad_clip is not None:
            grad_u, grad_v, _ = query_vjp(texels, mipmaps, u, v, query, grad, SAMPLER, PADDED)
            grad_both = Varying(
                tl.join(grad_u.value, grad_v.value),
                tl.join(grad_u.dx, grad_v.dx),
                tl.join(grad_u.dy, grad_v.dy),
            )
            if grad_uv is not None:
                scatter_values_vjp(grad_uv, uv_rows, first, second, grad_both, 2)
            if grad_clip is not None:
                grad_first, grad_second = weights_vjp(uv, uv_rows, grad_both, 2)
                grad_z = load_or(grad_depth, tile.index, covered, 0.0)
                corners = barycentric.surface_vjp(a, b, c, pixel, grad_first, grad_second, grad_z)
                scatter_clip(grad_clip, rows, *corners)
