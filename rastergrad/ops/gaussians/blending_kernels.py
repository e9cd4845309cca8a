"""Blending Gaussians on CUDA. A program takes a tile, and those of the longest lists go first."""

from typing import Any

import triton
import triton.language as tl

from rastergrad.ops.blocks import tiles
from rastergrad.ops.blocks.bits import WORD
from rastergrad.ops.blocks.scatter import launch_scatter
from rastergrad.ops.gaussians.blending import Options
from rastergrad.ops.gaussians.blending_gradient_kernels import blend_backward
from rastergrad.ops.gaussians.group_kernels import (
    FEW_CHANNELS,
    GROUP,
    MIN_TRANSMITTANCE,
    Blend,
    Group,
    Image,
    Tile,
    alphas,
    any_of,
    first_batch,
    for_all_pixels,
    group_of,
    load_ahead,
    load_features,
    size_of,
    tile_of,
    weights,
)
from rastergrad.ops.gaussians.list_kernels import (
    PATCHES,
    Lists,
    Screen,
    Splats,
    build_lists,
    longest_first,
    screen_of,
)
from rastergrad.ops.gaussians.segment_kernels import (
    Segments,
    new_segments,
    segments_from,
    state_of,
    store_span,
)
from rastergrad.ops.runtime import launch
from rastergrad.ops.runtime.definition import Backward, Tensors
from rastergrad.ops.runtime.launch import Pointer, batch_stride, kernel, power_of_two

# The quickest on an H100 with Triton 3.6, for the plainest calls. The others need more.
FORWARD_REGISTERS, BACKWARD_REGISTERS = 72, 168


def _splats_and_screen(options: Options, *inputs: Any) -> tuple[Splats, Screen]:
    centers, footprints, depths, features, *_ = inputs
    (batch, count), channels = depths.shape, features.shape[2]
    splats = Splats(centers, footprints, depths, features, count, batch_stride(features), channels)
    return splats, screen_of(batch, options.height, options.width, tiles.TILE_WIDTH)


def _arguments(options: Options, lists: Lists, *inputs: Any) -> Blend:
    (splats, screen), (near, far) = _splats_and_screen(options, *inputs), inputs[-2:]
    channels = splats.channels
    few = channels <= FEW_CHANNELS.value
    lanes = FEW_CHANNELS.value if few else max(power_of_two(channels), 16)
    precision = "ieee" if launch.ON_ROCM or triton.knobs.runtime.interpret else "tf32x3"
    discs = splats.per_view - options.discs, bool(options.discs)
    return Blend(splats, screen, lists, near, far, *discs, lanes, precision)


def _launch_options(blend: Blend, registers: int, absgrad: bool = False) -> dict[str, int]:
    has_extras = absgrad or blend.has_discs or blend.near is not None or blend.far is not None
    is_plain = blend.lanes == FEW_CHANNELS.value and not has_extras
    return {"num_warps": 1, **(launch.register_limit(registers) if is_plain else {})}


def forward(options: Options, *inputs: Any) -> Tensors:
    lists, spans = build_lists(*_splats_and_screen(options, *inputs))
    blend = _arguments(options, lists, *inputs)
    segments, like = new_segments(blend, options.segmented), blend.splats.centers
    shape = like.shape[0], options.height, options.width
    image = Image(like.new_empty(*shape, blend.splats.channels), like.new_empty(*shape, 1))
    arguments = image, segments, spans.new_zeros(1), longest_first(spans), spans, blend
    _blend(segments.tiles, *arguments, **_launch_options(blend, FORWARD_REGISTERS))
    return *image, lists.entries, lists.reaches, lists.level, segments.spans, segments.states


def backward(options: Options, call: Backward) -> Tensors:
    color, alpha, entries, reaches, level, spans, states = call.kept
    blend = _arguments(options, Lists(entries, reaches, level, reaches.shape[1]), *call.inputs)
    centers, footprints, _, features, absgrad, *_ = call.wanted
    *geometry, grad_features, grad_absolute = launch_scatter(
        blend_backward,
        spans.shape[0],
        [centers, footprints, features, absgrad],
        Image(*call.grads[:2]),
        Image(color, alpha),
        segments_from(spans, states),
        blend,
        **_launch_options(blend, BACKWARD_REGISTERS, absgrad is not None),
    )
    return *geometry, None, grad_features, grad_absolute


@triton.jit
def _add_colors(
    blend: Blend, tile: Tile, group: Group, weight: tl.tensor, color: tl.tensor
) -> tl.tensor:
    """To `color` [lanes, P], by the weights [G, P]."""
    if blend.lanes == FEW_CHANNELS:
        for channel in tl.static_range(blend.splats.channels):
            added = tl.sum(group.channels[channel] * weight, 0)[None, :]
            color = tl.where(tl.arange(0, blend.lanes)[:, None] == channel, color + added, color)
        return color
    else:
        features = tl.trans(load_features(blend, tile, group))
        return color + tl.dot(features, weight, input_precision=blend.precision)


@kernel
def _blend(
    image: Image,
    segments: Segments,
    notes_taken: Pointer,
    cell_order: Pointer,
    cell_spans: Pointer,
    blend: Blend,
) -> None:
    segment = tl.program_id(0)
    cell = tl.load(cell_order + segment // (PATCHES * PATCHES))
    number = cell * PATCHES * PATCHES + segment % (PATCHES * PATCHES)
    tile = tile_of(blend, number)
    if not any_of(tile.inside):
        return
    start, end = tl.load(cell_spans + 2 * cell), tl.load(cell_spans + 2 * cell + 1)
    channel = tl.arange(0, blend.lanes)[:, None]
    is_channel = channel < blend.splats.channels

    transmittance = tile.inside.to(tl.float32)
    color = tl.zeros([blend.lanes, transmittance.shape[0]], tl.float32)
    coverage, position, batches = tl.zeros_like(transmittance), start + 0, 0
    batch, pick = first_batch(blend, tile, start, end)
    while (position < end) & any_of(transmittance > MIN_TRANSMITTANCE):
        if (batches == segments.batches) & (segments.notes > 0):
            note = tl.atomic_add(notes_taken, 1, sem="relaxed")
            if note < segments.notes:
                store_span(segments, segment, number, start, position)
                segment, start, batches = segments.tiles + note, position + 0, 0
                state = state_of(segments, segment, blend)
                tl.store(state[None, :] + channel * state.shape[0], color, is_channel)
                tl.store(state + blend.splats.channels * state.shape[0], transmittance)
        coming, pick = load_ahead(blend, tile, pick, end)
        first, size, published = 0, size_of(batch), for_all_pixels(batch, tile)
        while (first < size) & any_of(transmittance > MIN_TRANSMITTANCE):
            group = group_of(batch, published, first)
            _, weight, transmittance = weights(alphas(blend, tile, group), transmittance)
            color = _add_colors(blend, tile, group, weight, color)
            coverage += tl.sum(weight, 0)
            first += GROUP
        # The backward pass stops where this one does.
        is_done = (tl.arange(0, WORD) < first) | (size == 0)
        position, batches = tl.max(tl.where(is_done, batch.pick.after, 0)), batches + 1
        batch = coming

    store_span(segments, segment, number, start, position)
    at = image.color + tile.pixel[None, :] * blend.splats.channels + channel
    tl.store(at, color, tile.inside[None, :] & is_channel)
    tl.store(image.alpha + tile.pixel, coverage, tile.inside)
