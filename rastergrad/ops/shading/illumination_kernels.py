"""Illumination on CUDA. A lane takes a pixel through all the lights, and all the samples."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.arrays import load_rows, stack4, store_rows, unstack4
from rastergrad.ops.blocks.row_blocks import (
    load_vector,
    load_vector_or_zeros,
    store_vector,
    vector_where,
)
from rastergrad.ops.blocks.scatter import scatter_add, scatter_sums, totals_of
from rastergrad.ops.blocks.tables import Table, first_of, table_of
from rastergrad.ops.blocks.tiles import Tile, Tiles, any_lane, in_plane, own_tile, tiles_over
from rastergrad.ops.formulas import vectors as vector_formulas
from rastergrad.ops.formulas.binder import for_triton
from rastergrad.ops.formulas.varying import Varying
from rastergrad.ops.formulas.vectors import Vector
from rastergrad.ops.runtime.definition import Backward, Tensors, gradients
from rastergrad.ops.runtime.launch import Pointer, empty_like, kernel, views_per_entry
from rastergrad.ops.sampling.cube_kernels import cube_faces
from rastergrad.ops.sampling.filter_kernels import Mipmaps, Query, gather, make_query, query_vjp
from rastergrad.ops.sampling.lookup_kernels import mipmaps_for_forward, no_mipmaps
from rastergrad.ops.sampling.replica_kernels import (
    Replicated,
    in_own_replica,
    with_replicas,
    without_replicas,
)
from rastergrad.ops.sampling.transpose_kernels import Target, scatter
from rastergrad.ops.shading import sky
from rastergrad.ops.shading import transport as transport_formulas
from rastergrad.ops.shading import visible_normals as sample_formulas
from rastergrad.ops.shading.illumination import (
    RADIANCE,
    Inputs,
    Options,
    Pixels,
    level_of_residual,
    split_inputs,
)
from rastergrad.ops.shading.microfacets import Patch
from rastergrad.ops.shading.transport import Light, Point, Receiver

vectors, transport = for_triton(vector_formulas), for_triton(transport_formulas)
visible_normals = for_triton(sample_formulas)

BRIGHT, SAMPLES = tl.constexpr(sky.BRIGHT), tl.constexpr(sample_formulas.SAMPLES)
LEAST_WEIGHT = tl.constexpr(transport_formulas.LEAST_WEIGHT)


class Lighting(NamedTuple):
    mask: Pointer
    lights: Table
    sharp: Pointer
    soft: Pointer
    sharp_count: int
    radiance: Mipmaps  # without texels if no samples are taken
    model: tl.constexpr
    kind: tl.constexpr


class Sums(NamedTuple):
    """The gradients of the lights and of the radiance, and of the visibility."""

    lights: Pointer
    texels: Pointer
    light_replicas: Replicated
    texel_replicas: Replicated
    sharp: Pointer
    soft: Pointer


def _lighting(options: Options, given: Inputs) -> Lighting:
    mask, lights, sharp, soft, texels, table = given
    radiance, views = no_mipmaps(RADIANCE), mask.shape[0]
    if texels is not None and table is not None:
        level, repeats = float(level_of_residual(table)), views_per_entry(texels, views)
        biased = RADIANCE._replace(bias=level, views_per_texture=repeats)
        radiance, _ = mipmaps_for_forward(biased, texels, table)
    sharp_count = 0 if sharp is None else sharp.shape[1]
    return Lighting(mask, table_of(lights, views), sharp, soft, sharp_count, radiance, *options)


def forward(options: Options, *inputs: Tensor | None) -> Tensors:
    given, pixels = split_inputs(inputs)
    result, shape = empty_like(pixels.normal), given.mask.shape
    is_shadowed = options.takes_samples and given.sharp is not None
    shade = pixels.normal.new_zeros(*shape, 2) if is_shadowed else None
    _illuminate(tiles_over(shape, warps=1), result, shade, pixels, _lighting(options, given))
    return result, shade


def backward(options: Options, call: Backward) -> Tensors:
    (given, pixels), (wanted, wanted_pixels) = split_inputs(call.inputs), split_inputs(call.wanted)
    tiles, count = tiles_over(given.mask.shape, warps=1), given.mask.numel()
    results = Pixels(*map(empty_like, wanted_pixels))  # type: ignore[arg-type]
    visibility = [t if t is None else t.new_zeros(t.shape) for t in (wanted.sharp, wanted.soft)]
    lights, light_replicas = _with_replicas(wanted.lights, count)
    texels, texel_replicas = _with_replicas(wanted.texels, count)

    def launch(to_lights: Any, to_texels: Any) -> None:
        sums = Sums(to_lights, to_texels, light_replicas, texel_replicas, *visibility)
        lighting = _lighting(options, given)
        _illuminate_backward(tiles, results, sums, call.grads[0], *call.kept, pixels, lighting)

    lights, texels = scatter_sums(launch, [lights, texels])
    if lights is not None:
        lights = without_replicas(lights, given.lights, light_replicas)
    if texels is not None and given.texels is not None:
        texels = without_replicas(texels, given.texels, texel_replicas)
    sharp, soft = visibility
    return *gradients(Inputs, lights=lights, sharp=sharp, soft=soft, texels=texels), *results


def _with_replicas(table: Tensor | None, pixels: int) -> tuple[Tensor | None, Replicated]:
    return (None, Replicated(0, 0)) if table is None else with_replicas(table, 16 * pixels)


@triton.jit
def _load_point(pixels: Pixels, tile: Tile, mask: tl.tensor) -> Point:
    """Masked lanes get a point at which every formula is finite."""
    normal = vector_where(mask, load_vector(pixels.normal, tile.index, mask), 0.5)
    to_camera = vector_where(mask, load_vector(pixels.to_camera, tile.index, mask), 0.5)
    gloss = tl.load(pixels.gloss + tile.index, mask, other=0.0)
    return Point(normal, to_camera, gloss, tl.load(pixels.lobe + tile.index, mask, other=1.0))


@triton.jit
def _zeros(tile: Tile) -> Vector:
    zero = tl.zeros(tile.row.shape, tl.float32)
    return Vector(zero, zero, zero)


@triton.jit
def _visibility(lighting: Lighting, tile: Tile, light: tl.tensor, mask: tl.tensor) -> tl.tensor:
    seen, first = tl.full(mask.shape, 1.0, tl.float32), lighting.sharp_count
    if lighting.sharp is not None:
        at = lighting.sharp + in_plane(tile, light, first)
        seen = tl.load(at, tl.where(light < first, mask, False), 0.0)
    if lighting.soft is not None:
        soft = lighting.soft + in_plane(tile, light - first, lighting.lights.size - first)
        scale: tl.constexpr = 1.0 if soft.dtype.element_ty.is_floating() else 1 / 255
        seen += tl.load(soft, tl.where(light < first, False, mask), 0).to(tl.float32) * scale
    return seen


@triton.jit
def _load_light(lighting: Lighting, tile: Tile, light: tl.tensor) -> tuple[Vector, Vector]:
    """Its direction or position, and its power."""
    at = lighting.lights.rows + (first_of(lighting.lights, tile.view) + light) * 6
    vector = Vector(tl.load(at), tl.load(at + 1), tl.load(at + 2))
    return vector, Vector(tl.load(at + 3), tl.load(at + 4), tl.load(at + 5))


@triton.jit
def _store_visibility_vjp(
    sums: Sums, lighting: Lighting, tile: Tile, light: tl.tensor, grad: tl.tensor, mask: tl.tensor
) -> None:
    first = lighting.sharp_count
    if sums.sharp is not None:
        offsets = in_plane(tile, light, first)
        tl.store(sums.sharp + offsets, grad, tl.where(light < first, mask, False))
    if sums.soft is not None:
        offsets = in_plane(tile, light - first, lighting.lights.size - first)
        tl.store(sums.soft + offsets, grad, tl.where(light < first, False, mask))


class Lookup(NamedTuple):
    face: tl.tensor
    u: Varying
    v: Varying
    query: Query


@triton.jit
def _lookup(
    radiance: Mipmaps, tile: Tile, direction: Vector, level: tl.tensor, mask: tl.tensor
) -> Lookup:
    face = tl.where(mask, cube_faces.face_of(direction), -1)
    u, v = cube_faces.face_uv(direction, _zeros(tile), _zeros(tile), face)
    return Lookup(face, u, v, make_query(radiance, tile.view, u, v, level + radiance.bias, face))


@triton.jit
def _radiance(radiance: Mipmaps, lookup: Lookup) -> Vector:
    red, green, blue, _ = unstack4(gather(radiance, lookup.query))
    return Vector(red, green, blue)


@kernel
def _illuminate(
    tiles: Tiles, result: Pointer, shade: Pointer, pixels: Pixels, lighting: Lighting
) -> None:
    """`shade` [B, H, W, 2] keeps the samples' visibility, which is a mean, and its total weight."""
    tile = own_tile(tiles)
    mask = tl.load(lighting.mask + tile.index, tile.inside, other=0) != 0
    found = _zeros(tile)
    if any_lane(mask):
        at = transport.prepared(_load_point(pixels, tile, mask), lighting.model)
        color = load_vector(pixels.color, tile.index, mask)
        receiver = Receiver(at, color, load_vector_or_zeros(pixels.position, tile.index, mask))
        unshadowed = tl.full(mask.shape, LEAST_WEIGHT, tl.float32)
        weights = tl.full(mask.shape, LEAST_WEIGHT, tl.float32)
        for light in range(lighting.lights.size):
            vector, power = _load_light(lighting, tile, light)
            if any_lane(mask & ~transport.is_turned_away(receiver, vector, lighting.kind)):
                own = Light(vector, power, _visibility(lighting, tile, light, mask))
                reflected, weight = transport.from_light(
                    receiver, own, light >= BRIGHT, lighting.model, lighting.kind
                )
                found = vectors.plus(found, reflected)
                unshadowed, weights = unshadowed + weight * own.seen, weights + weight
        if lighting.radiance.texels is not None:
            amount = transport.share_of_samples(at)
            glossy = mask & (amount > 0)
            if shade is not None:
                store_rows(shade, tile.index, tl.join(unshadowed / weights, weights), mask, 2)
                amount *= unshadowed / weights
            for index in range(tl.where(any_lane(glossy), SAMPLES, 0)):
                share, direction, level = visible_normals.sample(
                    Patch(*at), tl.cast(index, tl.float32)
                )
                lookup = _lookup(
                    lighting.radiance, tile, direction, level, glossy & (share.white > 0)
                )
                radiance = _radiance(lighting.radiance, lookup)
                found = vectors.plus(found, transport.lit_by(radiance, amount, share, color))
    store_vector(result, tile.index, vector_where(mask, found, 0.0), tile.inside)


