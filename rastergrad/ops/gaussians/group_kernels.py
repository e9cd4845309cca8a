"""What both passes of the blend do: walk a tile's Gaussians, and weigh them at its pixels.

A program is one warp. It loads a batch of Gaussians, one in each lane, and blends that in groups,
as blocks of [Gaussians, pixels]. A thread holds all of a pixel's Gaussians, so the transmittance
is a product within the thread, and moving a row costs nothing.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from rastergrad.ops.blocks.broadcasts import Published, from_lanes, publish
from rastergrad.ops.gaussians import footprints
from rastergrad.ops.gaussians.footprints import Falloff, Footprint
from rastergrad.ops.gaussians.list_kernels import (
    PATCHES,
    Lists,
    Pick,
    Screen,
    Splats,
    formulas,
    load_splat,
    next_pick,
    reaches_of,
)
from rastergrad.ops.runtime.launch import Pointer

GROUP = tl.constexpr(16)
# Up to so many channels are multiplied one by one, and more by tensor cores.
FEW_CHANNELS = tl.constexpr(4)
MIN_TRANSMITTANCE = tl.constexpr(footprints.MIN_TRANSMITTANCE)
_STEEP = tl.constexpr(2.0**40)  # takes the least step above that past 1


class Blend(NamedTuple):
    """What both passes are given."""

    splats: Splats
    screen: Screen
    lists: Lists
    near: Pointer  # [B, H, W]
    far: Pointer
    first_disc: int
    has_discs: tl.constexpr
    lanes: tl.constexpr  # for the channels
    precision: tl.constexpr  # that gives products of matrices float32's


class Image(NamedTuple):
    """Or its gradient."""

    color: Pointer
    alpha: Pointer


class Tile(NamedTuple):
    view: tl.tensor  # [] int64
    x: tl.tensor  # [] its middle, in pixels
    y: tl.tensor
    reaches: tl.tensor  # [] its row of `Lists.reaches`
    pixel: tl.tensor  # [P] int64, into the flattened [B, H, W]
    inside: tl.tensor  # [P]


class Batch(NamedTuple):
    """Two groups, a Gaussian for each lane; zeros past the list's end."""

    pick: Pick
    x: tl.tensor  # [32]
    y: tl.tensor
    footprint: Footprint
    channels: tl.tuple  # of the features, if they are few


class Group(NamedTuple):
    index: tl.tensor  # [G] as in `Pick`
    falloff: Falloff  # [G, 1], about the tile's middle
    channels: tl.tuple  # [G, 1]


