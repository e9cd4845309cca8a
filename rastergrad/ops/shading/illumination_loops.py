"""Illumination on the CPU. A group of pixels goes through all the lights, and all the samples."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rastergrad.ops.formulas import lanes
from rastergrad.ops.formulas import xp_numba as xp
from rastergrad.ops.formulas.numba_binder import Constant, for_numba, inlined
from rastergrad.ops.formulas.vectors import Vector, plus
from rastergrad.ops.formulas.xp_numba import LANES, Number
from rastergrad.ops.runtime.definition import Backward, Tensors, gradients
from rastergrad.ops.runtime.loops import Array, add_row, entry_of, loop, run, run_summing, store_row
from rastergrad.ops.shading import radiance_loops as sampling
from rastergrad.ops.shading import transport as transport_formulas
from rastergrad.ops.shading import visible_normals as sample_formulas
from rastergrad.ops.shading.group_loops import (
    Groups,
    by_pixel,
    group_at,
    groups_of,
    load_vector,
    zero_vector,
)
from rastergrad.ops.shading.illumination import Inputs, Options, Pixels, split_inputs
from rastergrad.ops.shading.microfacets import Patch
from rastergrad.ops.shading.radiance_loops import Radiance
from rastergrad.ops.shading.sky import BRIGHT
from rastergrad.ops.shading.transport import LEAST_WEIGHT, Light, Point, Receiver

transport, visible_normals = for_numba(transport_formulas), for_numba(sample_formulas)

EXTRAS = 1 + len(Groups._fields)


class Lighting(NamedTuple):
    groups: Groups
    pixels: Pixels  # all images are `by_pixel`
    lights: Array
    sharp: Array
    soft: Array
    radiance: Radiance | None
    options: Any  # a `Constant`


class Gradients(NamedTuple):
    pixels: Pixels
    sharp: Array
    soft: Array


def _lighting(
    options: Options, given: Inputs, pixels: Pixels, groups: Groups
) -> tuple[Lighting, int]:
    """And how much work it is."""
    lights, radiance = given.lights.float(), None
    if given.texels is not None and given.table is not None:
        radiance = sampling.radiance_of(given.texels, given.table)
    images = Pixels._make(by_pixel(_floats(image)) for image in pixels)
    sharp, soft = (by_pixel(_floats(each), 2) for each in (given.sharp, given.soft))
    lighting = Lighting(groups, images, lights, sharp, soft, radiance, Constant(options))
    return lighting, groups.pixels.numel() * (2 + lights.shape[1] // 3)


def _floats(tensor: Tensor | None) -> Any:
    return tensor.float() if tensor is not None and tensor.is_floating_point() else tensor


def _gradient_for(image: Tensor | None, wanted: Tensor | None) -> Any:
    """One that is not wanted is empty. With None, the loop would be compiled once more."""
    if image is None or not image.is_floating_point():
        return None
    return torch.zeros_like(image[:, :0] if wanted is None else image)


def forward(options: Options, *inputs: Tensor | None) -> Tensors:
    given, pixels = split_inputs(inputs)
    lighting, work = _lighting(options, given, pixels, groups_of(given.mask))
    count, result = len(lighting.groups.views), torch.zeros_like(pixels.normal)
    shade = result.new_empty(count, 2, LANES)
    run(_illuminate, count, work, by_pixel(result), shade, lighting)
    return result, shade, *lighting.groups


def backward(options: Options, call: Backward) -> Tensors:
    (given, pixels), (wanted, wanted_pixels) = split_inputs(call.inputs), split_inputs(call.wanted)
    shade, *groups = call.kept
    lighting, work = _lighting(options, given, pixels, Groups(*groups))
    sharp, soft = map(_gradient_for, (lighting.sharp, lighting.soft), (wanted.sharp, wanted.soft))
    found = Gradients(Pixels(*map(_gradient_for, lighting.pixels, wanted_pixels)), sharp, soft)
    # Any group may reach any entry of a batch.
    targets = [given.lights[None], None if wanted.texels is None else wanted.texels[None]]
    arguments = found, by_pixel(call.grads[0]), shade, lighting
    lights, texels = run_summing(_illuminate_backward, len(shade), work, targets, *arguments)
    grads = gradients(Inputs, lights=lights, sharp=sharp, soft=soft, texels=texels)
    pairs: Any = zip([*grads, *found.pixels], call.wanted, strict=True)
    return [None if like is None else grad.view(like.shape) for grad, like in pairs]


def _load_point(pixels: Pixels, at: Any) -> Point:
    normal, to_camera = load_vector(pixels.normal, at), load_vector(pixels.to_camera, at)
    return Point(normal, to_camera, pixels.gloss[*at, 0], pixels.lobe[*at, 0])


def _load_receiver(lighting: Lighting, at: Any) -> Receiver:
    pixels = lighting.pixels
    point = transport.prepared(_load_point(pixels, at), lighting.options.model)
    position = point.normal if pixels.position is None else load_vector(pixels.position, at)
    return Receiver(point, load_vector(pixels.color, at), position)


def _sharp_count(lighting: Lighting) -> Number:
    return 0 if lighting.sharp is None else lighting.sharp.shape[1]


def _light_row(lighting: Lighting, view: Number, light: Number) -> tuple[Number, Number]:
    return entry_of(lighting.lights, view, lighting.pixels.normal.shape[0]), light


def _load_light(lighting: Lighting, at: Any, light: Number) -> Light:
    (view, pixel), sharp, soft = at, lighting.sharp, lighting.soft
    first, seen = _sharp_count(lighting), lanes.zeros(light) + 1
    if sharp is not None:
        seen = lanes.only_if(light < first, lambda: sharp[view, light, pixel], seen)
    if soft is not None:

        def share() -> Number:
            value = soft[view, light - first, pixel]
            return value if xp.kind_of(value) == xp.FLOAT else value * (1 / 255)

        seen = lanes.only_if(light >= first, share, seen)
    row = [lighting.lights[*_light_row(lighting, view, light), field] for field in range(6)]
    return Light(Vector(*row[:3]), Vector(*row[3:]), seen)


def _zeros(like: Number) -> tuple[Number, Vector]:
    return lanes.zeros(like), zero_vector(like)


def _sum_of_lights(lighting: Lighting, receiver: Receiver, at: Any, term: Any, start: Any) -> Any:
    """Of `term(index, light)`, over the lights that reach some pixel of the group."""

    def add_light(index: Number, total: Any) -> Any:
        light = _load_light(lighting, at, index)
        is_lit = ~transport.is_turned_away(receiver, light.vector, lighting.options.kind)
        return lanes.sum_below(xp.to_int(lanes.any_of(is_lit)), lambda _: term(index, light), total)

    return lanes.fold(lighting.lights.shape[1], add_light, start)


def _sum_of_samples(at: Point, amount: Number, term: Any, zeros: Any) -> Any:
    """Of `term(index, share, direction, level)`. Where the surface is rough, none is taken."""
    count = lanes.any_of(amount > 0) * sample_formulas.SAMPLES

    def of_sample(index: Number) -> Any:
        return term(index * 1.0, *visible_normals.sample(Patch(*at), index * 1.0))

    return lanes.sum_below(count, of_sample, zeros)


@inlined
def _illuminate_group(result: Array, shade: Array, lighting: Lighting, number: Number) -> None:
    """`shade` keeps the samples' visibility, which is a mean, and its total weight."""
    at, (zero, none) = group_at(lighting.groups, number).at, _zeros(number)
    receiver, radiance = _load_receiver(lighting, at), lighting.radiance

    def from_light(light: Number, own: Light) -> Any:
        found, weight = transport.from_light(receiver, own, light >= BRIGHT, *lighting.options)
        return found, weight * own.seen, weight

    least = zero + LEAST_WEIGHT
    found, seen, weight = _sum_of_lights(lighting, receiver, at, from_light, (none, least, least))
    if radiance is not None:
        shade[number, 0, :], shade[number, 1, :] = seen / weight, weight
        of_samples = transport.share_of_samples(receiver.at)
        entry = entry_of(radiance.texels, at[0], result.shape[0])

        def from_sample(_: Number, share: Any, direction: Vector, level: Number) -> Any:
            is_taken = (of_samples > 0) & (share.white > 0)
            lookup = sampling.lookup(radiance, entry, direction, level, is_taken)
            power = sampling.gather(radiance, lookup)
            return transport.lit_by(power, of_samples * (seen / weight), share, receiver.color)

        found = plus(found, _sum_of_samples(receiver.at, of_samples, from_sample, none))
    store_row(result, at, found)


