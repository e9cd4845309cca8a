"""Gradients through visibility, on CUDA. Each pixel sums what its four boundaries ask of it."""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.copy_kernels import copied
from rastergrad.ops.blocks.scatter import scatter_sums
from rastergrad.ops.blocks.tiles import (
    Tile,
    any_lane,
    neighbours,
    pixel_tile,
    stack4,
    store_planes,
    tiling,
)
from rastergrad.ops.formulas.binder import for_triton
from rastergrad.ops.runtime.launch import Pointer, kernel, register_limit
from rastergrad.ops.runtime.op import Tensors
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

FIRST_IMAGE = 4  # among the inputs


def forward(options: Options, *inputs: Tensor) -> Tensors:
    return tuple(copied(image) for image in inputs[FIRST_IMAGE:])


def backward(
    options: Options,
    needed: Sequence[bool],
    inputs: Sequence[Tensor],
    kept: Tensors,
    grads: Tensors,
) -> Tensors:
    clip, faces, face, in_front, *images = inputs

    def launch(grad_clip: Tensor | None) -> None:
        for image, grad in zip(images, grads, strict=True):
            add_boundary_gradients(
                options, grad_clip, None, grad, image, face, in_front, clip, faces
            )

    (grad_clip,) = scatter_sums(launch, [clip if needed[0] else None])
    return grad_clip, None, None, None, *grads


def add_boundary_gradients(
    options: Options,
    grad_clip: Tensor | None,
    grad_positions: Tensor | None,  # [B, 3, H, W] for each fragment's column, row and z/w
    grad: Tensor | None,
    image: Tensor | None,  # None stands for 1 wherever there is a face
    face: Tensor,
    in_front: Tensor | None,
    clip: Tensor,
    faces: Tensor,
) -> None:
    """Under DRTK's rules the image and its gradient have their channels first."""
    if grad is None or (grad_clip is None and grad_positions is None):
        return
    batch, height, width = face.shape
    channels = grad.shape[1] if options.drtk else math.prod(grad.shape[3:])
    programs, tile = tiling(batch, height, width)
    _boundary_gradients(
        programs,
        *(grad_clip, grad_positions, grad, image, face, in_front, clip, faces),
        *(*indexed_sizes(clip, faces), height, width, channels, options.limit),
        DRTK=options.drtk,
        **tile,
        **register_limit(64),
    )


@triton.jit
def _load(at: Pointer, mask: tl.tensor) -> tl.tensor:
    return tl.load(at, mask, other=0.0).to(tl.float32)


@triton.jit
def _finite(values: tl.tensor) -> tl.tensor:
    return tl.where(values * 0 == 0, values, 0.0)


@triton.jit
def _pull(
    image: Pointer,
    grad_image: Pointer,
    own: Tile,
    other: Tile,
    paired: tl.tensor,
    alone: tl.tensor,
    channels: tl.tensor,
    PLANAR: tl.constexpr,
) -> tl.tensor:
    """The loss's gradient for a boundary that moves towards the other pixel."""
    if PLANAR:
        stride = own.height.to(tl.int64) * own.width
        here = own.index + own.view * (channels - 1) * stride
        there = here + (other.index - own.index)
    else:
        stride, here, there = 1, own.index * channels, other.index * channels
    total = tl.zeros(paired.shape, tl.float32)
    for first in range(0, channels, 4):
        for k in tl.static_range(4):
            offset, mask = (first + k) * stride, tl.where(first + k < channels, paired, False)
            jump = alone.to(tl.float32)
            if image is not None:
                jump = _load(image + here + offset, mask) - _load(image + there + offset, mask)
            grad = _finite(_load(grad_image + here + offset, mask))
            total += _finite(jump) * (grad + _finite(_load(grad_image + there + offset, mask)))
    return 0.5 * total


@triton.jit
def _has_boundary(face_image: Pointer, face: tl.tensor, tile: Tile) -> tl.tensor:
    differs = face < -1
    for side in tl.static_range(4):
        other, _, _ = neighbours(tile, side)
        differs |= other.inside & (load_face(face_image, other.index, other.inside) != face)
    return any_lane(differs & (face >= 0))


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
    channels: tl.int32,
    limit: tl.float32,
    DRTK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = pixel_tile(height, width, TILE)
    face = load_face(face_image, tile.index, tile.inside)
    zero = tl.zeros([TILE.pixels], tl.float32)
    grad_x, grad_y, grad_z = zero, zero, zero
    if _has_boundary(face_image, face, tile):
        mesh = Indexed(faces, face_count, face_stride, vertex_count, vertex_stride)
        rows = corner_rows(mesh, tile.view, face)
        a, b, c = load_clip(clip, rows)
        pixel = barycentric.pixel_at(tile.row, tile.column, height, width, zero)
        triangle = boundaries.facet(a, b, c, pixel)
        for side in range(4):
            other, right, down = neighbours(tile, side)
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
                pull = _pull(image, grad_image, tile, other, paired, other_face < 0, channels, DRTK)
                grad_x += tl.where(paired, pull * by_x, 0.0)
                grad_y += tl.where(paired, pull * by_y, 0.0)
                grad_z += tl.where(paired, pull * by_z, 0.0)
        if grad_clip is not None:
            moved = (grad_x != 0) | (grad_y != 0) | (grad_z != 0)
            if any_lane(moved):
                corners = boundaries.fragment_position_vjp(a, b, c, pixel, grad_x, grad_y, grad_z)
                scatter_clip(grad_clip, only_where(rows, moved), *corners)
    if grad_positions is not None:
        store_planes(grad_positions, tile, stack4(grad_x, grad_y, grad_z, zero), 3)
