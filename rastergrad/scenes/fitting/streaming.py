"""Going through any number of photos in bounded memory, alone or shared among ranks."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from rastergrad.scenes.files.views import View

Item = TypeVar("Item")
# Told the step's name, how much of it is done, and how much there is.
Progress = Callable[[str, int, int], None]

_MOST_THREADS = 12


def quietly(step: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


def read_ahead(
    views: Sequence[View], sizes: Sequence[tuple[int, int]], device: torch.device
) -> Iterator[Tensor]:
    """Each view's `planes` [4, H, W] in turn, while threads decode the next few."""
    threads = min(torch.get_num_threads(), _MOST_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        jobs = (pool.submit(view.decode, size) for view, size in zip(views, sizes, strict=True))
        pending = deque(islice(jobs, threads))
        for size in sizes:
            pending.extend(islice(jobs, 1))
            yield View.planes(pending.popleft().result(), size, device)


@dataclass(frozen=True)
class Ranks:
    """The processes that share the views. Without a group, this one is alone."""

    group: "dist.ProcessGroup | None" = None

    @property
    def is_first(self) -> bool:
        return self.group is None or self.group.rank() == 0

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """This rank's part."""
        return items if self.group is None else items[self.group.rank() :: self.group.size()]

    def collect(self, part: Sequence[Item]) -> list[Item]:
        """The inverse of `share`, on every rank. Tensors in `part` must be on the CPU."""
        if self.group is None:
            return list(part)
        parts: list[Any] = [None] * self.group.size()
        dist.all_gather_object(parts, list(part), self.group)
        return [parts[k % len(parts)][k // len(parts)] for k in range(sum(map(len, parts)))]

    def once(self, compute: Callable[[], Item]) -> Item:
        """The first rank's result, for choices in which rounding must not part the ranks."""
        return self.collect([compute()] if self.is_first else [])[0]

    def add_up(self, tensor: Tensor) -> None:
        if self.group is not None:
            dist.all_reduce(tensor, dist.ReduceOp.SUM, self.group)

    def keep_greatest(self, tensor: Tensor) -> None:
        if self.group is not None:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group)