@triton.jit
def _samples_vjp(
    target: Target,
    radiance: Mipmaps,
    tile: Tile,
    at: Point,
    color: Vector,
    grad: Vector,
    amount: tl.tensor,
    glossy: tl.tensor,
    MOVES: tl.constexpr,
) -> tuple[Point, Vector, tl.tensor]:
    """The gradients of the point, of its colour and of `amount`, by which the samples count."""
    none, zero = _zeros(tile), tl.zeros(amount.shape, tl.float32)
    grad_at, grad_color, grad_amount = Point(none, none, zero, zero), none, zero
    for index in range(tl.where(any_lane(glossy), SAMPLES, 0)):
        share, direction, level = visible_normals.sample(Patch(*at), tl.cast(index, tl.float32))
        lookup = _lookup(radiance, tile, direction, level, glossy & (share.white > 0))
        by_radiance, by_amount, grad_share, by_color = transport.lit_by_vjp(
            _radiance(radiance, lookup), amount, share, color, grad
        )
        grad_color, grad_amount = vectors.plus(grad_color, by_color), grad_amount + by_amount
        grad_radiance = stack4(*by_radiance, zero)
        if MOVES:
            u, v, grad_level = query_vjp(radiance, lookup.u, lookup.v, lookup.query, grad_radiance)
            grad_direction, _, _ = cube_faces.face_uv_vjp(direction, none, none, lookup.face, u, v)
            patch = visible_normals.sample_vjp(
                Patch(*at), tl.cast(index, tl.float32), grad_share, grad_direction, grad_level
            )
            grad_at = transport.added(grad_at, Point(*patch))
        if target.sums is not None:
            scatter(target, radiance, lookup.query, grad_radiance)
    return grad_at, grad_color, grad_amount


