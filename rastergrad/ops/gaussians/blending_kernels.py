"""Blending Gaussians on CUDA.

A program takes a tile, and its Gaussians a group at a time, as blocks of [Gaussians, pixels]. A
thread holds all of a pixel's Gaussians, so the transmittance is a product within the thread. Sums
over pixels are products of matrices, which tensor cores make in place of a warp's shuffles. So are
those over Gaussians and channels, where there are more than four channels.

The longest list would bind the backward pass. So the forward pass notes a tile's state now and
then, and each segment between two notes gets a program of its own. Once the room for notes is
used up, segments just grow longer.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from rastergrad.ops.blocks import tiles
from rastergrad.ops.blocks.arrays import stack4, unstack4
from rastergrad.ops.blocks.scatter import (
    launch_scatter,
    padded_like,
    scatter_add,
    scatter_rows,
    unpadded,
)
from rastergrad.ops.gaussians import footprints
from rastergrad.ops.gaussians.blending import Options
from rastergrad.ops.gaussians.footprints import Footprint, Moments
from rastergrad.ops.gaussians.list_kernels import (
    CELL,
    Lists,
    Screen,
    Splats,
    build_lists,
    formulas,
    load_splat,
    next_group,
    patch_of,
    screen_of,
)
from rastergrad.ops.runtime import launch
from rastergrad.ops.runtime.definition import Backward, Tensors
from rastergrad.ops.runtime.launch import Pointer, batch_stride, kernel, power_of_two

GROUP, WINDOW = 16, 64
GROUPS_IN_SEGMENT = 16
FORWARD_REGISTERS, BACKWARD_REGISTERS = 128, 168
# Notes for so many segments, of up to three channels, take 32 MiB.
MAX_SPARE = 2**15
MAX_ALPHA = tl.constexpr(footprints.MAX_ALPHA)
MIN_TRANSMITTANCE = tl.constexpr(footprints.MIN_TRANSMITTANCE)


class Blend(NamedTuple):
    """What both passes are given."""

    splats: Splats
    screen: Screen
    near: Pointer  # [B, H, W]
    far: Pointer
    group: tl.constexpr
    window: tl.constexpr
    lanes: tl.constexpr  # for the channels
    precision: tl.constexpr  # of products of matrices: float32's
    sum_precision: tl.constexpr  # 16 bits or more, for a Gaussian's gradient


class Image(NamedTuple):
    """Or its gradient."""

    color: Pointer
    alpha: Pointer


class Segments(NamedTuple):
    """A tile's first segment has the tile's place in the grid. The spare ones come after those."""

    spans: Pointer  # [tiles + spare, 3] int32: the tile, and the start and end in its list
    states: Pointer  # [spare, C + 1, pixels] the colour and transmittance before a spare one
    tiles: int
    spare: int


class Tile(NamedTuple):
    view: tl.tensor  # [] int64
    row: tl.tensor  # [] among the tiles
    column: tl.tensor
    x: tl.tensor  # [P] the pixels' centres
    y: tl.tensor
    pixel: tl.tensor  # [P] int64, into the flattened [B, H, W]
    inside: tl.tensor  # [P]


def _arguments(options: Options, *inputs: Any) -> Blend:
    centers, footprints, depths, features, _, near, far = inputs
    (batch, count), channels = depths.shape, features.shape[2]
    splats = Splats(centers, footprints, depths, features, count, batch_stride(features), channels)
    screen = screen_of(batch, options.height, options.width, tiles.TILE_WIDTH)
    lanes = 4 if channels <= 4 else max(power_of_two(channels), 16)
    plain = launch.ON_ROCM or triton.knobs.runtime.interpret
    precisions = ("ieee", "ieee") if plain else ("tf32x3", "bf16x3")
    return Blend(splats, screen, near, far, GROUP, WINDOW, lanes, *precisions)


def _launch_options(blend: Blend, registers: int) -> dict[str, int]:
    """With more than one warp, Triton repeats the search for a group in several layouts."""
    return {"num_warps": 1, **(launch.register_limit(registers) if blend.lanes == 4 else {})}


def forward(options: Options, *inputs: Any) -> Tensors:
    blend = _arguments(options, *inputs)
    splats, screen = blend.splats, blend.screen
    lists, spans = build_lists(splats, screen)
    longest_first = (spans[:, 0] - spans[:, 1]).argsort()
    programs, spare = screen.cells.total * CELL.value**2, 0
    if options.segmented:
        likely = min(lists.capacity * CELL.value**2, programs * splats.per_view)  # tiles' Gaussians
        room = 4 * MAX_SPARE // max(splats.channels + 1, 4)
        spare = min(likely // (GROUP * GROUPS_IN_SEGMENT), room)
    states = splats.centers.new_zeros(spare, splats.channels + 1, screen.tile**2)
    segments = Segments(spans.new_zeros(programs + spare, 3), states, programs, spare)
    shape = splats.depths.shape[0], options.height, options.width
    image = Image(states.new_empty(*shape, splats.channels), states.new_empty(*shape, 1))
    arguments = image, segments, spans.new_zeros(1), longest_first, spans, lists, blend
    _blend(programs, *arguments, GROUPS_IN_SEGMENT, **_launch_options(blend, FORWARD_REGISTERS))
    return *image, lists.entries, lists.patches, lists.level, segments.spans, states


def backward(options: Options, call: Backward) -> Tensors:
    blend = _arguments(options, *call.inputs)
    color, alpha, entries, patches, level, spans, states = call.kept
    lists, programs = Lists(entries, patches, level, entries.shape[0]), spans.shape[0]
    segments = Segments(spans, states, programs - states.shape[0], states.shape[0])
    centers, footprints, _, features, absgrad, *_ = call.wanted
    padded = padded_like(blend.splats.features)
    targets = [centers, footprints, None if features is None else padded, absgrad]
    arguments = Image(*call.grads[:2]), Image(color, alpha), segments, lists, blend, padded.shape[2]
    grad_centers, grad_footprints, grad_features, grad_absolute = launch_scatter(
        _blend_backward, programs, targets, *arguments, **_launch_options(blend, BACKWARD_REGISTERS)
    )
    grad_features = unpadded(grad_features, blend.splats.features)
    return grad_centers, grad_footprints, None, grad_features, grad_absolute


@triton.jit
def _tile(number: tl.tensor, screen: Screen) -> Tile:
    """Tiles are numbered cell by cell."""
    cell, cells = number // (CELL * CELL), screen.cells
    view = (cell // (cells.across * cells.down)).to(tl.int64)
    row = cell // cells.across % cells.down * CELL + number // CELL % CELL
    column = cell % cells.across * CELL + number % CELL
    lane = tl.arange(0, screen.tile * screen.tile)
    y, x = row * screen.tile + lane // screen.tile, column * screen.tile + lane % screen.tile
    pixel = (view * screen.height + y) * screen.width + x
    inside = (y < screen.height) & (x < screen.width)
    return Tile(view, row, column, x + 0.5, y + 0.5, pixel, inside)


@triton.jit
def _alphas(
    blend: Blend, tile: Tile, row: tl.tensor, exists: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, Footprint]:
    """[G, P] alphas, and offsets from the centres in x and y; and the footprints [G, 1]."""
    center_x, center_y, each = load_splat(blend.splats, row, exists)
    footprint = Footprint(each.a[:, None], each.b[:, None], each.c[:, None], each.opacity[:, None])
    x, y = tile.x[None, :] - center_x[:, None], tile.y[None, :] - center_y[:, None]
    alpha = formulas.alpha_at(footprint, x, y)
    depth = tl.load(blend.splats.depths + row, exists, other=0.0)[:, None]
    if blend.near is not None:
        alpha = tl.where(depth >= tl.load(blend.near + tile.pixel, tile.inside)[None, :], alpha, 0)
    if blend.far is not None:
        alpha = tl.where(depth < tl.load(blend.far + tile.pixel, tile.inside)[None, :], alpha, 0)
    return alpha, x, y, footprint


@triton.jit
def _transmit(alpha: tl.tensor, transmittance: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The transmittance [G, P] behind each Gaussian; 1 / (1 - alpha), or 0 where the pixel has
    ended; and the transmittance [P] behind them all."""
    behind = transmittance[None, :] * tl.cumprod(1 - alpha, 0)
    root = tl.rsqrt(1 - alpha)  # one instruction, where a division takes six
    return behind, tl.where(behind > MIN_TRANSMITTANCE, root * root, 0.0), tl.min(behind, 0)


