"""The rings around a cube's faces, on CUDA. Each lane works out where its texel comes from."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.arrays import load_rows, store_rows
from rastergrad.ops.blocks.scatter import launch_scatter, scatter_rows
from rastergrad.ops.runtime.definition import Backward, Tensors
from rastergrad.ops.runtime.launch import Pointer, blocks, kernel, power_of_two
from rastergrad.ops.sampling.cube_apron import Options
from rastergrad.ops.sampling.cube_kernels import cube_faces

VALUES_PER_PROGRAM = 1024


class Cubes(NamedTuple):
    """A grid over the texels of cubes with their rings."""

    programs: int
    warps: tl.constexpr
    block: tl.constexpr
    table: Pointer  # of a face without its ring
    levels: int
    face_stride: int
    ringed_count: int
    padded: tl.constexpr


def _cubes(options: Options, texels: Tensor, table: Tensor) -> Cubes:
    (faces, face_stride, padded), count = texels.shape, options.texel_count
    block = max(VALUES_PER_PROGRAM // power_of_two(max(padded, 4)), 1)
    programs = faces // 6 * blocks(count, block)
    return Cubes(programs, 4, block, table, table.shape[0], face_stride, count, padded)


def forward(options: Options, texels: Tensor, table: Tensor) -> Tensors:
    ringed = texels.new_empty(texels.shape[0] // 6, options.texel_count, texels.shape[2])
    ringed_table = table.new_empty(6, table.shape[0], 4)
    _add_aprons(_cubes(options, texels, table), ringed, ringed_table, texels)
    return ringed, ringed_table


def backward(options: Options, call: Backward) -> Tensors:
    cubes = _cubes(options, *call.inputs)
    return launch_scatter(_add_aprons_backward, cubes, call.inputs[:1], call.grads[0])


@triton.jit
def _own_texels(cubes: Cubes) -> tuple[tl.tensor, tl.tuple, tl.tuple, tl.tensor]:
    """Each lane's row of the result; three rows to average and which of them count; their share."""
    table, count, face_stride = cubes.table, cubes.ringed_count, cubes.face_stride
    per_cube = tl.cdiv(count, cubes.block)
    cube = (tl.program_id(0) // per_cube).to(tl.int64)
    item = tl.program_id(0) % per_cube * cubes.block + tl.arange(0, cubes.block)
    place, side, offset, first = item, item * 0 + 1, item * 0, count * 0
    for level in range(cubes.levels):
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
def _add_aprons(cubes: Cubes, ringed: Pointer, ringed_table: Pointer, texels: Pointer) -> None:
    row, sources, masks, share = _own_texels(cubes)
    total = load_rows(texels, sources[0], masks[0], cubes.padded)
    for k in tl.static_range(1, 3):
        total += load_rows(texels, sources[k], masks[k], cubes.padded)
    store_rows(ringed, row, total * share, masks[0], cubes.padded)
    if tl.program_id(0) == 0:
        face, field, first = tl.arange(0, 8)[:, None], tl.arange(0, 4)[None, :], cubes.levels * 0
        for level in range(cubes.levels):
            side = tl.load(cubes.table + 4 * level + 1) + 2
            entry = tl.where(field == 0, first + face * side * side, tl.where(field < 3, side, 0))
            tl.store(ringed_table + (face * cubes.levels + level) * 4 + field, entry, face < 6)
            first += 6 * side * side


@kernel
def _add_aprons_backward(cubes: Cubes, grad_texels: Pointer, grad_ringed: Pointer) -> None:
    row, sources, masks, share = _own_texels(cubes)
    grad = load_rows(grad_ringed, row, masks[0], cubes.padded) * share
    for k in tl.static_range(3):
        scatter_rows(grad_texels, sources[k], grad, masks[k], cubes.padded)
