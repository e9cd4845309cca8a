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
from rastergrad.ops.core.varying import Varying
from rastergrad.ops.sampling import pyramid, pyramid_kernels
from rastergrad.ops.sampling.filter_kernels import (
    Mipmaps,
    gather,
    make_query,
    narrowed,
    query_vjp,
    where_needed,
)
from rastergrad.ops.sampling.lookup import Options
from rastergrad.ops.sampling.transpose_kernels import scatter


def forward(
    options: Options, texture: Tensor, given_table: Tensor | None, uv: Tensor, *maps: Tensor
) -> Tensors:
    texels, table, kept = mipmaps_for_forward(options, texture, given_table)
    color = uv.new_empty(*uv.shape[:3], options.channels)
    programs, scalars, constants = layout(options, texels, table, uv.shape[:3], gathers=True)
    _lookup(programs, color, texels, table, uv, *maps, table.shape[0], *scalars, **constants)
    return color, *kept


def backward(
    options: Options,
    needed: Sequence[bool],
    inputs: Sequence[Tensor],
    kept: Tensors,
    grads: Tensors,
) -> Tensors:
    texture, given_table, *maps = inputs
    texels, table = mipmaps_for_backward(options, texture, given_table, kept)
    grad_maps = list(map(empty_if, needed[2:5], maps))
    programs, scalars, constants = layout(options, texels, table, maps[0].shape[:3], gathers=False)
    (grad_texels,) = launch_scatter(
        _lookup_backward,
        programs,
        [texels if needed[0] else None],
        *(*grad_maps, grads[0], texels, table, *maps, table.shape[0], *scalars),
        **constants,
    )
    return texture_gradient(options, texture, table, grad_texels), None, *grad_maps


def mipmaps_for_forward(
    options: Options, texture: Tensor, table: Tensor | None
) -> tuple[Tensor, Tensor, Tensors]:
    """Packed texels and their table, and the two things to keep for `mipmaps_for_backward`."""
    if table is not None:
        return texture, table, (None, None)
    texels, table = pyramid_kernels.forward(pyramid.Options(options.levels), texture)
    return texels, table, (texels if options.moves else None, table)


def mipmaps_for_backward(
    options: Options, texture: Tensor, given_table: Tensor | None, kept: Tensors
) -> tuple[Tensor, Tensor]:
    if given_table is not None:
        return texture, given_table
    texels, table = kept
    assert table is not None
    if texels is None:
        texels = pyramid_kernels.stand_in(pyramid.Options(options.levels), texture)
    return texels, table


def texture_gradient(
    options: Options, texture: Tensor, table: Tensor, grad_texels: Tensor | None
) -> Tensor | None:
    """From the gradient of the packed texels."""
    if grad_texels is None or options.levels == 0:
        return grad_texels
    levels = pyramid.Options(options.levels)
    return pyramid_kernels.backward(levels, [True], [texture], [table], [grad_texels])[0]


def layout(
    options: Options, texels: Tensor, table: Tensor, pixels: Sequence[int], gathers: bool
) -> tuple[int, tuple[float, ...], dict[str, Any]]:
    """The programs, scalars and constants of a kernel that looks up [B, H, W] pixels."""
    batch, height, width = pixels
    warps = 1 if gathers and options.sampler.anisotropy > 1 else 2
    programs, tile = tiling(batch, height, width, options.channels, warps=warps)
    scalars = batch_stride(texels), table.shape[-2] - 1, options.bias, height, width
    channels = {"CHANNELS": options.channels, "PADDED": texels.shape[2]}
    return programs, scalars, {"SAMPLER": options.sampler, **channels, **tile}


@triton.jit
def _layer(layers: Pointer, layer_count: tl.tensor, tile: Tile) -> tl.tensor:
    """Each lane's texture, from an image of those or from a mask; -1 for none."""
    if layers is None:
        return tl.where(tile.inside, 0, -1)
    elif layers.dtype.element_ty.primitive_bitwidth <= 8:
        return tl.where(tl.load(layers + tile.index, tile.inside, other=0) != 0, 0, -1)
    else:
        layer = tl.load(layers + tile.index, tile.inside, other=-1)
        tl.device_assert(layer < layer_count, "a layer is out of range")
        return tl.where((layer >= 0) & (layer < layer_count), layer, -1).to(tl.int32)


@kernel
def _lookup(
    out_color: Pointer,
    texels: Pointer,
    table: Pointer,
    uv: Pointer,
    derivatives: Pointer,
    bias_map: Pointer,
    layers: Pointer,
    layer_count: tl.int32,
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
    mipmaps = Mipmaps(table, tile.view * texel_stride, last_level)
    layer = _layer(layers, layer_count, tile)
    active = layer >= 0
    u, v = load_pair(uv, derivatives, tile, active, 2)
    query = make_query(mipmaps, u, v, load_or(bias_map, tile.index, active, bias), layer, SAMPLER)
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
    layers: Pointer,
    layer_count: tl.int32,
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
    mipmaps = Mipmaps(table, tile.view * texel_stride, last_level)
    layer = _layer(layers, layer_count, tile)
    active = layer >= 0
    grad = load_rows(grad_color, tile.index, active, CHANNELS)
    u, v = load_pair(uv, derivatives, tile, active, 2)
    lane_bias = load_or(bias_map, tile.index, active, bias)
    query = where_needed(make_query(mipmaps, u, v, lane_bias, layer, SAMPLER), grad)
    zero = tl.zeros_like(u.value)
    grad_u, grad_v, grad_level = Varying(zero, zero, zero), Varying(zero, zero, zero), zero
    if any_lane(query.active):
        if grad_uv is not None or grad_derivatives is not None or grad_bias is not None:
            grad_u, grad_v, grad_level = query_vjp(
                texels, mipmaps, u, v, query, grad, SAMPLER, PADDED
            )
        if grad_texels is not None:
            # Interpolation leaves zeros on the background, so all of it reads the same texels.
            slopes = tl.abs(u.dx) + tl.abs(u.dy) + tl.abs(v.dx) + tl.abs(v.dy)
            blank = (tl.abs(u.value) + tl.abs(v.value) + slopes == 0) & (lane_bias == bias)
            blank &= query.active & (layer == 0)
            if any_lane(blank):
                crowd = elect(blank)
                grad, query = pool(grad, crowd), narrowed(query, ~crowd.relieved)
            scatter(grad_texels, mipmaps, query, grad, SAMPLER, PADDED, TILE)
    store_pair(grad_uv, grad_derivatives, tile, grad_u, grad_v, 2)
    if grad_bias is not None:
        tl.store(grad_bias + tile.index, grad_level, tile.inside)
