"""The cameras of a transforms.json file, as Blender, instant-ngp and nerfstudio write it."""

import json
import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from rastergrad.files.decoding import stored_size
from rastergrad.files.errors import blaming
from rastergrad.files.foreign import refuse_other_formats
from rastergrad.files.lenses import make_lens, parameter_names
from rastergrad.files.references import Listings
from rastergrad.files.views import View, make_camera
from rastergrad.render.camera import Camera

OPENCV_FROM_OPENGL = np.diag([1.0, -1.0, -1.0, 1.0])
_LENS_TERMS: Sequence[str] = "k1", "k2", "k3", "k4", "p1", "p2"
_INTRINSICS = "w", "h", "fl_x", "fl_y", "cx", "cy", "camera_angle_x", "camera_angle_y"
_IMPLIED_SUFFIXES = "", ".png", ".jpg", ".jpeg", ".exr"
# instant-ngp's keys for lenses that have no pinhole core, and for what else changes a photo.
_OTHER_LENSES = "latlong", "equirectangular", "orthographic", "ftheta_p0"
_NOT_APPLIED = "rolling_shutter", "transform_matrix_end", "white_transparent", "black_transparent"


class Transforms(NamedTuple):
    views: list[View]
    world_from_original: np.ndarray | None  # [4, 4] nerfstudio's, from the world that was solved
    points: Path | None


def read_transforms(path: Path, listings: Listings) -> Transforms:
    with blaming(path):
        root, folder = _read_json(path), path.parent
        frames = [_with_numbers(root | frame) for frame in root["frames"]]
        photos = [_find(folder, frame["file_path"], listings) for frame in frames]
        common = os.path.commonpath([photo.absolute().parent for photo in photos] or [path])
        views = [
            _read_view(frame, photo, photo.absolute().relative_to(common).as_posix())
            for frame, photo in zip(frames, photos, strict=True)
        ]
        masks = (
            _mask(folder, frame, photo, listings)
            for frame, photo in zip(frames, photos, strict=True)
        )
        views = [replace(view, mask=mask) for view, mask in zip(views, masks, strict=True)]
        if unused := [key for key in _NOT_APPLIED if any(np.any(f.get(key, 0)) for f in frames)]:
            warnings.warn(f"{path}: it is read without {', '.join(unused)}", stacklevel=2)
        applied, points = root.get("applied_transform"), root.get("ply_file_path")
        return Transforms(
            views,
            None if applied is None else _matrix(applied),
            _find(folder, points, listings) if points else None,
        )


def read_masks(path: Path, listings: Listings) -> dict[Path, Path]:
    """Only the masks that the file gives, by their photos."""
    with blaming(path):
        frames = _read_json(path)["frames"]
        photos = [_find(path.parent, frame["file_path"], listings) for frame in frames]
        masks = {p: _mask(path.parent, f, p, listings) for f, p in zip(frames, photos, strict=True)}
        return {photo.resolve(): mask for photo, mask in masks.items() if mask}


def encode_transforms(cameras: Camera, names: Sequence[str]) -> bytes:
    """A file for perspective `cameras` whose photos have those `names`."""
    poses = cameras.world_from_camera.double().numpy(force=True) @ OPENCV_FROM_OPENGL
    intrinsics = torch.cat([cameras.focal, cameras.center], 1).tolist()
    frames = [
        {"file_path": name, "transform_matrix": pose.tolist()}
        | dict(zip(("fl_x", "fl_y", "cx", "cy"), values, strict=True))
        for name, pose, values in zip(names, poses, intrinsics, strict=True)
    ]
    return json.dumps(
        {"h": cameras.size[0], "w": cameras.size[1], "frames": frames}, indent=1
    ).encode()


