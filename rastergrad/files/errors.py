"""How a bad file is reported."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

PathLike = str | os.PathLike[str]


class FileError(ValueError):
    """A file cannot be read or written. The message is one line: its name, then the cause."""

    def __init__(self, path: PathLike, cause: str) -> None:
        super().__init__(path, cause)

    def __str__(self) -> str:
        path, cause = self.args
        return f"{path}: {' '.join(cause.split())}"


class NoFaces(ValueError):
    """A model's file is sound, but it is no mesh."""

    def __init__(self) -> None:
        super().__init__("holds no faces; is it truncated, or a point cloud for load_points?")


@contextmanager
def blaming(path: PathLike) -> Iterator[None]:
    """Turn whatever goes wrong with one file into a `FileError` that names it."""
    try:
        with np.errstate(all="ignore"):  # what is not finite is refused afterwards
            yield
    except FileError:
        raise
    except OSError as error:
        raise FileError(path, error.strerror or str(error)) from error
    except ValueError as error:
        raise FileError(path, str(error)) from error
    except KeyError as error:
        raise FileError(path, f"{error} is missing") from error
    except (IndexError, TypeError, AttributeError, ArithmeticError, struct.error) as error:
        raise FileError(path, f"malformed or truncated ({error})") from error
    except RecursionError as error:
        raise FileError(path, "nested too deeply") from error
