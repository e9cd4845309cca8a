"""The cameras of a COLMAP model, as text or binary.

pycolmap is not used: it bundles GPL code, and hangs on a count that its file cannot hold.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from rastergrad.files.errors import FileError, blaming
from rastergrad.files.gltf import quaternion_matrix
from rastergrad.files.lenses import MODELS, make_lens, parameter_names
from rastergrad.files.references import child_named
from rastergrad.files.views import View, make_camera

CameraRecord = tuple[int, str, int, int, list[float]]  # id, model, width, height, parameters
ImageRecord = tuple[list[float], int, str]  # quaternion and translation, camera id, name
_BYTES_PER_OBSERVATION = 24


def model_files(folder: Path) -> list[Path]:
    """The cameras file and the images file, or nothing if `folder` holds no model."""
    for suffix in ".bin", ".txt":
        cameras, images = (child_named(folder, name + suffix) for name in ("cameras", "images"))
        if cameras and images:
            return [cameras, images]
        if cameras:
            raise FileError(folder / f"images{suffix}", "No such file or directory")
    return []


def read_views(cameras_file: Path, images_file: Path, photos: Path) -> list[View]:
    binary = cameras_file.suffix.lower() == ".bin"
    cameras = {}
    with blaming(cameras_file):
        for number, model, width, height, values in (_binary_cameras if binary else _text_cameras)(
            cameras_file
        ):
            names = parameter_names(model)
            if len(values) != len(names):
                raise ValueError(f"{model} needs {len(names)} parameters, got {len(values)}")
            named = dict(zip(names, values, strict=True))
            focal = [named["f"]] * 2 if "f" in named else [named["fx"], named["fy"]]
            intrinsics = focal, (named["cx"], named["cy"]), (height, width)
            make_camera(np.eye(4), *intrinsics)  # so that a fault is laid to this file
            cameras[number] = intrinsics, make_lens(model, named)
    views = []
    with blaming(images_file):
        for pose, number, name in (_binary_images if binary else _text_images)(images_file):
            if number not in cameras:
                raise ValueError(f"{name} uses camera {number}, which {cameras_file.name} lacks")
            camera_from_world = np.eye(4)
            camera_from_world[:3] = np.column_stack([quaternion_matrix(*pose[:4]), pose[4:]])
            (intrinsics, lens), name = cameras[number], name.replace("\\", "/")
            views.append(
                View(name, make_camera(camera_from_world, *intrinsics), photos / name, lens)
            )
    return views


def _lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        yield from (line.strip() for line in file if not line.lstrip().startswith("#"))


def _text_cameras(path: Path) -> Iterator[CameraRecord]:
    for line in filter(None, _lines(path)):
        number, model, width, height, *values = line.split()
        yield int(number), model, int(width), int(height), [float(value) for value in values]


def _text_images(path: Path) -> Iterator[ImageRecord]:
    observations_next = False  # a line that is often empty, and that editors then drop
    for line in _lines(path):
        words = line.split(maxsplit=9)
        if observations_next and (not line or line.split()[-1].removeprefix("-").isdigit()):
            observations_next = False
        elif len(words) == 10:
            observations_next = True
            yield [float(word) for word in words[1:8]], int(words[8]), words[9]
        elif line:
            raise ValueError(f"truncated or malformed at {line[:60]!r}")


def _unpack(file: BinaryIO, layout: str) -> tuple[Any, ...]:
    data = file.read(struct.calcsize(layout))
    if len(data) < struct.calcsize(layout):
        raise ValueError("truncated, or holds fewer records than its count says")
    return struct.unpack(layout, data)


def _binary_cameras(path: Path) -> Iterator[CameraRecord]:
    with path.open("rb") as file:
        for _ in range(*_unpack(file, "<Q")):
            number, model_number, width, height = _unpack(file, "<IIQQ")
            model = dict(enumerate(MODELS)).get(model_number, f"number {model_number}")
            yield (
                number,
                model,
                width,
                height,
                list(_unpack(file, f"<{len(parameter_names(model))}d")),
            )


def _binary_images(path: Path) -> Iterator[ImageRecord]:
    with path.open("rb") as file:
        for _ in range(*_unpack(file, "<Q")):
            _, *pose, number = _unpack(file, "<I7dI")
            name = b"".join(iter(lambda: _unpack(file, "c")[0], b"\0")).decode(
                errors="surrogateescape"
            )
            (observations,) = _unpack(file, "<Q")
            end = file.tell() + observations * _BYTES_PER_OBSERVATION
            if end > path.stat().st_size:
                raise ValueError(
                    f"truncated, or a wrong count: it cannot hold {observations} observations"
                )
            file.seek(end)
            yield pose, number, name
