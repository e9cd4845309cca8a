"""Directions to cube faces and UVs, on CUDA."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.tiles import Tile, load_or, load_pair, pixel_tile, store_pair, tiling
from rastergrad.ops.formulas.binder import for_triton
from rastergrad.ops.formulas.vectors import Vector
from rastergrad.ops.runtime.launch import Pointer, empty_if, kernel
from rastergrad.ops.runtime.op import Tensors
from rastergrad.ops.sampling import cube_faces as cube_formulas
from rastergrad.ops.sampling.cube import Options

cube_faces = for_triton(cube_formulas)


def forward(options: Options, directions: Tensor, derivatives: Tensor | None) -> Tensors:
    shape = directions.shape[:3]
    face, uv = directions.new_empty(shape, dtype=torch.int32), directions.new_empty(*shape, 2)
    slopes = None if derivatives is None else directions.new_empty(*shape, 2, 2)
    programs, tile = tiling(*shape)
    _cube_uv(programs, face, uv, slopes, directions, derivatives, *shape[1:], **tile)
    return face, uv, slopes


def backward(
    options: Options,
    needed: Sequence[bool],
    inputs: Sequence[Tensor],
    kept: Tensors,
    grads: Tensors,
) -> Tensors:
    shape, results = inputs[0].shape[:3], list(map(empty_if, needed, inputs))
    programs, tile = tiling(*shape)
    _cube_uv_backward(programs, *results, *grads[1:], *inputs, *shape[1:], **tile)
    return results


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
def _load_direction(
    directions: Pointer, derivatives: Pointer, tile: Tile
) -> tuple[Vector, Vector, Vector]:
    return (
        _load_triple(directions, 3 * tile.index, 1, tile.inside),
        _load_triple(derivatives, 6 * tile.index, 2, tile.inside),
        _load_triple(derivatives, 6 * tile.index + 1, 2, tile.inside),
    )


@kernel
def _cube_uv(
    out_face: Pointer,
    out_uv: Pointer,
    out_slopes: Pointer,
    directions: Pointer,
    derivatives: Pointer,
    height: tl.int32,
    width: tl.int32,
    TILE: tl.constexpr,
) -> None:
    tile = pixel_tile(height, width, TILE)
    value, dx, dy = _load_direction(directions, derivatives, tile)
    face = cube_faces.face_of(value)
    u, v = cube_faces.face_uv(value, dx, dy, face)
    tl.store(out_face + tile.index, face, tile.inside)
    store_pair(out_uv, out_slopes, tile, u, v, 2)


@kernel
def _cube_uv_backward(
    grad_directions: Pointer,
    grad_derivatives: Pointer,
    grad_uv: Pointer,
    grad_slopes: Pointer,
    directions: Pointer,
    derivatives: Pointer,
    height: tl.int32,
    width: tl.int32,
    TILE: tl.constexpr,
) -> None:
    tile = pixel_tile(height, width, TILE)
    value, dx, dy = _load_direction(directions, derivatives, tile)
    grad_u, grad_v = load_pair(grad_uv, grad_slopes, tile, tile.inside, 2)
    value, dx, dy = cube_faces.face_uv_vjp(value, dx, dy, cube_faces.face_of(value), grad_u, grad_v)
    _store_triple(grad_directions, 3 * tile.index, 1, value, tile.inside)
    _store_triple(grad_derivatives, 6 * tile.index, 2, dx, tile.inside)
    _store_triple(grad_derivatives, 6 * tile.index + 1, 2, dy, tile.inside)