@loop
def _illuminate(start: int, stop: int, result: Array, shade: Array, lighting: Lighting) -> None:
    for number in range(start, stop):
        _illuminate_group(result, shade, lighting, number)


def _samples_vjp(
    sums: Array, radiance: Radiance, entry: Number, receiver: Receiver, mean: Number, grad: Vector
) -> tuple[Receiver, Number]:
    """The gradients of the receiver, and of the `mean` visibility."""
    (at, color, _), (zero, none) = receiver, _zeros(entry)
    of_samples = transport.share_of_samples(at)

    def of_sample(index: Number, share: Any, direction: Vector, level: Number) -> Any:
        is_taken = (of_samples > 0) & (share.white > 0)
        lookup = sampling.lookup(radiance, entry, direction, level, is_taken)
        # That of the radiance does not depend on it, so one visit of the texels serves for both.
        grad_power, *_ = transport.lit_by_vjp(none, of_samples * mean, share, color, grad)
        power, *by_place = sampling.gather_and_vjp(sums, radiance, lookup, grad_power)
        _, by_amount, grad_share, by_color = transport.lit_by_vjp(
            power, of_samples * mean, share, color, grad
        )
        return (
            visible_normals.sample_vjp(Patch(*at), index, grad_share, *by_place),
            by_color,
            by_amount,
        )

    zeros = Point(none, none, zero, zero), none, zero
    grad_at, grad_color, grad_amount = _sum_of_samples(at, of_samples, of_sample, zeros)
    grad_at = transport.added(grad_at, transport.share_of_samples_vjp(at, grad_amount * mean))
    return Receiver(grad_at, grad_color, none), grad_amount * of_samples


