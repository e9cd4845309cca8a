"""Directions to cube faces and UVs, on CUDA."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.arrays import load_or
from rastergrad.ops.blocks.images import load_pair, store_pair
from rastergrad.ops.blocks.tiles import Tile, Tiles, own_tile, tiles_over
from rastergrad.ops.formulas.binder import for_triton
from rastergrad.ops.formulas.vectors import Vector
from rastergrad.ops.runtime.definition import Backward, NoOptions, Tensors
from rastergrad.ops.runtime.launch import Pointer, empty_like, kernel
from rastergrad.ops.sampling import cube_faces as cube_formulas

cube_faces = for_triton(cube_formulas)


class Directions(NamedTuple):
    vectors: Pointer  # [B, H, W, 3]
    derivatives: Pointer  # [B, H, W, 3, 2]


def forward(options: NoOptions, vectors: Tensor, derivatives: Tensor | None) -> Tensors:
    shape = vectors.shape[:3]
    face, uv = vectors.new_empty(shape, dtype=torch.int32), vectors.new_empty(*shape, 2)
    uv_derivatives = None if derivatives is None else vectors.new_empty(*shape, 2, 2)
    _cube_uv(tiles_over(shape), face, uv, uv_derivatives, Directions(vectors, derivatives))
    return face, uv, uv_derivatives


def backward(options: NoOptions, call: Backward) -> Tensors:
    directions, result = Directions(*call.inputs), Directions(*map(empty_like, call.wanted))
    _cube_uv_backward(tiles_over(directions.vectors.shape), result, *call.grads[1:], directions)
    return result


@triton.jit
def _load_triple(array: Pointer, first: tl.tensor, STEP: tl.constexpr, mask: tl.tensor) -> Vector:
    x, y = load_or(array, first, mask, 0.0), load_or(array, first + STEP, mask, 0.0)
    return Vector(x, y, load_or(array, first + 2 * STEP, mask, 0.0))


@triton.jit
def _store_triple(
    array: Pointer, first: tl.tensor, STEP: tl.constexpr, values: Vector, mask: tl.tensor
) -> None:
    if array is not None:
        for k in tl.static_range(3):
            tl.store(array + first + k * STEP, values[k], mask)


@triton.jit
def _load_direction(directions: Directions, tile: Tile) -> tuple[Vector, Vector, Vector]:
    value = _load_triple(directions.vectors, 3 * tile.index, 1, tile.inside)
    dx = _load_triple(directions.derivatives, 6 * tile.index, 2, tile.inside)
    return value, dx, _load_triple(directions.derivatives, 6 * tile.index + 1, 2, tile.inside)


@kernel
def _cube_uv(
    tiles: Tiles, out_face: Pointer, uv: Pointer, derivatives: Pointer, directions: Directions
) -> None:
    tile = own_tile(tiles)
    value, dx, dy = _load_direction(directions, tile)
    face = cube_faces.face_of(value)
    u, v = cube_faces.face_uv(value, dx, dy, face)
    tl.store(out_face + tile.index, face, tile.inside)
    store_pair(uv, derivatives, tile, u, v, 2)


@kernel
def _cube_uv_backward(
    tiles: Tiles,
    result: Directions,
    grad_uv: Pointer,
    grad_derivatives: Pointer,
    directions: Directions,
) -> None:
    tile = own_tile(tiles)
    value, dx, dy = _load_direction(directions, tile)
    grad_u, grad_v = load_pair(grad_uv, grad_derivatives, tile, tile.inside, 2)
    value, dx, dy = cube_faces.face_uv_vjp(value, dx, dy, cube_faces.face_of(value), grad_u, grad_v)
    _store_triple(result.vectors, 3 * tile.index, 1, value, tile.inside)
    _store_triple(result.derivatives, 6 * tile.index, 2, dx, tile.inside)
    _store_triple(result.derivatives, 6 * tile.index + 1, 2, dy, tile.inside)
