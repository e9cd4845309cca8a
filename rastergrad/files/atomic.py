"""Writing files whole or not at all."""

import secrets
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from rastergrad.files.errors import FileError, blaming


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write every file beside its place, and only then move them all in."""
    check_writable(contents)
    drafts = {path: path.with_name(f".{secrets.token_hex(8)}.part") for path in contents}
    try:
        for path, draft in drafts.items():
            with blaming(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                draft.write_bytes(contents[path])
        for path, draft in drafts.items():
            with blaming(path):
                draft.replace(path)
    finally:
        for draft in drafts.values():
            if draft.exists():
                draft.unlink()


def check_writable(outputs: Iterable[Path], inputs: Iterable[Path] = ()) -> None:
    """Refuse an output that is a folder, is an input under any name, or cannot be written."""
    sources, tried = list(inputs), set()
    for output in outputs:
        with blaming(output):
            if output.is_dir():
                raise FileError(output, "is a folder")
            folder = next(parent for parent in output.absolute().parents if parent.exists())
            if not folder.is_dir():
                raise FileError(output, f"{folder} is not a folder")
            if output.exists() and any(s.exists() and output.samefile(s) for s in sources):
                raise FileError(output, "is an input and would be replaced; choose another output")
            if folder not in tried:
                _try_writing(folder)
                tried.add(folder)


def _try_writing(folder: Path) -> None:
    """Permissions do not tell: a disk may be read-only, or a share refuse."""
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"{folder} cannot be written to ({error.strerror})") from error
