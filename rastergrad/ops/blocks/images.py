"""How kernels read and write a tile of an image, in either layout."""

import triton
import triton.language as tl

from rastergrad.ops.blocks.arrays import lanes_for, load_rows, stack4, store_rows, unstack4
from rastergrad.ops.blocks.tiles import Tile
from rastergrad.ops.formulas.varying import Varying
from rastergrad.ops.runtime.launch import Pointer


@triton.jit
def _plane_offsets(tile: Tile, mask: tl.tensor, COUNT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    lane = tl.arange(0, lanes_for(COUNT))[None, :]
    planes = (tile.view * (COUNT - 1) + lane) * tile.height * tile.width
    return tile.index[:, None] + planes, mask[:, None] & (lane < COUNT)


@triton.jit
def load_planes(array: Pointer, tile: Tile, mask: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """As `load_rows`, for the tile's pixels of a [B, COUNT, H, W] array."""
    offsets, mask = _plane_offsets(tile, mask, COUNT)
    return tl.load(array + offsets, mask, other=0.0).to(tl.float32)


@triton.jit
def store_planes(array: Pointer, tile: Tile, values: tl.tensor, COUNT: tl.constexpr) -> None:
    offsets, mask = _plane_offsets(tile, tile.inside, COUNT)
    tl.store(array + offsets, values, mask)


@triton.jit
def load_image(
    image: Pointer, tile: Tile, mask: tl.tensor, CHANNELS: tl.constexpr, PLANAR: tl.constexpr
) -> tl.tensor:
    if PLANAR:
        return load_planes(image, tile, mask, CHANNELS)
    else:
        return load_rows(image, tile.index, mask, CHANNELS)


@triton.jit
def store_image(
    image: Pointer, tile: Tile, values: tl.tensor, CHANNELS: tl.constexpr, PLANAR: tl.constexpr
) -> None:
    if PLANAR:
        store_planes(image, tile, values, CHANNELS)
    else:
        store_rows(image, tile.index, values, tile.inside, CHANNELS)


@triton.jit
def load_pair(
    values: Pointer, derivatives: Pointer, tile: Tile, mask: tl.tensor, CHANNELS: tl.constexpr
) -> tuple[Varying, Varying]:
    """Two quantities from [B, H, W, CHANNELS] and [B, H, W, 2, 2]; zeros for a missing array."""
    zero = tl.zeros(mask.shape, tl.float32)
    a, b, a_dx, a_dy, b_dx, b_dy = zero, zero, zero, zero, zero, zero
    if values is not None:
        a, b = tl.split(load_rows(values, tile.index * (CHANNELS // 2), mask, 2))
    if derivatives is not None:
        a_dx, a_dy, b_dx, b_dy = unstack4(load_rows(derivatives, tile.index, mask, 4))
    return Varying(a, a_dx, a_dy), Varying(b, b_dx, b_dy)


@triton.jit
def store_pair(
    values: Pointer,
    derivatives: Pointer,
    tile: Tile,
    a: Varying,
    b: Varying,
    CHANNELS: tl.constexpr,
) -> None:
    """The reverse of `load_pair`. With four channels, the last two get zeros."""
    if values is not None:
        zero = tl.zeros_like(a.value)
        rows = tl.join(a.value, b.value) if CHANNELS == 2 else stack4(a.value, b.value, zero, zero)
        store_rows(values, tile.index, rows, tile.inside, CHANNELS)
    if derivatives is not None:
        store_rows(derivatives, tile.index, stack4(a.dx, a.dy, b.dx, b.dy), tile.inside, 4)
