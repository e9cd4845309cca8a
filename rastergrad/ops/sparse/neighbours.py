"""Neighbour maps: which input sites each output site of a convolution reads."""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from rastergrad.ops import checks
from rastergrad.ops.runtime.upload import upload
from rastergrad.ops.sparse.plans import Wiring, plan_for, wiring_of_pairs
from rastergrad.ops.sparse.search import find_neighbours
from rastergrad.ops.sparse.sites import Sites, check_extents, keys_of, sites_from_keys

Kind = Literal["submanifold", "regular", "transposed"]
Sizes = int | Sequence[int]

MAX_OFFSETS = 4096


class Window(NamedTuple):
    """A convolution's geometry, with a number for each axis."""

    kind: Kind
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    output_padding: tuple[int, ...]

    def output_shape(self, input_shape: Sequence[int]) -> tuple[int, ...]:
        shape = []
        for side, size, stride, padding, dilation, extra in zip(
            input_shape, *self[1:], strict=True
        ):
            span = dilation * (size - 1) + 1
            if self.kind == "transposed":
                shape.append((side - 1) * stride - 2 * padding + span + extra)
            else:
                shape.append((side + 2 * padding - span) // stride + 1)
        return tuple(shape)


@dataclass(frozen=True, eq=False)
class NeighbourMap:
    """The sites on both sides of a convolution, and how they are joined. Layers can share one."""

    inputs: Sites
    outputs: Sites
    window: Window
    wiring: Wiring

    def inverse(self) -> "NeighbourMap":
        """The map that leads back to the input sites, along the same pairs."""
        _, forward, backward = self.wiring
        if backward is None:
            backward = forward._replace(sources=forward.sources.flip(0), used=forward.used.flip(0))
        wiring = Wiring(len(self.inputs), backward, forward)
        return NeighbourMap(self.outputs, self.inputs, self.window, wiring)


def neighbour_map(
    sites: Sites,
    kernel_size: Sizes,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    output_padding: Sizes = 0,
    *,
    kind: Kind = "regular",
) -> NeighbourMap:
    """The map of a convolution over `sites`, built on their device.

    "submanifold" keeps the sites and centres the kernel on each, whatever `padding` says. The other
    kinds give every site that the kernel reaches, sorted, and wait for the device to count them.
    """
    where, sizes = "neighbour_map", (kernel_size, stride, padding, dilation, output_padding)
    return map_for(where, sites, checked_window(where, len(sites.spatial_shape), kind, *sizes))


def checked_window(where: str, axes: int, kind: Kind, *sizes: Sizes) -> Window:
    """`sizes` are the fields of a `Window`, each one number or one for each axis."""
    checks.choice(where, "kind", kind, Kind)
    fields = zip(Window._fields[1:], sizes, (1, 1, 0, 1, 0), strict=True)
    window = Window(kind, *(_per_axis(where, axes, *field) for field in fields))
    if math.prod(window.kernel_size) > MAX_OFFSETS:
        raise ValueError(
            f"{where}: kernel_size may span {MAX_OFFSETS} cells, got {list(window.kernel_size)}"
        )
    if kind != "transposed" and any(window.output_padding):
        raise ValueError(f"{where}: output_padding is for transposed convolutions, got {kind}")
    if kind != "submanifold":
        return window
    if max(window.stride) > 1:
        raise ValueError(f"{where}: a submanifold's stride must be 1, got {list(window.stride)}")
    centre = zip(window.kernel_size, window.dilation, strict=True)
    return window._replace(padding=tuple(size // 2 * dilation for size, dilation in centre))


def _per_axis(where: str, axes: int, name: str, value: Sizes, least: int) -> tuple[int, ...]:
    try:
        values = tuple(map(operator.index, value if hasattr(value, "__len__") else [value] * axes))  # type: ignore[arg-type]
    except TypeError:
        values = ()
    if len(values) != axes or min(values) < least:
        raise ValueError(
            f"{where}: {name} must be 1 or {axes} integers of at least {least}, got {value!r}"
        )
    return values


def map_for(
    where: str, sites: Sites, window: Window, output_shape: Sequence[int] | None = None
) -> NeighbourMap:
    if window.kind == "submanifold":
        return NeighbourMap(sites, sites, window, _wire_in_place(where, sites, window))
    extents = (sites.batch_size, *(output_shape or window.output_shape(sites.spatial_shape)))
    check_extents(f"{where}'s output", extents)
    keys, reached = _reached_cells(sites, window, extents)
    offset, input = reached.nonzero(as_tuple=True)
    outputs, output = sites_from_keys(keys[offset, input], extents)
    wiring = wiring_of_pairs(offset, input, output, len(keys), len(sites), len(outputs))
    return NeighbourMap(sites, outputs, window, wiring)


def _wire_in_place(where: str, sites: Sites, window: Window) -> Wiring:
    # With a margin on each axis, a neighbour's key is the site's plus a constant, and never wraps.
    sides = [
        side + margin for side, margin in zip(sites.spatial_shape, window.padding, strict=True)
    ]
    extents = (sites.batch_size, *sides)
    check_extents(where, extents)
    steps = [
        range(-padding, size * dilation - padding, dilation)
        for size, _, padding, dilation, _ in zip(*window[1:], strict=True)
    ]
    offsets = torch.tensor(list(itertools.product([0], *steps)))
    shifts = upload(keys_of(offsets, extents), sites.indices.device)
    keys = keys_of(sites.indices, extents)[sites.order]
    table = find_neighbours(keys, sites.order, shifts)
    if all(size % 2 for size in window.kernel_size):
        return Wiring(len(sites), plan_for(table), None)
    mirrored = find_neighbours(keys, sites.order, -shifts)
    return Wiring(len(sites), plan_for(table), plan_for(mirrored))


def _reached_cells(sites: Sites, window: Window, extents: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The key [Q, M] of the output cell that a site feeds at an offset, and whether one exists."""
    batch, *coordinates = sites.indices.long().T
    keys, reached = batch[None], torch.ones_like(batch[None], dtype=torch.bool)
    axes = zip(coordinates, extents[1:], *window[1:5], strict=True)
    for coordinate, side, size, stride, padding, dilation in axes:
        step = torch.arange(size, device=batch.device)[:, None] * dilation - padding
        if window.kind == "transposed":
            cell = coordinate * stride + step
        else:
            unstrided = coordinate - step
            cell = (unstrided // stride).where(unstrided % stride == 0, -1)
        keys = torch.add(cell, keys[:, None], alpha=side).flatten(0, 1)
        reached = (reached[:, None] & ((cell >= 0) & (cell < side))).flatten(0, 1)
    return keys, reached
