"""Helpers that keep portable code vectorised and its memory bounded."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar, cast

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Fields = TypeVar("Fields")

CPU_CHUNK, GPU_CHUNK = 1 << 17, 1 << 22


def chunk_size(like: Tensor) -> int:
    """How many items to work on at once: a CPU wants them in cache, a GPU wants few launches."""
    return CPU_CHUNK if like.is_cpu else GPU_CHUNK


def slices(costs: Tensor, budget: int) -> Iterator[slice]:
    """Consecutive runs of the items with `costs` [N]; each exceeds `budget` by one item at most.

    There is always a run, so that empty results keep their shape and their place in the graph.
    """
    ends = costs.cumsum(0)
    total = int(ends[-1]) if len(ends) else 0
    marks = budget * torch.arange(1, -(-total // budget) or 1, device=costs.device)
    cuts = sorted({*(torch.searchsorted(ends, marks) + 1).tolist(), len(costs)})
    return map(slice, [0, *cuts], cuts)


def expand_runs(counts: Tensor, total: int | None = None) -> tuple[Tensor, Tensor]:
    """For runs of lengths `counts` [N] laid end to end: each item's run, and its place in it.

    Without the `total` of the counts, this waits for the device.
    """
    run = torch.repeat_interleave(counts.long(), output_size=total)
    starts = counts.cumsum(0) - counts
    return run, torch.arange(len(run), device=counts.device) - starts.index_select(0, run)


def map_chunks(function: Callable[[slice], Tensor], parts: Iterator[slice]) -> Tensor:
    """Concatenate `function(part)`. Several parts are recomputed in backward, not kept."""
    listed = list(parts)
    if len(listed) == 1:
        return function(listed[0])
    if torch.is_grad_enabled():
        function = partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False)
    return torch.cat([function(part) for part in listed])


def even_slices(count: int, size: int) -> Iterator[slice]:
    """Runs of `size` items that cover `count` items; one empty run if there are none."""
    return (slice(start, start + size) for start in range(0, max(count, 1), size))


def take(fields: Fields, index: Tensor | slice) -> Fields:
    """The items `index` of every tensor [N] in a named tuple, which may be nested."""
    if isinstance(fields, Tensor):
        taken = fields[index] if isinstance(index, slice) else fields.index_select(0, index)
        return cast(Fields, taken)
    return type(fields)(*(take(field, index) for field in fields))  # type: ignore[attr-defined]


def add_rows(target: Tensor, index: Tensor, values: Tensor) -> Tensor:
    """`target[index] += values`, in the same order on every run. Returns `target`."""
    if target.is_cuda:  # where `index_add` uses atomics, and `index_put` sorts
        return target.index_put_((index,), values, accumulate=True)
    return target.index_add_(0, index, values)


def spread(values: Tensor, index: Tensor, like: Tensor) -> Tensor:
    """Zeros [*like.shape, ...] that hold `values` [N, ...] at the flat positions `index` [N]."""
    zeros = values.new_zeros(like.numel(), *values.shape[1:])
    return zeros.index_put((index,), values).view(*like.shape, *values.shape[1:])