def _read_json(path: Path) -> dict[str, Any]:
    data = path.read_bytes()
    try:
        root = json.loads(data)
    except ValueError as error:
        refuse_other_formats(path, data)
        raise ValueError(f"truncated, or not JSON ({error})") from None
    if not isinstance(root, dict) or "frames" not in root:
        refuse_other_formats(path, data)
        raise ValueError("'frames' is missing; is it a transforms.json?")
    return root


def _with_numbers(settings: dict[str, Any]) -> dict[str, Any]:
    """Converters from XML or EXIF leave numbers as text, and null for what they lack."""
    given = {key: value for key, value in settings.items() if value is not None}
    for key in given.keys() & {*_INTRINSICS, *_LENS_TERMS}:
        try:
            given[key] = float(given[key])
        except (TypeError, ValueError):
            raise ValueError(f"{key} must be a number, got {given[key]!r:.60}") from None
    return given


def _mask(folder: Path, frame: dict[str, Any], photo: Path, listings: Listings) -> Path | None:
    if frame.get("mask_path"):
        return _find(folder, frame["mask_path"], listings)
    # instant-ngp's alpha in a file of its own.
    names = (f"{stem}.alpha{photo.suffix}" for stem in (photo.name, photo.stem))
    return next(filter(None, (listings.child(photo.parent, name) for name in names)), None)


def _find(folder: Path, name: str, listings: Listings) -> Path:
    """Blender leaves the extension out, and absolute paths go stale when a capture is moved."""
    written = folder / name.replace("\\", "/")
    for parent in written.parent, folder / written.parent.name:
        for suffix in _IMPLIED_SUFFIXES:
            if found := listings.child(parent, written.name + suffix):
                return found
    return written


def _matrix(rows: Any) -> np.ndarray:  # [4, 4]
    given, matrix = np.array(rows, float), np.eye(4)
    if given.shape not in ((3, 4), (4, 4)):
        raise ValueError(f"a matrix must be 4×4 or 3×4, got {list(given.shape)}")
    matrix[: len(given)] = given
    if not np.allclose(matrix[3], [0, 0, 0, 1], atol=1e-5):
        raise ValueError(f"a matrix ends in the row {matrix[3].tolist()}; is it transposed?")
    return matrix


def _read_view(settings: dict[str, Any], photo: Path, name: str) -> View:
    if lens := next((key for key in _OTHER_LENSES if settings.get(key, False) is not False), None):
        raise ValueError(f"the lens {lens!r} is not supported; use a pinhole or fisheye one")
    if "w" in settings and "h" in settings:
        height, width = round(settings["h"]), round(settings["w"])
    else:
        with blaming(photo):
            height, width = stored_size(photo)[0] if photo.exists() else (1, 1)

    def focal(axis: str, side: int) -> float | None:
        angle = settings.get(f"camera_angle_{axis}") or math.radians(settings.get(f"{axis}_fov", 0))
        return settings.get(f"fl_{axis}") or (angle and side / 2 / math.tan(angle / 2))

    fx = focal("x", width) or focal("y", height)
    if not fx:
        raise ValueError("gives no focal length: neither fl_x nor camera_angle_x")
    fy = focal("y", height) or fx
    center = settings.get("cx", width / 2), settings.get("cy", height / 2)

    model = settings.get("camera_model") or (
        "OPENCV_FISHEYE" if settings.get("is_fisheye") else "OPENCV"
    )
    parameter_names(model)
    terms = {key: settings[key] for key in _LENS_TERMS if key in settings}
    terms |= zip(_LENS_TERMS, settings.get("distortion_params", ()), strict=False)

    pose = settings.get("transform_matrix_start") or settings["transform_matrix"]
    world_from_camera = _matrix(pose) @ OPENCV_FROM_OPENGL
    # Blender's cameras keep their object's scale, which changes nothing that they see.
    world_from_camera[:3, :3] /= np.linalg.norm(world_from_camera[:3, :3], axis=0).clip(1e-30)
    camera = make_camera(np.linalg.inv(world_from_camera), (fx, fy), center, (height, width))
    return View(name, camera, photo, make_lens(model, terms))
