"""Gradients through visibility, on CUDA. Each pixel sums what its four boundaries ask of it."""

import math
from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from rastergrad.ops.core.binder import for_triton
from rastergrad.ops.core.launch import Pointer, empty_if, kernel
from rastergrad.ops.core.op import Tensors
from rastergrad.ops.core.scatter import launch_scatter
from rastergrad.ops.core.tiles import (
    any_lane,
    load_rows,
    neighbours,
    pixel_tile,
    stack4,
    store_rows,
    tiling,
)
from rastergrad.ops.triangles import barycentric as barycentric_formulas
from rastergrad.ops.triangles import boundaries as boundary_formulas
from rastergrad.ops.triangles.boundaries import Step
from rastergrad.ops.triangles.corner_kernels import (
    Indexed,
    corner_rows,
    indexed_sizes,
    load_clip,
    load_face,
    only_where,
    scatter_clip,
)
from rastergrad.ops.triangles.silhouettes import Options

barycentric, boundaries = for_triton(barycentric_formulas), for_triton(boundary_formulas)

FIRST_IMAGE = 5  # among the inputs


def forward(options: Options, *inputs: Tensor) -> Tensors:
    return tuple(image.detach() for image in inputs[FIRST_IMAGE:])


def backward(
    options: Options,
    needed: Sequence[bool],
    inputs: Sequence[Tensor],
    kept: Tensors,
    grads: Tensors,
) -> Tensors:
    clip, positions, faces, face, in_front, *images = inputs
    total = None
    for image, grad in zip(images, grads, strict=True):
        if grad is None:
            continue
        channels, grad_positions = math.prod(image.shape[3:]), empty_if(needed[1], positions)
        programs, tile = tiling(*face.shape[:3], channels)
        (grad_clip,) = launch_scatter(
            _boundary_gradients,
            programs,
            [clip if needed[0] else None],
            *(grad_positions, grad, image, face, in_front, clip, faces),
            *(*indexed_sizes(clip, faces), *face.shape[1:], options.limit),
            DRTK=options.drtk,
            CHANNELS=channels,
            **tile,
        )
        found = grad_positions if grad_clip is None else grad_clip
        total = found if total is None else total.add_(found)
    return *((total, None) if needed[0] else (None, total)), None, None, None, *grads


@kernel
def _boundary_gradients(
    grad_clip: Pointer,
    grad_positions: Pointer,
    grad_image: Pointer,
    image: Pointer,
    face_image: Pointer,
    in_front: Pointer,
    clip: Pointer,
    faces: Pointer,
    face_count: tl.int32,
    face_stride: tl.int32,
    vertex_count: tl.int32,
    vertex_stride: tl.int32,
    height: tl.int32,
    width: tl.int32,
    limit: tl.float32,
    DRTK: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = pixel_tile(height, width, TILE)
    face = load_face(face_image, tile.index, tile.inside)
    zero = tl.zeros([TILE.pixels], tl.float32)
    grad_x, grad_y, grad_z = zero, zero, zero
    if any_lane(face >= 0):
        mesh = Indexed(faces, face_count, face_stride, vertex_count, vertex_stride)
        rows = corner_rows(mesh, tile.view, face)
        a, b, c = load_clip(clip, rows)
        pixel = barycentric.pixel_at(tile.row, tile.column, height, width, zero)
        triangle = boundaries.facet(a, b, c, pixel)
        for side in range(4):
            other, right, down = neighbours(tile, side, height, width)
            other_face = load_face(face_image, other.index, other.inside)
            paired = rows.valid & other.inside & (other_face != face)
            if DRTK:
                paired &= tl.where(side < 2, tile.row < height - 1, tile.column < width - 1)
            if in_front is not None:
                here = tl.load(in_front + tile.index, paired, other=0.0)
                there = tl.load(in_front + other.index, paired, other=0.0)
                paired &= ~boundaries.peeled_at_neighbour(triangle.depth.value, here, there)
            other_rows = corner_rows(mesh, tile.view, tl.where(paired, other_face, -1))
            p, q, r = load_clip(clip, other_rows)
            step = Step(right.to(tl.float32), down.to(tl.float32))
            by_x, by_y, by_z = boundaries.boundary_motion(
                triangle, boundaries.facet(p, q, r, pixel), other_face < 0, step, pixel, limit, DRTK
            )
            # Most boundaries lie between adjacent faces, and do not move.
            paired &= (by_x != 0) | (by_y != 0) | (by_z != 0)
            if any_lane(paired):
                jump = load_rows(image, tile.index, paired, CHANNELS)
                jump -= load_rows(image, other.index, paired, CHANNELS)
                grad = load_rows(grad_image, tile.index, paired, CHANNELS)
                grad += load_rows(grad_image, other.index, paired, CHANNELS)
                pull = 0.5 * tl.sum(tl.where(jump * 0 == 0, jump, 0.0) * grad, 1)
                grad_x += tl.where(paired, pull * by_x, 0.0)
                grad_y += tl.where(paired, pull * by_y, 0.0)
                grad_z += tl.where(paired, pull * by_z, 0.0)
        if grad_clip is not None:
            moved = (grad_x != 0) | (grad_y != 0) | (grad_z != 0)
            if any_lane(moved):
                corners = boundaries.fragment_position_vjp(a, b, c, pixel, grad_x, grad_y, grad_z)
                scatter_clip(grad_clip, only_where(rows, moved), *corners)
    if grad_positions is not None:
        store_rows(grad_positions, tile.index, stack4(grad_x, grad_y, grad_z, zero), tile.inside, 3)
