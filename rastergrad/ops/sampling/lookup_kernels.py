"""Texture lookup on CUDA."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.core.launch import Pointer, batch_stride, empty_if, kernel
from rastergrad.ops.core.op import Tensors
from rastergrad.ops.core.scatter import elect, launch_scatter, pool
from rastergrad.ops.core.tiles import (
    Tile,
    any_lane,
    load_or,
    load_pair,
    load_rows,
    pixel_tile,
    store_pair,
    store_rows,
    tiling,
)
from rastergrad.ops.sampling.filter_kernels import (
    Mipmaps,
    Query,
    gather,
    make_query,
    query_vjp,
)
from rastergrad.ops.sampling.lookup import Options
from rastergrad.ops.sampling.transpose_kernels import scatter


def forward(options: Options, texels: Tensor, table: Tensor, uv: Tensor, *maps: Tensor) -> Tensors:
    color = uv.new_empty(*uv.shape[:3], options.channels)
    programs, scalars, constants = layout(options, texels, table, uv.shape[:3])
    _lookup(programs, color, texels, table, uv, *maps, *scalars, **constants)
    return (color,)


def backward(
    options: Options,
    needed: Sequence[bool],
    inputs: Sequence[Tensor],
    kept: Tensors,
    grads: Tensors,
) -> Tensors:
    texels, table, uv, *_ = inputs
    grad_maps = [empty_if(needed[position], inputs[position]) for position in (2, 3, 4)]
    programs, scalars, constants = layout(options, texels, table, uv.shape[:3])
    (grad_texels,) = launch_scatter(
        _lookup_backward,
        programs,
        [texels if needed[0] else None],
        *(*grad_maps, grads[0], *inputs, *scalars),
        **constants,
    )
    return grad_texels, None, *grad_maps


def layout(
    options: Options, texels: Tensor, table: Tensor, pixels: Sequence[int]
) -> tuple[int, tuple[float, ...], dict[str, Any]]:
    """The programs, scalars and constants of a kernel that looks up [B, H, W] pixels."""
    batch, height, width = pixels
    programs, tile = tiling(batch, height, width, options.channels)
    scalars = batch_stride(texels), table.shape[0] - 1, options.bias, height, width
    channels = {"CHANNELS": options.channels, "PADDED": texels.shape[2]}
    return programs, scalars, {"SAMPLER": options.sampler, **channels, **tile}


@triton.jit
def _active(mask: Pointer, tile: Tile) -> tl.tensor:
    return tile.inside & (load_or(mask, tile.index, tile.inside, 1) != 0)


@kernel
def _lookup(
    out_color: Pointer,
    texels: Pointer,
    table: Pointer,
    uv: Pointer,
    derivatives: Pointer,
    bias_map: Pointer,
    mask: Pointer,
    texel_stride: tl.int32,
    last_level: tl.int32,
    bias: tl.float32,
    height: tl.int32,
    width: tl.int32,
    SAMPLER: tl.constexpr,
    CHANNELS: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = pixel_tile(height, width, TILE)
    mipmaps, active = Mipmaps(table, tile.view * texel_stride, last_level), _active(mask, tile)
    u, v = load_pair(uv, derivatives, tile, active)
    query = make_query(mipmaps, u, v, load_or(bias_map, tile.index, active, bias), active, SAMPLER)
    color = gather(texels, mipmaps, query, SAMPLER, PADDED)
    store_rows(out_color, tile.index, color, tile.inside, CHANNELS)


@kernel
def _lookup_backward(
    grad_texels: Pointer,
    grad_uv: Pointer,
    grad_derivatives: Pointer,
    grad_bias: Pointer,
    grad_color: Pointer,
    texels: Pointer,
    table: Pointer,
    uv: Pointer,
    derivatives: Pointer,
    bias_map: Pointer,
    mask: Pointer,
    texel_stride: tl.int32,
    last_level: tl.int32,
    bias: tl.float32,
    height: tl.int32,
    width: tl.int32,
    SAMPLER: tl.constexpr,
    CHANNELS: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = pixel_tile(height, width, TILE)
    mipmaps, active = Mipmaps(table, tile.view * texel_stride, last_level), _active(mask, tile)
    grad = load_rows(grad_color, tile.index, active, CHANNELS)
    u, v = load_pair(uv, derivatives, tile, active)
    lane_bias = load_or(bias_map, tile.index, active, bias)
    query = make_query(mipmaps, u, v, lane_bias, active, SAMPLER)
    if grad_uv is not None or grad_derivatives is not None or grad_bias is not None:
        grad_u, grad_v, grad_level = query_vjp(texels, mipmaps, u, v, query, grad, SAMPLER, PADDED)
        store_pair(grad_uv, grad_derivatives, tile, grad_u, grad_v)
        if grad_bias is not None:
            tl.store(grad_bias + tile.index, grad_level, tile.inside)
    if grad_texels is not None:
        # Interpolation leaves zeros on the background, so all of it reads the same texels.
        slopes = tl.abs(u.dx) + tl.abs(u.dy) + tl.abs(v.dx) + tl.abs(v.dy)
        blank = active & (tl.abs(u.value) + tl.abs(v.value) + slopes == 0) & (lane_bias == bias)
        if any_lane(blank):
            crowd = elect(blank)
            grad, active = pool(grad, crowd), active & ~crowd.relieved
        query = Query(query.u, query.v, query.footprint, active)
        scatter(grad_texels, mipmaps, query, grad, SAMPLER, PADDED, TILE)
