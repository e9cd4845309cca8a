"""The rings around a cube's faces, on CUDA. Each lane works out where its texel comes from."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.scatter import launch_scatter, scatter_add
from rastergrad.ops.blocks.tiles import load_rows, row_offsets, store_rows
from rastergrad.ops.runtime.launch import Pointer, blocks, kernel, power_of_two
from rastergrad.ops.runtime.op import Tensors
from rastergrad.ops.sampling.cube_apron import Options
from rastergrad.ops.sampling.cube_kernels import cube_faces

VALUES_PER_PROGRAM = 1024


def forward(options: Options, texels: Tensor, table: Tensor) -> Tensors:
    ringed = texels.new_empty(texels.shape[0] // 6, options.texel_count, texels.shape[2])
    ringed_table = table.new_empty(6, table.shape[0], 4)
    programs, scalars, constants = _layout(options, texels, table)
    _add_aprons(programs, ringed, ringed_table, texels, table, *scalars, **constants)
    return ringed, ringed_table


def backward(
    options: Options,
    needed: Sequence[bool],
    inputs: Sequence[Tensor],
    kept: Tensors,
    grads: Tensors,
) -> Tensors:
    texels, table = inputs
    programs, scalars, constants = _layout(options, texels, table)
    return launch_scatter(
        _add_aprons_backward, programs, [texels], grads[0], table, *scalars, **constants
    )


def _layout(
    options: Options, texels: Tensor, table: Tensor
) -> tuple[int, tuple[int, ...], dict[str, Any]]:
    faces, face_stride, padded = texels.shape
    block = max(VALUES_PER_PROGRAM // power_of_two(max(padded, 4)), 1)
    scalars = options.texel_count, face_stride, table.shape[0]
    return (
        faces // 6 * blocks(options.texel_count, block),
        scalars,
        {"PADDED": padded, "BLOCK": block},
    )


@triton.jit
def _own_texels(
    table: Pointer, count: tl.tensor, face_stride: tl.tensor, levels: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tuple, tl.tuple, tl.tensor]:
    """Each lane's row of the result; three rows to average and which of them count; their share."""
    per_cube = tl.cdiv(count, BLOCK)
    cube = (tl.program_id(0) // per_cube).to(tl.int64)
    item = tl.program_id(0) % per_cube * BLOCK + tl.arange(0, BLOCK)
    place, side, offset, first = item, item * 0 + 1, item * 0, count * 0
    for level in range(levels):
        reached, level_side = item >= first, tl.load(table + 4 * level + 1)
        place, side = tl.where(reached, item - first, place), tl.where(reached, level_side, side)
        offset = tl.where(reached, tl.load(table + 4 * level), offset)
        first += 6 * (level_side + 2) * (level_side + 2)
    line, column = place // (side + 2), place % (side + 2) - 1
    face, row = line // (side + 2), line % (side + 2) - 1
    inner_row = tl.minimum(tl.maximum(row, 0), side - 1)
    inner_column = tl.minimum(tl.maximum(column, 0), side - 1)
    exists, corner = item < count, (row != inner_row) & (column != inner_column)
    base, own_column = cube * 6 * face_stride + offset, tl.where(corner, inner_column, column)
    sources = (
        base + cube_faces.texel_at(face, row, own_column, side, face_stride),
        base + cube_faces.texel_at(face, inner_row, column, side, face_stride),
        base + (face * face_stride + inner_row * side + inner_column),
    )
    masks = exists, exists & corner, exists & corner
    return cube * count + item, sources, masks, tl.where(corner, 1 / 3, 1.0)[:, None]


@kernel
def _add_aprons(
    ringed: Pointer,
    ringed_table: Pointer,
    texels: Pointer,
    table: Pointer,
    count: tl.int32,
    face_stride: tl.int32,
    levels: tl.int32,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, sources, masks, share = _own_texels(table, count, face_stride, levels, BLOCK)
    total = load_rows(texels, sources[0], masks[0], PADDED)
    for k in tl.static_range(1, 3):
        total += load_rows(texels, sources[k], masks[k], PADDED)
    store_rows(ringed, row, total * share, masks[0], PADDED)
    if tl.program_id(0) == 0:
        face, field, first = tl.arange(0, 8)[:, None], tl.arange(0, 4)[None, :], count * 0
        for level in range(levels):
            side = tl.load(table + 4 * level + 1) + 2
            entry = tl.where(field == 0, first + face * side * side, tl.where(field < 3, side, 0))
            tl.store(ringed_table + (face * levels + level) * 4 + field, entry, face < 6)
            first += 6 * side * side


@kernel
def _add_aprons_backward(
    grad_texels: Pointer,
    grad_ringed: Pointer,
    table: Pointer,
    count: tl.int32,
    face_stride: tl.int32,
    levels: tl.int32,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, sources, masks, share = _own_texels(table, count, face_stride, levels, BLOCK)
    grad = load_rows(grad_ringed, row, masks[0], PADDED) * share
    for k in tl.static_range(3):
        offsets, mask = row_offsets(sources[k], masks[k], PADDED)
        scatter_add(grad_texels, offsets, grad, mask)
