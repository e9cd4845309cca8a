"""Area vectors on CUDA: a lane for each face."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.row_blocks import (
    Block,
    block_programs,
    load_vector,
    own_block,
    store_vector,
)
from rastergrad.ops.blocks.scatter import launch_scatter, ordered_sums, scatter_rows
from rastergrad.ops.blocks.tiles import stack4
from rastergrad.ops.formulas import vectors as vector_formulas
from rastergrad.ops.formulas.binder import for_triton
from rastergrad.ops.formulas.vectors import Vector
from rastergrad.ops.runtime.launch import Pointer, kernel
from rastergrad.ops.runtime.op import Tensors
from rastergrad.ops.triangles import areas as area_formulas
from rastergrad.ops.triangles.corner_kernels import Indexed, Rows, corner_rows
from rastergrad.ops.triangles.normals import Options

areas, vectors = for_triton(area_formulas), for_triton(vector_formulas)


def forward(options: Options, vertices: Tensor, faces: Tensor) -> Tensors:
    programs, arguments = _layout(vertices, faces)

    def launch(result: Tensor) -> None:
        _area_vectors(programs, result, *arguments, AT_VERTICES=options.at_vertices)

    if options.at_vertices:
        return tuple(ordered_sums(launch, [vertices]))  # a forward result must repeat to the bit
    launch(result := vertices.new_empty(*vertices.shape[:-2], faces.shape[0], 3))
    return (result,)


def backward(
    options: Options,
    needed: Sequence[bool],
    inputs: Sequence[Tensor],
    kept: Tensors,
    grads: Tensors,
) -> Tensors:
    programs, arguments = _layout(*inputs)
    return launch_scatter(
        _area_vectors_backward,
        programs,
        inputs[:1],
        *(grads[0], *arguments),
        AT_VERTICES=options.at_vertices,
    )


def _layout(vertices: Tensor, faces: Tensor) -> tuple[int, tuple[Any, ...]]:
    programs = block_programs(vertices.shape[0] if vertices.dim() == 3 else 1, faces.shape[0])
    return programs, (vertices, faces, faces.shape[0], vertices.shape[-2])


@triton.jit
def _own_faces(
    vertices: Pointer, faces: Pointer, face_count: tl.tensor, vertex_count: tl.tensor
) -> tuple[Block, Rows, Vector, Vector, Vector]:
    block = own_block(face_count)
    mesh = Indexed(faces, face_count, face_count * 0, vertex_count, vertex_count)
    rows = corner_rows(mesh, block.view, tl.where(block.exists, block.index, -1))
    a, b = load_vector(vertices, rows.a, rows.valid), load_vector(vertices, rows.b, rows.valid)
    return block, rows, a, b, load_vector(vertices, rows.c, rows.valid)


@triton.jit
def _add_to_corners(target: Pointer, rows: Rows, a: Vector, b: Vector, c: Vector) -> None:
    scatter_rows(target, rows.a, stack4(*a, a.x), rows.valid, 3)
    scatter_rows(target, rows.b, stack4(*b, b.x), rows.valid, 3)
    scatter_rows(target, rows.c, stack4(*c, c.x), rows.valid, 3)


@kernel
def _area_vectors(
    result: Pointer,
    vertices: Pointer,
    faces: Pointer,
    face_count: tl.int32,
    vertex_count: tl.int32,
    AT_VERTICES: tl.constexpr,
) -> None:
    block, rows, a, b, c = _own_faces(vertices, faces, face_count, vertex_count)
    area = areas.area_vector(a, b, c)
    if AT_VERTICES:
        _add_to_corners(result, rows, area, area, area)
    else:
        store_vector(result, block.row, area, block.exists)


@kernel
def _area_vectors_backward(
    grad_vertices: Pointer,
    grad_result: Pointer,
    vertices: Pointer,
    faces: Pointer,
    face_count: tl.int32,
    vertex_count: tl.int32,
    AT_VERTICES: tl.constexpr,
) -> None:
    block, rows, a, b, c = _own_faces(vertices, faces, face_count, vertex_count)
    if AT_VERTICES:
        grad = load_vector(grad_result, rows.a, rows.valid)
        grad = vectors.plus(grad, load_vector(grad_result, rows.b, rows.valid))
        grad = vectors.plus(grad, load_vector(grad_result, rows.c, rows.valid))
    else:
        grad = load_vector(grad_result, block.row, rows.valid)
    _add_to_corners(grad_vertices, rows, *areas.area_vector_vjp(a, b, c, grad))
