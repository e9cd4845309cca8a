"""How a bad file is reported."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager

PathLike = str | os.PathLike[str]


class FileError(ValueError):
    """A file cannot be read or written. The message is one line: its name, then the cause."""

    def __init__(self, path: PathLike, cause: str) -> None:
        super().__init__(path, cause)

    def __str__(self) -> str:
        path, cause = self.args
        return f"{path}: {' '.join(cause.split())}"


@contextmanager
def blaming(path: PathLike) -> Iterator[None]:
    """Turn whatever goes wrong with one file into a `FileError` that names it."""
    try:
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
