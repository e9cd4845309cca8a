"""Where on its face each pixel lies, on CUDA."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.row_blocks import load_vector
from rastergrad.ops.blocks.scatter import launch_scatter, padded_like, unpadded
from rastergrad.ops.blocks.tiles import (
    Tile,
    any_lane,
    load_or,
    load_planes,
    pixel_tile,
    stack4,
    store_planes,
    tiling,
    unstack4,
)
from rastergrad.ops.formulas.binder import for_triton
from rastergrad.ops.formulas.varying import Varying
from rastergrad.ops.planar.surfaces import Options
from rastergrad.ops.planar.vertex_kernels import pixel_space
from rastergrad.ops.runtime.launch import Pointer, kernel
from rastergrad.ops.runtime.op import Tensors
from rastergrad.ops.triangles import barycentric as barycentric_formulas
from rastergrad.ops.triangles.corner_kernels import (
    Indexed,
    Rows,
    corner_rows,
    indexed_sizes,
    load_face,
    scatter_corners,
)
from rastergrad.ops.triangles.coverage import Corner

barycentric = for_triton(barycentric_formulas)


def forward(options: Options, vertices: Tensor, faces: Tensor, face: Tensor) -> Tensors:
    batch, height, width = face.shape
    depth, weights = vertices.new_empty(face.shape), vertices.new_empty(batch, 3, height, width)
    programs, tile = tiling(batch, height, width, per_lane=2)
    _surface(programs, depth, weights, *_arguments(vertices, faces, face), **tile)
    return depth, weights


def backward(
    options: Options,
    needed: Sequence[bool],
    inputs: Sequence[Tensor],
    kept: Tensors,
    grads: Tensors,
) -> Tensors:
    programs, tile = tiling(*inputs[2].shape)
    (grad,) = launch_scatter(
        _surface_backward, programs, [padded_like(inputs[0])], *grads, *_arguments(*inputs), **tile
    )
    return (unpadded(grad, inputs[0]),)


def _arguments(vertices: Tensor, faces: Tensor, face: Tensor) -> tuple[Any, ...]:
    return vertices, faces, face, *indexed_sizes(vertices, faces), *face.shape[1:]


@triton.jit
def _corner(vertices: Pointer, row: tl.tensor, rows: Rows, tile: Tile) -> Corner:
    vertex = load_vector(vertices, row, rows.valid)
    return Corner(*pixel_space.in_perspective(vertex, tile.height, tile.width))


@triton.jit
def _corners(vertices: Pointer, rows: Rows, tile: Tile) -> tuple[Corner, Corner, Corner]:
    a, b = _corner(vertices, rows.a, rows, tile), _corner(vertices, rows.b, rows, tile)
    return a, b, _corner(vertices, rows.c, rows, tile)


@triton.jit
def _vertex_vjp(
    vertices: Pointer, row: tl.tensor, rows: Rows, tile: Tile, grad: Corner, grad_w: tl.tensor
) -> tl.tensor:  # [N, 4]
    vertex, grad = load_vector(vertices, row, rows.valid), Corner(*grad[:3], grad.w + grad_w)
    x, y, z = pixel_space.in_perspective_vjp(vertex, tile.height, tile.width, grad)
    return stack4(x, y, z, tl.zeros_like(z))


@kernel
def _surface(
    out_depth: Pointer,
    out_weights: Pointer,
    vertices: Pointer,
    faces: Pointer,
    face_image: Pointer,
    face_count: tl.int32,
    face_stride: tl.int32,
    vertex_count: tl.int32,
    vertex_stride: tl.int32,
    height: tl.int32,
    width: tl.int32,
    TILE: tl.constexpr,
) -> None:
    tile = pixel_tile(height, width, TILE)
    mesh = Indexed(faces, face_count, face_stride, vertex_count, vertex_stride)
    rows = corner_rows(mesh, tile.view, load_face(face_image, tile.index, tile.inside))
    # Empty pixels read corners at a depth of zero, whose barycentrics are zero.
    a, b, c = _corners(vertices, rows, tile)
    pixel = barycentric.pixel_at(tile.row, tile.column, height, width, a.x)
    first, second = barycentric.barycentrics(a, b, c, pixel)
    depth = barycentric.interpolate(a.w, b.w, c.w, first, second).value
    third = tl.where(rows.valid, 1 - first.value - second.value, 0.0)
    tl.store(out_depth + tile.index, depth, tile.inside)
    store_planes(out_weights, tile, stack4(first.value, second.value, third, third), 3)


@kernel
def _surface_backward(
    grad_vertices: Pointer,
    grad_depth: Pointer,
    grad_weights: Pointer,
    vertices: Pointer,
    faces: Pointer,
    face_image: Pointer,
    face_count: tl.int32,
    face_stride: tl.int32,
    vertex_count: tl.int32,
    vertex_stride: tl.int32,
    height: tl.int32,
    width: tl.int32,
    TILE: tl.constexpr,
) -> None:
    tile = pixel_tile(height, width, TILE)
    face = load_face(face_image, tile.index, tile.inside)
    if any_lane(face >= 0):
        mesh = Indexed(faces, face_count, face_stride, vertex_count, vertex_stride)
        rows = corner_rows(mesh, tile.view, face)
        a, b, c = _corners(vertices, rows, tile)
        pixel = barycentric.pixel_at(tile.row, tile.column, height, width, a.x)
        first, second = barycentric.barycentrics(a, b, c, pixel)
        zero, grad_w = tl.zeros_like(a.x), load_or(grad_depth, tile.index, rows.valid, 0.0)
        by_first, by_second = grad_w * (a.w - c.w), grad_w * (b.w - c.w)
        if grad_weights is not None:
            at_a, at_b, at_c, _ = unstack4(load_planes(grad_weights, tile, rows.valid, 3))
            by_first, by_second = by_first + (at_a - at_c), by_second + (at_b - at_c)
        grad_a, grad_b, grad_c = barycentric.barycentrics_vjp(
            a, b, c, pixel, Varying(by_first, zero, zero), Varying(by_second, zero, zero)
        )
        third = 1 - first.value - second.value
        scatter_corners(
            grad_vertices,
            rows,
            _vertex_vjp(vertices, rows.a, rows, tile, grad_a, grad_w * first.value),
            _vertex_vjp(vertices, rows.b, rows, tile, grad_b, grad_w * second.value),
            _vertex_vjp(vertices, rows.c, rows, tile, grad_c, grad_w * third),
            4,
        )