@triton.jit
def _load_channels(
    array: Pointer, row: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """Rows of a [*, COUNT] array, padded with zeros to `LANES`."""
    channel = tl.arange(0, LANES)[None, :]
    at = array + row[:, None] * COUNT + channel
    return tl.load(at, mask[:, None] & (channel < COUNT), other=0.0).to(tl.float32)


@triton.jit
def _colors(blend: Blend, weight: tl.tensor, features: tl.tensor) -> tl.tensor:
    """[P, lanes] from weights [G, P] and features [G, lanes]."""
    if blend.lanes == 4:
        first, second, third, fourth = unstack4(features)
        return stack4(
            tl.sum(weight * first[:, None], 0),
            tl.sum(weight * second[:, None], 0),
            tl.sum(weight * third[:, None], 0),
            tl.sum(weight * fourth[:, None], 0),
        )
    else:
        return tl.dot(tl.trans(weight), features, input_precision=blend.precision)


@triton.jit
def _colors_vjp(blend: Blend, features: tl.tensor, grad: tl.tensor) -> tl.tensor:
    """Of the weights."""
    if blend.lanes == 4:
        channels, grads = unstack4(features), unstack4(grad)
        total = channels[0][:, None] * grads[0][None, :]
        for channel in tl.static_range(1, blend.splats.channels):
            total += channels[channel][:, None] * grads[channel][None, :]
        return total
    else:
        return tl.dot(features, tl.trans(grad), input_precision=blend.precision)


@triton.jit
def _state(segments: Segments, segment: tl.tensor, blend: Blend) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of a spare segment's colours [P, lanes] and transmittances [P]."""
    pixels: tl.constexpr = blend.screen.tile * blend.screen.tile
    first = (segment - segments.tiles).to(tl.int64) * (blend.splats.channels + 1) * pixels
    at = segments.states + first + tl.arange(0, pixels)
    colors = at[:, None] + tl.arange(0, blend.lanes)[None, :] * pixels
    return colors, at + blend.splats.channels * pixels


@triton.jit
def _open_segment(
    segments: Segments, segment: tl.tensor, number: tl.tensor, start: tl.tensor
) -> None:
    tl.store(segments.spans + 3 * segment.to(tl.int64), number)
    tl.store(segments.spans + 3 * segment.to(tl.int64) + 1, start)


@triton.jit
def _close_segment(segments: Segments, segment: tl.tensor, end: tl.tensor) -> None:
    tl.store(segments.spans + 3 * segment.to(tl.int64) + 2, end)


@kernel
def _blend(
    image: Image,
    segments: Segments,
    spare_taken: Pointer,
    cell_order: Pointer,
    cell_spans: Pointer,
    lists: Lists,
    blend: Blend,
    GROUPS_IN_SEGMENT: tl.constexpr,
) -> None:
    channels: tl.constexpr = blend.splats.channels
    segment = tl.program_id(0)
    cell = tl.load(cell_order + segment // (CELL * CELL)).to(tl.int32)
    number = cell * CELL * CELL + segment % (CELL * CELL)
    tile = _tile(number, blend.screen)
    patch = patch_of(lists, tile.row, tile.column)
    position, end = tl.load(cell_spans + 2 * cell), tl.load(cell_spans + 2 * cell + 1)
    channel = tl.arange(0, blend.lanes)[None, :]

    transmittance = tile.inside.to(tl.float32)
    color = tl.zeros([transmittance.shape[0], blend.lanes], tl.float32)
    coverage, groups = tl.zeros_like(transmittance), 0
    _open_segment(segments, segment, number, position)
    while (position < end) & (tl.max(transmittance) > MIN_TRANSMITTANCE):
        if (groups == GROUPS_IN_SEGMENT) & (segments.spare > 0):
            spare = tl.atomic_add(spare_taken, 1, sem="relaxed")
            if spare < segments.spare:
                _close_segment(segments, segment, position)
                segment, groups = segments.tiles + spare, 0
                _open_segment(segments, segment, number, position)
                colors, transmittances = _state(segments, segment, blend)
                tl.store(colors, color, channel < channels)
                tl.store(transmittances, transmittance)
        index, exists, position = next_group(lists, patch, position, end, blend.group, blend.window)
        alpha, _, _, _footprint = _alphas(
            blend, tile, tile.view * blend.splats.per_view + index, exists
        )
        behind, undo, transmittance = _transmit(alpha, transmittance)
        weight = alpha * undo * behind
        rows = tile.view * blend.splats.feature_stride + index
        features = _load_channels(blend.splats.features, rows, exists, channels, blend.lanes)
        color += _colors(blend, weight, features)
        coverage += tl.sum(weight, 0)
        groups += 1

    _close_segment(segments, segment, position)
    at = image.color + tile.pixel[:, None] * channels + channel
    tl.store(at, color, tile.inside[:, None] & (channel < channels))
    tl.store(image.alpha + tile.pixel, coverage, tile.inside)


@triton.jit
def _monomials(SIDE: tl.constexpr) -> tl.tensor:
    """[P, 8] the factors of `Moments`, about the middle of a tile, and two columns to spare."""
    lane, column = tl.arange(0, SIDE * SIDE)[:, None], tl.arange(0, 8)[None, :]
    x, y = lane % SIDE - (SIDE - 1) / 2, lane // SIDE - (SIDE - 1) / 2
    first = tl.where(column == 0, 1.0, tl.where((column == 2) | (column == 5), y, x))
    return first * tl.where(column < 3, 1.0, tl.where(column == 3, x, y))


@triton.jit
def _column(block: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, block.shape[1])[None, :] == COLUMN, block, 0.0), 1)