@triton.jit
def _add_to_light(sums: Sums, row: tl.tensor, vector: Vector, power: Vector) -> None:
    column, zero = tl.arange(0, 8), tl.zeros_like(power.x)
    totals = totals_of((vector.x, vector.y, vector.z, power.x, power.y, power.z, zero, zero), 3)
    offsets = in_own_replica(row, sums.light_replicas) * 6 + column
    scatter_add(sums.lights, offsets, totals, (column < 6) & (totals != 0))


@kernel
def _illuminate_backward(
    tiles: Tiles,
    result: Pixels,
    sums: Sums,
    grad_result: Pointer,
    shade: Pointer,
    pixels: Pixels,
    lighting: Lighting,
) -> None:
    MOVES: tl.constexpr = (result.normal is not None or result.to_camera is not None) or (
        result.gloss is not None or result.lobe is not None
    )
    tile = own_tile(tiles)
    mask = tl.load(lighting.mask + tile.index, tile.inside, other=0) != 0
    none, zero = _zeros(tile), tl.zeros(mask.shape, tl.float32)
    grad_at, grad_color, grad_position = Point(none, none, zero, zero), none, none
    if any_lane(mask):
        given, grad = _load_point(pixels, tile, mask), load_vector(grad_result, tile.index, mask)
        at = transport.prepared(given, lighting.model)
        color = load_vector(pixels.color, tile.index, mask)
        receiver = Receiver(at, color, load_vector_or_zeros(pixels.position, tile.index, mask))
        unshadowed, grad_unshadowed = zero + 1, zero
        if lighting.radiance.texels is not None:
            of_samples = transport.share_of_samples(at)
            if shade is not None:
                unshadowed, weights = tl.split(load_rows(shade, tile.index, mask, 2))
            grad_at, grad_color, grad_amount = _samples_vjp(
                Target(sums.texels, sums.texel_replicas, tiles),
                lighting.radiance,
                tile,
                at,
                color,
                grad,
                of_samples * unshadowed,
                mask & (of_samples > 0),
                MOVES,
            )
            by_amount = transport.share_of_samples_vjp(at, grad_amount * unshadowed)
            grad_at = transport.added(grad_at, by_amount)
            if shade is not None:
                grad_unshadowed = tl.where(mask, grad_amount * of_samples / weights, 0.0)
        for light in range(lighting.lights.size):
            vector, power = _load_light(lighting, tile, light)
            if any_lane(mask & ~transport.is_turned_away(receiver, vector, lighting.kind)):
                by_receiver, by_light = transport.from_light_vjp(
                    receiver,
                    Light(vector, power, _visibility(lighting, tile, light, mask)),
                    light >= BRIGHT,
                    lighting.model,
                    lighting.kind,
                    grad,
                    unshadowed,
                    grad_unshadowed,
                )
                grad_at = transport.added(grad_at, by_receiver.at)
                grad_color = vectors.plus(grad_color, by_receiver.color)
                if lighting.kind == "point":
                    grad_position = vectors.plus(grad_position, by_receiver.position)
                _store_visibility_vjp(sums, lighting, tile, light, by_light.seen, mask)
                if sums.lights is not None:
                    row = first_of(lighting.lights, tile.view) + light
                    _add_to_light(sums, row, by_light.vector, by_light.power)
        grad_at = transport.prepared_vjp(given, lighting.model, grad_at)
    store_vector(result.color, tile.index, grad_color, tile.inside)
    store_vector(result.normal, tile.index, grad_at.normal, tile.inside)
    store_vector(result.to_camera, tile.index, grad_at.to_camera, tile.inside)
    store_vector(result.position, tile.index, grad_position, tile.inside)
    if result.gloss is not None:
        tl.store(result.gloss + tile.index, grad_at.gloss, tile.inside)
    if result.lobe is not None:
        tl.store(result.lobe + tile.index, grad_at.lobe, tile.inside)
