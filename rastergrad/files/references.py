"""The other files that a model names."""

import posixpath
import warnings
from pathlib import Path, PureWindowsPath

from torch import Tensor

from rastergrad.files.errors import blaming
from rastergrad.files.images import read_samples, to_linear


class References:
    """Finds files in the model's folder and below it, so that a model can reach nothing else."""

    def __init__(self, model: Path) -> None:
        self.model = model
        self.found = [model]
        self._images: dict[Path, Tensor] = {}

    def find(self, name: str) -> Path | None:
        """The file `name`, or one of that base name beside the model, in any letter case."""
        name = posixpath.normpath(name.replace("\\", "/"))
        for parts in name.split("/"), [PureWindowsPath(name).name]:
            path: Path | None = self.model.parent
            for part in parts:
                path = child_named(path, part) if path else None
            if path and path.is_file():
                self.found.append(path)
                return path
        return None

    def image(self, name: str) -> Tensor | None:  # [H, W, C] linear light
        """None, with a warning, if there is no such file."""
        path = self.find(name)
        if path is None:
            self.warn_missing(name)
            return None
        if path not in self._images:
            with blaming(path):
                self._images[path] = to_linear(read_samples(path, upright=False))
        return self._images[path]

    def warn_missing(self, name: str) -> None:
        message = f"{self.model}: {name!r} is not in the model's folder, and is left out"
        warnings.warn(message, stacklevel=2)


def child_named(folder: Path, name: str) -> Path | None:
    """The entry `name` of `folder`, or else one that differs in letter case. Never `..`."""
    if name in ("", ".", "..") or name != PureWindowsPath(name).name:
        return None
    if (folder / name).exists():
        return folder / name
    entries = folder.iterdir() if folder.is_dir() else ()
    return min((entry for entry in entries if entry.name.lower() == name.lower()), default=None)