@triton.jit
def _load_grad(
    array: Pointer, tile: Tile, COUNT: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:  # [P, LANES]
    if array is None:
        return tl.zeros([tile.pixel.shape[0], LANES], tl.float32)
    else:
        return _load_channels(array, tile.pixel, tile.inside, COUNT, LANES)


@kernel
def _blend_backward(
    grad_centers: Pointer,
    grad_footprints: Pointer,
    grad_features: Pointer,
    grad_absolute: Pointer,
    grad: Image,
    image: Image,
    segments: Segments,
    lists: Lists,
    blend: Blend,
    PADDED_CHANNELS: tl.constexpr,
) -> None:
    """From front to back, as the forward pass. `rest` is what the Gaussians that are still to come
    add to the loss, which an alpha in front of them scales."""
    channels: tl.constexpr = blend.splats.channels
    side: tl.constexpr = blend.screen.tile
    segment = tl.program_id(0)
    span = segments.spans + 3 * segment.to(tl.int64)
    position, end = tl.load(span + 1), tl.load(span + 2)
    if position == end:
        return
    tile = _tile(tl.load(span), blend.screen)
    patch = patch_of(lists, tile.row, tile.column)
    channel = tl.arange(0, blend.lanes)[None, :]

    transmittance = tile.inside.to(tl.float32)
    color = _load_channels(image.color, tile.pixel, tile.inside, channels, blend.lanes)
    if segment >= segments.tiles:
        colors, transmittances = _state(segments, segment, blend)
        color -= tl.load(colors, channel < channels, other=0.0)
        transmittance = tl.load(transmittances)
    grad_color = _load_grad(grad.color, tile, channels, blend.lanes)
    rest = tl.sum(grad_color * color, 1)
    if grad.alpha is not None:
        grad_alpha = tl.load(grad.alpha + tile.pixel, tile.inside, other=0.0)
        coverage = tl.load(image.alpha + tile.pixel, tile.inside, other=0.0)
        rest += grad_alpha * (coverage - (1 - transmittance))
    monomials = _monomials(side)

    while position < end:
        index, exists, position = next_group(lists, patch, position, end, blend.group, blend.window)
        row = tile.view * blend.splats.per_view + index
        feature_row = tile.view * blend.splats.feature_stride + index
        alpha, x, y, column = _alphas(blend, tile, row, exists)
        behind, undo, transmittance = _transmit(alpha, transmittance)
        weight = alpha * undo * behind
        if grad_features is not None:
            sums = tl.dot(weight, grad_color, input_precision=blend.sum_precision)
            offsets = feature_row[:, None] * PADDED_CHANNELS + channel
            scatter_add(grad_features, offsets, sums, exists[:, None] & (channel < PADDED_CHANNELS))

        features = _load_channels(blend.splats.features, feature_row, exists, channels, blend.lanes)
        gain = _colors_vjp(blend, features, grad_color)
        if grad.alpha is not None:
            gain += grad_alpha[None, :]
        added = weight * gain
        hidden = rest[None, :] - tl.cumsum(added, 0)
        rest -= tl.sum(added, 0)
        grad_log_alpha = tl.where(alpha < MAX_ALPHA, added - hidden * (alpha * undo), 0.0)
        if grad_absolute is not None:
            along_x = tl.sum(tl.abs(grad_log_alpha * (column.a * x + column.b * y)), 1)
            along_y = tl.sum(tl.abs(grad_log_alpha * (column.b * x + column.c * y)), 1)
            scatter_rows(grad_absolute, row, tl.join(along_x, along_y), exists, 2)

        sums = tl.dot(grad_log_alpha, monomials, input_precision=blend.sum_precision)
        moments = Moments(
            _column(sums, 0),
            _column(sums, 1),
            _column(sums, 2),
            _column(sums, 3),
            _column(sums, 4),
            _column(sums, 5),
        )
        center_x, center_y, footprint = load_splat(blend.splats, row, exists)
        center_x, center_y = (
            center_x - (tile.column + 0.5) * side,
            center_y - (tile.row + 0.5) * side,
        )
        moments = formulas.moments_about(moments, center_x, center_y)
        grad_x, grad_y, grad_footprint = formulas.alpha_vjp(footprint, moments)
        if grad_centers is not None:
            scatter_rows(grad_centers, row, tl.join(grad_x, grad_y), exists, 2)
        if grad_footprints is not None:
            scatter_rows(grad_footprints, row, stack4(*grad_footprint), exists, 4)
