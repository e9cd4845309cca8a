"""How kernels read points, and give them their gradients."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.scatter import Group, aggregate, elect, scatter_rows
from rastergrad.ops.blocks.tiles import load_or, load_rows, stack4, unstack4
from rastergrad.ops.formulas.binder import for_triton
from rastergrad.ops.points import discs as disc_formulas
from rastergrad.ops.points.coverage import Coverage, Geometry
from rastergrad.ops.points.discs import Box, Disc, Frame, Point
from rastergrad.ops.runtime.launch import Pointer, batch_stride

discs = for_triton(disc_formulas)

# The key that sorts last.
UNUSED = tl.constexpr(2**63 - 1)


class Cloud(NamedTuple):
    clip: Pointer
    radii: Pointer
    count: tl.tensor
    radii_stride: tl.tensor  # a `value_stride`
    radius: tl.tensor  # of all points, unless there are `radii`
    frame: Frame


def cloud_scalars(options: Coverage, geometry: Geometry) -> tuple[Any, ...]:
    """The arguments that make a `Cloud`, after its two pointers."""
    return geometry.clip.shape[1], value_stride(geometry.radii), options.radius, *options.frame


def value_stride(values: Tensor | None) -> int:
    """The `batch_stride` of `values` [1 or B, 1 or P]; its complement if a view has only one."""
    stride = batch_stride(values)
    return -1 - stride if values is not None and values.shape[1] == 1 else stride


@triton.jit
def value_row(stride: tl.tensor, view: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.where(stride < 0, view * (-1 - stride), view * stride + index)


def feature_stride(features: Tensor) -> int:
    """Rows from one view to the next in `features` [P, C] or [1 or B, P, C]."""
    return batch_stride(features) if features.dim() == 3 else 0


@triton.jit
def load_point(cloud: Cloud, view: tl.tensor, index: tl.tensor, mask: tl.tensor) -> Point:
    """Masked lanes get values that are safe to divide by."""
    x, y, z, w = unstack4(load_rows(cloud.clip, view * cloud.count + index, mask, 4))
    radius = load_or(cloud.radii, value_row(cloud.radii_stride, view, index), mask, cloud.radius)
    return Point(x, y, z, tl.where(mask, w, 1.0), tl.where(mask, radius, 1.0))


@triton.jit
def own_discs(
    cloud: Cloud, near: tl.tensor, far: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, Disc, Box]:
    """With a program for each block of points in each view: its view, points, discs and boxes."""
    per_view = tl.cdiv(cloud.count, BLOCK)
    view = (tl.program_id(0) // per_view).to(tl.int64)
    index = tl.program_id(0) % per_view * BLOCK + tl.arange(0, BLOCK)
    point = load_point(cloud, view, index, index < cloud.count)
    disc = discs.project(point, cloud.frame)
    shown = (index < cloud.count) & discs.may_show(point, disc, near, far)
    return view, index, disc, discs.bounding_box(disc, shown, cloud.frame)


@triton.jit
def depth_rank(depth: tl.tensor) -> tl.tensor:
    """An int64 within int32's range that sorts as `depth` does."""
    bits = depth.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64)


@triton.jit
def crowd_of(point: tl.tensor, mask: tl.tensor) -> Group:
    """The lanes that share one of their points, as all do under a large one."""
    group: Group = elect(mask & (point == tl.max(tl.where(mask, point, -1))))
    return group


@triton.jit
def scatter_pooled(
    target: Pointer,
    row: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    group: Group,
    COUNT: tl.constexpr,
) -> None:
    scatter_rows(target, row, aggregate(values, group), mask & ~group.followers, COUNT)


@triton.jit
def scatter_clip(
    target: Pointer, row: tl.tensor, grad: Point, mask: tl.tensor, group: Group
) -> None:
    scatter_pooled(target, row, stack4(grad.x, grad.y, grad.z, grad.w), mask, group, 4)
