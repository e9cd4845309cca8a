"""Going through any number of photos in bounded memory."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import torch
from torch import Tensor

from rastergrad.scenes.files.views import View

_MOST_THREADS = 12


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
