"""Antialiasing on CUDA.

A first kernel marks each view's silhouette edges. Then each pixel gathers from its four neighbours,
so a pair is worked out from both sides, but the result does not depend on the order of atomics.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.row_blocks import block_programs, own_block
from rastergrad.ops.blocks.scatter import launch_scatter
from rastergrad.ops.blocks.tiles import (
    Tile,
    any_lane,
    load_rows,
    neighbours,
    pixel_tile,
    store_rows,
    tiling,
    unstack4,
)
from rastergrad.ops.formulas.binder import for_triton
from rastergrad.ops.runtime.launch import Pointer, batch_stride, empty_if, kernel
from rastergrad.ops.runtime.op import Tensors
from rastergrad.ops.triangles import barycentric as barycentric_formulas
from rastergrad.ops.triangles import boundaries as boundary_formulas
from rastergrad.ops.triangles.antialiasing import Options
from rastergrad.ops.triangles.barycentric import Pixel
from rastergrad.ops.triangles.boundaries import Step
from rastergrad.ops.triangles.corner_kernels import (
    Indexed,
    Rows,
    corner_rows,
    indexed_sizes,
    load_clip,
    load_face,
    only_where,
    scatter_clip,
)
from rastergrad.ops.triangles.coverage import Corner

barycentric, boundaries = for_triton(barycentric_formulas), for_triton(boundary_formulas)


def forward(options: Options, *inputs: Tensor) -> Tensors:
    color, clip, faces, opposite, _, _ = inputs
    marks = clip.new_empty(clip.shape[0], faces.shape[1], dtype=torch.int8)
    programs = block_programs(clip.shape[0], faces.shape[1])
    _mark_silhouettes(programs, marks, clip, faces, opposite, *indexed_sizes(clip, faces))
    result = clip.new_empty(color.shape)
    programs, arguments, constants = _layout(inputs, marks)
    _blend(programs, result, *arguments, **constants)
    return result, marks


def backward(
    options: Options,
    needed: Sequence[bool],
    inputs: Sequence[Tensor],
    kept: Sequence[Tensor],
    grads: Tensors,
) -> Tensors:
    grad_color = empty_if(needed[0], inputs[0])
    programs, arguments, constants = _layout(inputs, kept[0])
    (grad_clip,) = launch_scatter(
        _blend_backward,
        programs,
        [inputs[1] if needed[1] else None],
        *(grad_color, grads[0], *arguments),
        **constants,
    )
    return grad_color, grad_clip


def _layout(inputs: Sequence[Tensor], marks: Tensor) -> tuple[int, tuple[Any, ...], dict[str, Any]]:
    color, clip, faces, _, face, depth = inputs
    batch, height, width, channels = color.shape
    programs, tile = tiling(batch, height, width, channels)
    sizes = *indexed_sizes(clip, faces), batch_stride(marks), height, width
    return (
        programs,
        (color, face, depth, marks, clip, faces, *sizes),
        {"CHANNELS": channels, **tile},
    )


@triton.jit
def _far_vertex(
    clip: Pointer, mesh: Indexed, view: tl.tensor, opposite: Pointer, mask: tl.tensor
) -> tuple[Corner, tl.tensor]:
    """The vertex across an edge, and whether there is none."""
    index = tl.load(opposite, mask, other=-1)
    tl.device_assert(index < mesh.value_count, "an opposite vertex is out of range")
    exists = (index >= 0) & (index < mesh.value_count)
    return Corner(*unstack4(load_rows(clip, view * mesh.value_stride + index, exists, 4))), ~exists


@kernel
def _mark_silhouettes(
    marks: Pointer,
    clip: Pointer,
    faces: Pointer,
    opposite: Pointer,
    face_count: tl.int32,
    face_stride: tl.int32,
    vertex_count: tl.int32,
    vertex_stride: tl.int32,
) -> None:
    mesh = Indexed(faces, face_count, face_stride, vertex_count, vertex_stride)
    view, face, row, exists = own_block(face_count)
    a, b, c = load_clip(clip, corner_rows(mesh, view, tl.where(exists, face, -1)))
    opposite += 3 * face.to(tl.int64)
    far_a, open_a = _far_vertex(clip, mesh, view, opposite, exists)
    far_b, open_b = _far_vertex(clip, mesh, view, opposite + 1, exists)
    far_c, open_c = _far_vertex(clip, mesh, view, opposite + 2, exists)
    bits = boundaries.silhouette_bits(a, b, c, far_a, far_b, far_c, open_a, open_b, open_c)
    tl.store(marks + row, bits, exists)


class Frame(NamedTuple):
    """What was rasterized."""

    face_image: Pointer
    depth_image: Pointer  # None if it is packed with the faces
    marks: Pointer  # the view's
    face_count: tl.tensor


class Seen(NamedTuple):
    face: tl.tensor
    depth: tl.tensor
    marks: tl.tensor


@triton.jit
def _seen(frame: Frame, tile: Tile) -> Seen:
    face = load_face(frame.face_image, tile.index, tile.inside)
    if frame.depth_image is None:
        depth = tl.load(frame.face_image + 4 * tile.index + 2, tile.inside, other=0.0)
    else:
        depth = tl.load(frame.depth_image + tile.index, tile.inside, other=0.0)
    marks = tl.load(frame.marks + face, (face >= 0) & (face < frame.face_count), other=0)
    return Seen(face, depth, marks.to(tl.int32))


class Pair(NamedTuple):
    """A pixel with one neighbour, from the side of whichever is nearer."""

    other: Tile
    own_is_nearer: tl.tensor
    face: tl.tensor  # -1 if no silhouette can lie between them
    marks: tl.tensor
    pixel: Pixel
    step: Step


@triton.jit
def _pair(frame: Frame, tile: Tile, own: Seen, side: tl.tensor) -> Pair:
    other_tile, right, down = neighbours(tile, side)
    other = _seen(frame, other_tile)
    nearer = boundaries.is_nearer(own.face, own.depth, other.face, other.depth)
    marks, sign = tl.where(nearer, own.marks, other.marks), tl.where(nearer, 1.0, -1.0)
    possible = other_tile.inside & (other.face != own.face) & (marks != 0)
    face = tl.where(possible, tl.where(nearer, own.face, other.face), -1)
    row = tl.where(nearer, tile.row, other_tile.row)
    column = tl.where(nearer, tile.column, other_tile.column)
    pixel = barycentric.pixel_at(row, column, tile.height, tile.width, sign)
    return Pair(other_tile, nearer, face, marks, pixel, Step(sign * right, sign * down))


@triton.jit
def _reach(clip: Pointer, rows: Rows, pair: Pair) -> tuple[tl.tensor, tl.tensor]:
    """How far the pixel's own colour extends past the midpoint, and where a silhouette counts."""
    a, b, c = load_clip(clip, rows)
    triangle = boundaries.facet(a, b, c, pair.pixel)
    overhang, counts = boundaries.overhang(triangle, pair.marks, pair.step)
    return tl.where(pair.own_is_nearer, overhang, -overhang), counts


