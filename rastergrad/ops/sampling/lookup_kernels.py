"""Texture lookup on CUDA."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.scatter import elect, launch_scatter, pool
from rastergrad.ops.blocks.tiles import (
    Tile,
    any_lane,
    load_image,
    load_or,
    load_pair,
    pixel_tile,
    store_image,
    store_pair,
    tiling,
)
from rastergrad.ops.formulas.varying import Varying
from rastergrad.ops.runtime.launch import Pointer, batch_stride, empty_if, kernel
from rastergrad.ops.runtime.op import Tensors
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
from rastergrad.ops.sampling.replica_kernels import Crowded, with_replicas, without_replicas
from rastergrad.ops.sampling.transpose_kernels import scatter


def forward(
    options: Options, texture: Tensor, given_table: Tensor | None, uv: Tensor, *maps: Tensor | None
) -> Tensors:
    texels, table, kept = mipmaps_for_forward(options, texture, given_table)
    (batch, *size, _), channels = uv.shape, options.channels
    color = uv.new_empty((batch, channels, *size) if options.planar else (batch, *size, channels))
    programs, scalars, constants = layout(options, texels, table, uv.shape[:3], gathers=True)
    _lookup(
        programs,
        color,
        texels,
        table,
        uv,
        *maps,
        table.shape[0],
        *scalars,
        PLANAR=options.planar,
        **constants,
    )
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
    like, crowded = with_replicas(texels, maps[0].numel() // 2)
    (sums,) = launch_scatter(
        _lookup_backward,
        programs,
        [like if needed[0] else None],
        *(*grad_maps, grads[0], texels, table, *maps, table.shape[0], *scalars, *crowded),
        PLANAR=options.planar,
        **constants,
    )
    return texture_gradient(options, texture, texels, table, sums, crowded), None, *grad_maps


def mipmaps_for_forward(
    options: Options, texture: Tensor, table: Tensor | None
) -> tuple[Tensor, Tensor, Tensors]:
    """Packed texels and their table, and the two things to keep for `mipmaps_for_backward`."""
    if table is not None:
        return texture, table, (None, None)
    if options.in_place:
        table = pyramid_kernels.table_of_one(texture)
        return texture.flatten(1, 2), table, (None, table)
    texels, table = pyramid_kernels.forward(pyramid.Options(options.levels), texture)
    return texels, table, (texels if options.moves else None, table)


def mipmaps_for_backward(
    options: Options, texture: Tensor, given_table: Tensor | None, kept: Tensors
) -> tuple[Tensor, Tensor]:
    if given_table is not None:
        return texture, given_table
    texels, table = kept
    assert table is not None
    if options.in_place:
        texels = texture.flatten(1, 2)
    elif texels is None:
        texels = pyramid_kernels.stand_in(pyramid.Options(options.levels), texture)
    return texels, table


def texture_gradient(
    options: Options,
    texture: Tensor,
    texels: Tensor,
    table: Tensor,
    sums: Tensor | None,  # the gradient of the texels and their replicas
    crowded: Crowded,
) -> Tensor | None:
    if sums is None:
        return None
    grad_texels = without_replicas(sums, texels, crowded)
    if options.levels == 0 or options.in_place:
        return grad_texels.view(texture.shape)
    levels = pyramid.Options(options.levels)
    return pyramid_kernels.backward(levels, [True], [texture], [table], [grad_texels])[0]


def layout(
    options: Options, texels: Tensor, table: Tensor, pixels: Sequence[int], gathers: bool
) -> tuple[int, tuple[float, ...], dict[str, Any]]:
    """The programs, scalars and constants of a kernel that looks up [B, H, W] pixels."""
    batch, height, width = pixels
    # A tile takes as many taps as its longest footprint, but a larger one pools more for corners.
    warps = 1 if options.sampler.anisotropy > 1 and (gathers or not options.moves) else 2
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


@triton.jit
def _load_uv(
    uv: Pointer, derivatives: Pointer, tile: Tile, mask: tl.tensor, PLANAR: tl.constexpr
) -> tuple[Varying, Varying]:
    u, v = load_pair(uv, derivatives, tile, mask, 2)
    if PLANAR:
        u, v = Varying(u.value * 0.5 + 0.5, u.dx, v.dx), Varying(v.value * 0.5 + 0.5, u.dy, v.dy)
    return u, v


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
    PLANAR: tl.constexpr,
    SAMPLER: tl.constexpr,
    CHANNELS: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = pixel_tile(height, width, TILE)
    mipmaps = Mipmaps(table, tile.view * texel_stride, last_level)
    layer = _layer(layers, layer_count, tile)
    active = layer >= 0
    u, v = _load_uv(uv, derivatives, tile, active, PLANAR)
    query = make_query(mipmaps, u, v, load_or(bias_map, tile.index, active, bias), layer, SAMPLER)
    color = gather(texels, mipmaps, query, SAMPLER, PADDED)
    store_image(out_color, tile, color, CHANNELS, PLANAR)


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
    first_crowded: tl.int64,
    crowded_count: tl.int32,
    PLANAR: tl.constexpr,
    SAMPLER: tl.constexpr,
    CHANNELS: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = pixel_tile(height, width, TILE)
    mipmaps = Mipmaps(table, tile.view * texel_stride, last_level)
    layer = _layer(layers, layer_count, tile)
    active = layer >= 0
    grad = load_image(grad_color, tile, active, CHANNELS, PLANAR)
    u, v = _load_uv(uv, derivatives, tile, active, PLANAR)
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
            crowded = Crowded(first_crowded, crowded_count)
            scatter(grad_texels, crowded, mipmaps, query, grad, SAMPLER, PADDED, TILE)
    if PLANAR:
        grad_u, grad_v = (
            Varying(grad_u.value * 0.5, zero, zero),
            Varying(grad_v.value * 0.5, zero, zero),
        )
    store_pair(grad_uv, grad_derivatives, tile, grad_u, grad_v, 2)
    if grad_bias is not None:
        tl.store(grad_bias + tile.index, grad_level, tile.inside)
