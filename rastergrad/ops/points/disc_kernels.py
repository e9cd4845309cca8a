"""How kernels read points, and give them their gradients."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.arrays import load_or, load_rows, unstack4
from rastergrad.ops.blocks.scatter import Group, aggregate, elect, scatter_rows
from rastergrad.ops.blocks.tiles import Tile
from rastergrad.ops.formulas.binder import for_triton
from rastergrad.ops.points import discs as disc_formulas
from rastergrad.ops.points.coverage import Coverage, Geometry
from rastergrad.ops.points.discs import Box, Disc, Frame, Point
from rastergrad.ops.runtime.launch import Pointer, batch_stride

discs = for_triton(disc_formulas)

# The key that sorts last.
UNUSED = tl.constexpr(2**63 - 1)
INF = tl.constexpr(float("inf"))


class PerPoint(NamedTuple):
    """A number for each point in each view."""

    each: Pointer  # [1 or B, 1 or P]
    view_stride: int
    point_stride: int
    common: float  # for all, if `each` is None


class Cloud(NamedTuple):
    """The points of all views. See `Coverage` and `Geometry`."""

    clip: Pointer
    size: int  # points in each view
    radii: PerPoint
    frame: Frame
    near: float
    far: float
    k: int


class DepthMaps(NamedTuple):
    """Bounds [1 or B, H, W] for each pixel, or None."""

    near: Pointer
    far: Pointer
    near_stride: int  # rows from one view to the next
    far_stride: int


def per_point(each: Tensor | None, common: float) -> PerPoint:
    return PerPoint(each, batch_stride(each), int(each is not None and each.shape[1] > 1), common)


def cloud_of(options: Coverage, geometry: Geometry) -> Cloud:
    clip, radii = geometry.clip, per_point(geometry.radii, options.radius)
    return Cloud(clip, clip.shape[1], radii, options.frame, options.near, options.far, options.k)


def depth_maps(geometry: Geometry) -> DepthMaps:
    near, far = geometry.near, geometry.far
    return DepthMaps(near, far, batch_stride(near), batch_stride(far))


def feature_stride(features: Tensor) -> int:
    """Rows from one view to the next in `features` [P, C] or [1 or B, P, C]."""
    return batch_stride(features) if features.dim() == 3 else 0


@triton.jit
def row_of(numbers: PerPoint, view: tl.tensor, index: tl.tensor) -> tl.tensor:
    return view * numbers.view_stride + index * numbers.point_stride


@triton.jit
def load_point(cloud: Cloud, view: tl.tensor, index: tl.tensor, mask: tl.tensor) -> Point:
    """Masked lanes get values that are safe to divide by."""
    x, y, z, w = unstack4(load_rows(cloud.clip, view * cloud.size + index, mask, 4))
    radius = load_or(cloud.radii.each, row_of(cloud.radii, view, index), mask, cloud.radii.common)
    return Point(x, y, z, tl.where(mask, w, 1.0), tl.where(mask, radius, 1.0))


@triton.jit
def load_depth_bounds(maps: DepthMaps, tile: Tile) -> tuple[tl.tensor, tl.tensor]:
    near = (tile.view * maps.near_stride + tile.row) * tile.width + tile.column
    far = (tile.view * maps.far_stride + tile.row) * tile.width + tile.column
    return load_or(maps.near, near, tile.inside, -INF), load_or(maps.far, far, tile.inside, INF)


@triton.jit
def own_discs(cloud: Cloud, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, Disc, Box]:
    """With a program for each block of points in each view: its view, points, discs and boxes."""
    per_view = tl.cdiv(cloud.size, BLOCK)
    view = (tl.program_id(0) // per_view).to(tl.int64)
    index = tl.program_id(0) % per_view * BLOCK + tl.arange(0, BLOCK)
    point = load_point(cloud, view, index, index < cloud.size)
    disc = discs.project(point, cloud.frame)
    shown = (index < cloud.size) & discs.may_show(point, disc, cloud.near, cloud.far)
    return view, index, disc, discs.bounding_box(disc, shown, cloud.frame)


@triton.jit
def as_column(disc: Disc) -> Disc:
    """Discs [N] as [N, 1], to meet a row of pixels."""
    return Disc(disc.x[:, None], disc.y[:, None], disc.radius[:, None], disc.depth[:, None])


@triton.jit
def depth_rank(depth: tl.tensor) -> tl.tensor:
    """An int64 within int32's range that sorts as `depth` does."""
    bits = depth.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64)


@triton.jit
def group_of(point: tl.tensor, mask: tl.tensor) -> Group:
    """The lanes that share one of their points, as all do under a large one."""
    group: Group = elect(mask & (point == tl.max(tl.where(mask, point, -1))))
    return group


@triton.jit
def scatter_grouped(
    target: Pointer, row: tl.tensor, rows: tl.tensor, mask: tl.tensor, group: Group
) -> None:
    """Adds `rows` [N, C] to a [*, C] target."""
    scatter_rows(target, row, aggregate(rows, group), mask & ~group.followers, rows.shape[1])