@kernel
def _blend(
    result: Pointer,
    color: Pointer,
    face_image: Pointer,
    depth_image: Pointer,
    marks: Pointer,
    clip: Pointer,
    faces: Pointer,
    face_count: tl.int32,
    face_stride: tl.int32,
    vertex_count: tl.int32,
    vertex_stride: tl.int32,
    mark_stride: tl.int32,
    height: tl.int32,
    width: tl.int32,
    CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = pixel_tile(height, width, TILE)
    mesh = Indexed(faces, face_count, face_stride, vertex_count, vertex_stride)
    frame = Frame(face_image, depth_image, marks + tile.view * mark_stride, face_count)
    own, own_color = _seen(frame, tile), load_rows(color, tile.index, tile.inside, CHANNELS)
    blended = own_color
    if _near_silhouette(frame, tile, own):
        for side in range(4):
            pair = _pair(frame, tile, own, side)
            reach, _ = _reach(clip, corner_rows(mesh, tile.view, pair.face), pair)
            other_color = load_rows(color, pair.other.index, reach < 0, CHANNELS)
            blended += tl.where(reach[:, None] < 0, reach[:, None] * (own_color - other_color), 0.0)
    store_rows(result, tile.index, blended, tile.inside, CHANNELS)


@triton.jit
def _near_silhouette(frame: Frame, tile: Tile, own: Seen) -> tl.tensor:
    """Whether any of the tile's pixels, or their neighbours, sees a face with a silhouette."""
    marks = own.marks
    for side in tl.static_range(4):
        other, _, _ = neighbours(tile, side)
        marks |= _seen(frame, other).marks
    return any_lane(marks != 0)


@kernel
def _blend_backward(
    grad_clip: Pointer,
    grad_color: Pointer,
    grad_result: Pointer,
    color: Pointer,
    face_image: Pointer,
    depth_image: Pointer,
    marks: Pointer,
    clip: Pointer,
    faces: Pointer,
    face_count: tl.int32,
    face_stride: tl.int32,
    vertex_count: tl.int32,
    vertex_stride: tl.int32,
    mark_stride: tl.int32,
    height: tl.int32,
    width: tl.int32,
    CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = pixel_tile(height, width, TILE)
    mesh = Indexed(faces, face_count, face_stride, vertex_count, vertex_stride)
    frame = Frame(face_image, depth_image, marks + tile.view * mark_stride, face_count)
    own, own_grad = _seen(frame, tile), load_rows(grad_result, tile.index, tile.inside, CHANNELS)
    total = own_grad
    if _near_silhouette(frame, tile, own):
        for side in range(4):
            pair = _pair(frame, tile, own, side)
            rows = corner_rows(mesh, tile.view, pair.face)
            reach, counts = _reach(clip, rows, pair)
            # The gradient of the pixel that takes in the other's colour.
            grad = load_rows(
                grad_result, tl.where(reach > 0, pair.other.index, tile.index), counts, CHANNELS
            )
            total += reach[:, None] * grad
            moves = counts & pair.own_is_nearer
            if grad_clip is not None and any_lane(moves):
                jump = load_rows(color, tile.index, moves, CHANNELS)
                jump -= load_rows(color, pair.other.index, moves, CHANNELS)
                a, b, c = load_clip(clip, rows)
                corners = boundaries.overhang_vjp(
                    a, b, c, pair.pixel, pair.step, tl.sum(grad * jump, 1)
                )
                scatter_clip(grad_clip, only_where(rows, moves), *corners)
    if grad_color is not None:
        store_rows(grad_color, tile.index, total, tile.inside, CHANNELS)
