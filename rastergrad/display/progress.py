"""How long work tells of its progress."""

from collections.abc import Callable

# Told the step's name, how much of it is done, and how much there is.
Progress = Callable[[str, int, int], None]


def quietly(step: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""
