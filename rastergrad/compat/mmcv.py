"""mmcv's functional sparse convolution (`mmcv.ops.sparse_ops`), in its signatures and layouts.

The layers, which load mmcv's weights, are in `rastergrad.sparse`.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rastergrad.ops import checks
from rastergrad.ops.runtime import private
from rastergrad.ops.sparse.convolution import convolve
from rastergrad.ops.sparse.neighbours import Kind, Sizes, checked_window, map_for
from rastergrad.ops.sparse.plans import Wiring, plan_for
from rastergrad.ops.sparse.sites import checked_sites

__all__ = ["get_indice_pairs", "indice_conv"]


def get_indice_pairs(
    indices: Tensor,
    batch_size: int,
    spatial_shape: Sequence[int],
    ksize: Sizes = 3,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    out_padding: Sizes = 0,
    subm: bool = False,
    transpose: bool = False,
    grid: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """From `indices` [M, 1 + n]: the output sites [Mo, 1 + n], the pairs, and their counts [Q].

    The pairs [Q, 2, M] are each offset's input and output rows, padded with -1. All are int32.
    `grid` is mmcv's scratch memory, which is not needed. Unlike mmcv's, a dilated submanifold
    kernel is centred on its site.
    """
    where = "get_indice_pairs"
    sites = checked_sites(where, indices, spatial_shape, batch_size)
    kind: Kind = "submanifold" if subm else "transposed" if transpose else "regular"
    sizes = (
        ksize,
        1 if subm else stride,
        padding,
        dilation,
        out_padding if kind == "transposed" else 0,
    )
    window, shape = checked_window(where, len(spatial_shape), kind, *sizes), None
    if kind == "transposed":
        # Callers size the output by mmcv's formula, which leaves the dilation out.
        shape = window._replace(dilation=(1,) * len(spatial_shape)).output_shape(spatial_shape)
    neighbours = map_for(where, sites, window, shape)

    table = neighbours.wiring.forward.table(len(neighbours.outputs))
    present = table >= 0
    offset, output = present.nonzero(as_tuple=True)
    counts = present.sum(1)
    place = torch.arange(len(offset), device=table.device) - (counts.cumsum(0) - counts)[offset]
    pairs = table.new_full((len(table), 2, len(sites)), -1)
    pairs[offset, :, place] = torch.stack([table[offset, output], output.int()], 1)
    return neighbours.outputs.indices, pairs, counts.int()


def indice_conv(
    features: Tensor,
    filters: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    num_activate_out: int,
    inverse: bool = False,
    subm: bool = False,
) -> Tensor:
    """Add each pair's input row, times its offset's matrix, to its output row.

    `features` [M, Ci] and `filters` [*ksize, Ci, Co] give [num_activate_out, Co]. The pairs
    [Q, 2, N] and their counts [Q] say everything, so `subm` is not read. Differentiable in
    `features` and `filters`. The pairs are checked and arranged at every call; on CUDA bad ones
    trip an assertion on the device.
    """
    where = "indice_conv"
    checks.floating(where, "features", features, ("M", "Ci"))
    shapes: list[Sequence[int | str]] = [
        (*["k"] * axes, features.shape[1], "Co") for axes in range(1, 5)
    ]
    checks.floating(where, "filters", filters, *shapes)
    offsets, inputs, outputs = math.prod(filters.shape[:-2]), len(features), int(num_activate_out)
    checks.integer(where, "indice_pairs", indice_pairs, (offsets, 2, "N"))
    checks.integer(where, "indice_pair_num", indice_pair_num, (offsets,))
    width, device = indice_pairs.shape[2], indice_pairs.device
    _require_range(where, "indice_pair_num", indice_pair_num, width + 1)
    paired = torch.arange(width, device=device) < indice_pair_num.to(device)[:, None]
    input, output = (indice_pairs.flip(1) if inverse else indice_pairs).unbind(1)
    _require_range(where, "indice_pairs' input rows", input, inputs, paired)
    _require_range(where, "indice_pairs' output rows", output, outputs, paired)
    plans = []
    for result, source, count in (output, input, outputs), (input, output, inputs):
        # The padding goes to a column of its own, so that nothing is counted on the host.
        table = paired.new_full((offsets, count + 1), -1, dtype=torch.int32)
        table = table.scatter_(1, result.long().where(paired, count), source.int())[:, :count]
        message = f"{where}: indice_pairs must hold a row at most once for each offset"
        _require((table >= 0).sum() == paired.sum(), message)
        plans.append(plan_for(table))
    return convolve(features, filters, None, Wiring(outputs, *plans))


def _require(condition: Tensor, message: str) -> None:
    """An error on CPU, and elsewhere an assertion on the device."""
    if not condition.is_cpu:
        private.assert_on_device(condition, message)
    elif not condition:
        raise ValueError(message)


def _require_range(
    where: str, name: str, indices: Tensor, count: int, used: Tensor | None = None
) -> None:
    """The `used` ones of the `indices` lie in [0, count)."""
    if indices.is_cpu:
        checks.index_range(where, name, indices if used is None else indices[used], count)
        return
    outside = (indices < 0) | (indices >= count)
    outside = outside if used is None else outside & used
    _require(~outside.any(), f"{where}: {name} must lie in [0, {count})")
