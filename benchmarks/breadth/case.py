"""What a case is."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from benchmarks.contest import Contest


class Setting(NamedTuple):
    device: str
    shrink: int  # divides the sides of images and textures, and its square divides counts

    def size(self, height: int, width: int | None = None) -> tuple[int, int]:
        return height // self.shrink, (width or height) // self.shrink

    def count(self, count: int) -> int:
        return max(count // self.shrink**2, 1)


class Entry(NamedTuple):
    interface: str
    contest: Contest
    reads: Iterable[Tensor]  # with the results, the least that must cross the memory bus


def sample_file(name: str) -> Path:
    """Raises FileNotFoundError, which skips the case, if there is no such data."""
    return Path(os.environ.get("RASTERGRAD_DATA", "no RASTERGRAD_DATA"), name).resolve(strict=True)