def _store_visibility_vjp(images: Array, at: Any, plane: Number, grad: Number) -> None:
    if images is not None:
        with lanes.branch((plane >= 0) & (plane < images.shape[1])):
            images[at[0], plane, at[1]] = grad


@inlined
def _illuminate_group_vjp(
    grad_lights: Array,
    grad_texels: Array,
    found: Gradients,
    grad_result: Array,
    shade: Array,
    lighting: Lighting,
    number: Number,
) -> None:
    (at, is_real), (zero, none) = group_at(lighting.groups, number), _zeros(number)
    receiver, radiance = _load_receiver(lighting, at), lighting.radiance
    grad = Vector(*(xp.where(is_real, each, 0.0) for each in load_vector(grad_result, at)))
    total, mean, grad_mean = Receiver(Point(none, none, zero, zero), none, none), zero, zero
    if radiance is not None:
        entry, mean = entry_of(radiance.texels, at[0], grad_result.shape[0]), shade[number, 0, :]
        total, grad_mean = _samples_vjp(grad_texels, radiance, entry, receiver, mean, grad)
        grad_mean /= shade[number, 1, :]

    def from_light(light: Number, own: Light) -> Any:
        by_receiver, (vector, power, seen) = transport.from_light_vjp(
            receiver, own, light >= BRIGHT, *lighting.options, grad, mean, grad_mean
        )
        row = 0, *_light_row(lighting, at[0], light)
        add_row(grad_lights, row, map(lanes.total_of, (*vector, *power)))
        _store_visibility_vjp(found.sharp, at, light, seen)
        _store_visibility_vjp(found.soft, at, light - _sharp_count(lighting), seen)
        return by_receiver

    grad_at, color, position = _sum_of_lights(lighting, receiver, at, from_light, total)
    point, model = _load_point(lighting.pixels, at), lighting.options.model
    normal, to_camera, gloss, lobe = transport.prepared_vjp(point, model, grad_at)
    rows = color, normal, to_camera, position, [gloss], [lobe]
    for image, row in zip(found.pixels, rows, strict=True):
        if image is not None:
            with lanes.branch(image.shape[1] > 0):
                store_row(image, at, row)


@loop
def _illuminate_backward(
    start: int,
    stop: int,
    grad_lights: Array,
    grad_texels: Array,
    found: Gradients,
    grad_result: Array,
    shade: Array,
    lighting: Lighting,
) -> None:
    for number in range(start, stop):
        _illuminate_group_vjp(grad_lights, grad_texels, found, grad_result, shade, lighting, number)
