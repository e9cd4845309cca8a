"""Progress on standard error."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from rastergrad.display.progress import Progress

_FORMAT = "{desc:<26}{percentage:3.0f}% |{bar:30}| {elapsed}<{remaining}"


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """A bar for each step on a terminal. A log gets a line for each step that takes a while."""
    on_terminal = sys.stderr.isatty()
    bars: dict[str, tqdm] = {}

    def close() -> None:
        for bar in bars.values():
            bar.close()

    def show(step: str, done: int, total: int) -> None:
        if step not in bars:
            close()
            pace = {} if on_terminal else {"delay": 5, "mininterval": 5}
            bars[step] = tqdm(
                desc=step, total=total, bar_format=_FORMAT, leave=not on_terminal, **pace
            )
        bars[step].update(done - bars[step].n)

    try:
        yield show
    finally:
        close()
