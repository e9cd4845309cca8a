"""Placing points on CUDA."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.row_blocks import (
    Block,
    block_programs,
    load_finite,
    load_vector,
    own_block,
    store_vector,
    vector_where,
)
from rastergrad.ops.blocks.scatter import elect, launch_scatter, pool, scatter_rows
from rastergrad.ops.blocks.tiles import load_rows, stack4, unstack4
from rastergrad.ops.formulas import vectors as vector_formulas
from rastergrad.ops.formulas.binder import for_triton
from rastergrad.ops.formulas.vectors import Vector
from rastergrad.ops.runtime.launch import Pointer, empty_if, kernel
from rastergrad.ops.runtime.op import Tensors
from rastergrad.ops.transforms import rotations as rotation_formulas
from rastergrad.ops.transforms.placement import Options
from rastergrad.ops.transforms.rotations import Quaternion

vectors, quaternions = for_triton(vector_formulas), for_triton(rotation_formulas)


def forward(options: Options, *inputs: Tensor) -> Tensors:
    result = inputs[0].new_empty(inputs[0].shape)
    programs, arguments = _layout(inputs)
    _place(programs, result, *arguments)
    return (result,)


def backward(
    options: Options,
    needed: Sequence[bool],
    inputs: Sequence[Tensor],
    kept: Tensors,
    grads: Tensors,
) -> Tensors:
    grad_points = empty_if(needed[0], inputs[0])
    programs, arguments = _layout(inputs)
    poses = [inputs[position] if needed[position] else None for position in (1, 2, 3)]
    return grad_points, *launch_scatter(
        _place_backward, programs, poses, grad_points, grads[0], *arguments
    )


def _layout(inputs: Sequence[Tensor]) -> tuple[int, tuple[Any, ...]]:
    points, _, _, scales, _ = inputs
    batch, count = points.shape[0] if points.dim() == 3 else 1, points.shape[-2]
    return block_programs(batch, count), (*inputs, count, scales.numel())


@triton.jit
def _owner(owners: Pointer, pose_count: tl.tensor, block: Block) -> tl.tensor:
    if owners is None:
        return tl.zeros_like(block.index)
    else:
        owner = tl.load(owners + block.index, block.exists, other=0)
        valid = (owner >= 0) & (owner < pose_count)
        tl.device_assert(valid | ~block.exists, "an owner is out of range")
        return tl.where(valid, owner, 0).to(tl.int32)


@triton.jit
def _load_rotation(rotations: Pointer, owner: tl.tensor, mask: tl.tensor) -> Quaternion:
    real, x, y, z = unstack4(load_rows(rotations, owner, mask, 4))
    return Quaternion(real, Vector(x, y, z))


@kernel
def _place(
    result: Pointer,
    points: Pointer,
    rotations: Pointer,
    translations: Pointer,
    scales: Pointer,
    owners: Pointer,
    count: tl.int32,
    pose_count: tl.int32,
) -> None:
    block = own_block(count)
    point, finite = load_finite(points, block.row, block.exists)
    owner = _owner(owners, pose_count, block)
    turned = quaternions.turned(_load_rotation(rotations, owner, finite), point)
    scaled = vectors.times(turned, tl.load(scales + owner, finite, other=0.0))
    moved = vectors.plus(scaled, load_vector(translations, owner, finite))
    store_vector(result, block.row, vector_where(finite, moved, float("nan")), block.exists)


@triton.jit
def _add_to_poses(
    target: Pointer, owner: tl.tensor, values: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr
) -> None:
    """A block mostly holds the points of one or two objects, each of which adds once."""
    if target is not None:
        for last in tl.static_range(2):
            crowd = elect(mask & (owner == (tl.max(owner) if last else tl.min(owner))))
            values, mask = pool(values, crowd), mask & ~crowd.relieved
        scatter_rows(target, owner, values, mask, COUNT)


@kernel
def _place_backward(
    grad_rotations: Pointer,
    grad_translations: Pointer,
    grad_scales: Pointer,
    grad_points: Pointer,
    grad_result: Pointer,
    points: Pointer,
    rotations: Pointer,
    translations: Pointer,
    scales: Pointer,
    owners: Pointer,
    count: tl.int32,
    pose_count: tl.int32,
) -> None:
    block = own_block(count)
    point, finite = load_finite(points, block.row, block.exists)
    owner = _owner(owners, pose_count, block)
    rotation, grad = (
        _load_rotation(rotations, owner, finite),
        load_vector(grad_result, block.row, finite),
    )
    grad_turned = vectors.times(grad, tl.load(scales + owner, finite, other=0.0))
    grad_rotation, grad_point = quaternions.turned_vjp(rotation, point, grad_turned)
    if grad_points is not None:
        store_vector(grad_points, block.row, grad_point, block.exists)
    grad_scale = vectors.inner(grad, quaternions.turned(rotation, point))
    _add_to_poses(
        grad_rotations, owner, stack4(grad_rotation.real, *grad_rotation.imaginary), finite, 4
    )
    _add_to_poses(grad_translations, owner, stack4(*grad, grad_scale), finite, 3)
    _add_to_poses(grad_scales, owner, grad_scale[:, None], finite, 1)