@triton.jit
def tile_of(blend: Blend, number: tl.tensor) -> Tile:
    """Tiles are numbered cell by cell."""
    side: tl.constexpr = blend.screen.tile
    cell, cells = number // (PATCHES * PATCHES), blend.screen.cells
    view = (cell // (cells.across * cells.down)).to(tl.int64)
    row = cell // cells.across % cells.down * PATCHES + number // PATCHES % PATCHES
    column = cell % cells.across * PATCHES + number % PATCHES
    lane = tl.arange(0, side * side)
    y, x = row * side + lane // side, column * side + lane % side
    pixel = (view * blend.screen.height + y) * blend.screen.width + x
    inside = (y < blend.screen.height) & (x < blend.screen.width)
    reaches = reaches_of(blend.lists, row, column)
    return Tile(view, (column + 0.5) * side, (row + 0.5) * side, reaches, pixel, inside)


@triton.jit
def pixel_offsets(SIDE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The x and y [P] of a tile's pixels, from its middle."""
    lane = tl.arange(0, SIDE * SIDE)
    return lane % SIDE - (SIDE - 1) / 2, lane // SIDE - (SIDE - 1) / 2


@triton.jit
def load_ahead(blend: Blend, tile: Tile, pick: Pick, end: tl.tensor) -> tuple[Batch, Pick]:
    """Loads the picked Gaussians, and picks those after them, while an earlier batch is blended."""
    exists, features = pick.index >= 0, _features_at(blend, tile, pick.index)
    row = tile.view * blend.splats.per_view + pick.index
    x, y, footprint = load_splat(blend.splats, row, exists)
    channels: tl.tuple = ()
    if blend.lanes == FEW_CHANNELS:
        for channel in tl.static_range(blend.splats.channels):
            channels += (tl.load(features + channel, exists, other=0.0).to(tl.float32),)
    following = next_pick(blend.lists, tile.reaches, tl.max(pick.after), end)
    return Batch(pick, x, y, footprint, channels), following


@triton.jit
def first_batch(blend: Blend, tile: Tile, start: tl.tensor, end: tl.tensor) -> tuple[Batch, Pick]:
    batch, pick = load_ahead(blend, tile, next_pick(blend.lists, tile.reaches, start, end), end)
    return batch, pick


@triton.jit
def size_of(batch: Batch) -> tl.tensor:
    return tl.sum((batch.pick.index >= 0).to(tl.int32))


@triton.jit
def for_all_pixels(batch: Batch, tile: Tile) -> Published:
    """The batch's falloffs, and then its channels."""
    falloff = formulas.falloff_of(batch.footprint, batch.x - tile.x, batch.y - tile.y)
    return Published(*publish(falloff + batch.channels))


@triton.jit
def group_of(batch: Batch, published: Published, first: tl.tensor) -> Group:
    """From the batch's lane `first` on."""
    lanes = first + tl.arange(0, GROUP)
    columns = [field[:, None] for field in from_lanes(published, lanes)]
    return Group(tl.gather(batch.pick.index, lanes, 0), Falloff(*columns[:6]), columns[6:])


@triton.jit
def _features_at(blend: Blend, tile: Tile, index: tl.tensor) -> tl.tensor:
    row = tile.view * blend.splats.feature_stride + index
    return blend.splats.features + row * blend.splats.channels


@triton.jit
def load_features(blend: Blend, tile: Tile, group: Group) -> tl.tensor:
    """[G, lanes] in float32, where the channels are many."""
    index, channel = group.index[:, None], tl.arange(0, blend.lanes)[None, :]
    present = (index >= 0) & (channel < blend.splats.channels)
    return tl.load(_features_at(blend, tile, index) + channel, present, 0.0).to(tl.float32)


@triton.jit
def any_of(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32)) > 0


@triton.jit
def is_disc(blend: Blend, group: Group) -> tl.tensor:
    """[G, 1]."""
    return group.index[:, None] >= blend.first_disc


@triton.jit
def alphas(blend: Blend, tile: Tile, group: Group) -> tl.tensor:
    """[G, P]."""
    x, y = pixel_offsets(blend.screen.tile)
    x, y, falloff = x[None, :], y[None, :], group.falloff
    alpha = formulas.alpha_at(falloff, x, y)
    if blend.has_discs:
        alpha = tl.where(is_disc(blend, group), formulas.disc_alpha_at(falloff, x, y), alpha)
    if blend.near is not None or blend.far is not None:
        row = tile.view * blend.splats.per_view + group.index
        depth = tl.load(blend.splats.depths + row, group.index >= 0, other=0.0)[:, None]
    if blend.near is not None:
        alpha = tl.where(depth >= tl.load(blend.near + tile.pixel, tile.inside)[None, :], alpha, 0)
    if blend.far is not None:
        alpha = tl.where(depth < tl.load(blend.far + tile.pixel, tile.inside)[None, :], alpha, 0)
    return alpha


@triton.jit
def sum_where(mask: tl.tensor, block: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Adding -0.0 changes nothing, so the compiler drops the terms that it knows to be masked."""
    minus_zero = tl.full([], 0x80000000, tl.uint32).to(tl.float32, bitcast=True)
    return tl.sum(tl.where(mask, block, minus_zero), AXIS)


@triton.jit
def row_of(block: tl.tensor, ROW: tl.constexpr) -> tl.tensor:
    return sum_where(tl.arange(0, block.shape[0])[:, None] == ROW, block, 0)


@triton.jit
def weights(alpha: tl.tensor, transmittance: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The alphas [G, P] again, but 0 where a pixel has ended; each Gaussian's share [G, P] of the
    pixel; and the transmittance [P] behind them all."""
    row = tl.arange(0, GROUP)
    is_first, is_previous = row[:, None] == 0, row[:, None, None] - 1 == row[None, :, None]
    behind = tl.cumprod(tl.where(is_first, transmittance[None, :], 1.0) * (1 - alpha), 0)
    moved_down = sum_where(is_previous, behind[None, :, :], 1)
    before = tl.where(is_first, transmittance[None, :], moved_down)
    # 1 or 0, in one instruction. Comparisons would spill their predicates.
    alpha *= tl.clamp(behind * _STEEP - MIN_TRANSMITTANCE * _STEEP, 0.0, 1.0)
    return alpha, alpha * before, row_of(behind, GROUP - 1)
