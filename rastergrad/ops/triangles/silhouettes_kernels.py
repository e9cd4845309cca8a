"""Gradients through visibility, on CUDA. Each pixel sums what its four boundaries ask of it."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.copy_kernels import copied
from rastergrad.ops.blocks.scatter import scatter_sums
from rastergrad.ops.blocks.tiles import (
    Tile,
    Tiles,
    any_lane,
    neighbours,
    own_tile,
    stack4,
    store_planes,
    tiles_over,
)
from rastergrad.ops.formulas.binder import for_triton
from rastergrad.ops.runtime.definition import Backward, Tensors
from rastergrad.ops.runtime.launch import Pointer, kernel, register_limit
from rastergrad.ops.triangles import boundaries as boundary_formulas
from rastergrad.ops.triangles.boundaries import Step
from rastergrad.ops.triangles.corner_kernels import (
    Indexed,
    corner_rows,
    indexed,
    load_clip,
    load_face,
    only_where,
    pixel_centre,
    scatter_clip,
)
from rastergrad.ops.triangles.silhouettes import Options

boundaries = for_triton(boundary_formulas)

FIRST_IMAGE = 4  # among the inputs


class Layer(NamedTuple):
    image: Pointer
    grad_image: Pointer
    channels: int
    face_image: Pointer
    in_front: Pointer


def forward(options: Options, *inputs: Tensor) -> Tensors:
    return tuple(copied(image) for image in inputs[FIRST_IMAGE:])


def backward(options: Options, call: Backward) -> Tensors:
    clip, faces, face, in_front, *images = call.inputs

    def launch(grad_clip: Tensor | None) -> None:
        for image, grad in zip(images, call.grads, strict=True):
            add_boundary_gradients(
                options, grad_clip, None, grad, image, face, in_front, clip, faces
            )

    (grad_clip,) = scatter_sums(launch, [clip if call.needed[0] else None])
    return grad_clip, None, None, None, *call.grads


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
    channels = grad.shape[1] if options.drtk else math.prod(grad.shape[3:])
    layer = Layer(image, grad, channels, face, in_front)
    tiles, mesh = tiles_over(face.shape), indexed(clip, faces)
    _boundary_gradients(
        tiles, grad_clip, grad_positions, layer, mesh, options, **register_limit(64)
    )


@triton.jit
def _load(at: Pointer, mask: tl.tensor) -> tl.tensor:
    return tl.load(at, mask, other=0.0).to(tl.float32)


@triton.jit
def _finite(values: tl.tensor) -> tl.tensor:
    return tl.where(values * 0 == 0, values, 0.0)


@triton.jit
def _pull(
    layer: Layer,
    own: Tile,
    other: Tile,
    paired: tl.tensor,
    alone: tl.tensor,
    PLANAR: tl.constexpr,
) -> tl.tensor:
    """The loss's gradient for a boundary that moves towards the other pixel."""
    image, grad_image, channels, _, _ = layer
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
    tiles: Tiles,
    grad_clip: Pointer,
    grad_positions: Pointer,
    layer: Layer,
    mesh: Indexed,
    options: Options,
) -> None:
    tile, face_image, in_front = own_tile(tiles), layer.face_image, layer.in_front
    face = load_face(face_image, tile.index, tile.inside)
    zero = tl.zeros([tiles.pixels], tl.float32)
    grad_x, grad_y, grad_z = zero, zero, zero
    if _has_boundary(face_image, face, tile):
        rows = corner_rows(mesh, tile.view, face)
        a, b, c = load_clip(mesh, rows)
        pixel = pixel_centre(tile)
        triangle = boundaries.facet(a, b, c, pixel)
        for side in range(4):
            other, right, down = neighbours(tile, side)
            other_face = load_face(face_image, other.index, other.inside)
            paired = rows.valid & other.inside & (other_face != face)
            if options.drtk:
                paired &= tl.where(
                    side < 2, tile.row < tile.height - 1, tile.column < tile.width - 1
                )
            if in_front is not None:
                here = tl.load(in_front + tile.index, paired, other=0.0)
                there = tl.load(in_front + other.index, paired, other=0.0)
                paired &= ~boundaries.peeled_at_neighbour(triangle.depth.value, here, there)
            other_rows = corner_rows(mesh, tile.view, tl.where(paired, other_face, -1))
            p, q, r = load_clip(mesh, other_rows)
            step = Step(right.to(tl.float32), down.to(tl.float32))
            by_x, by_y, by_z = boundaries.boundary_motion(
                triangle, boundaries.facet(p, q, r, pixel), other_face < 0, step, pixel, *options
            )
            # Most boundaries lie between adjacent faces, and do not move.
            paired &= (by_x != 0) | (by_y != 0) | (by_z != 0)
            if any_lane(paired):
                pull = _pull(layer, tile, other, paired, other_face < 0, options.drtk)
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
