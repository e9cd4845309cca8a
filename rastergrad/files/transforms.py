"""The cameras of a transforms.json file, as Blender, instant-ngp and nerfstudio write it."""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rastergrad.files.errors import blaming
from rastergrad.files.images import stored_size
from rastergrad.files.lenses import make_lens, parameter_names
from rastergrad.files.references import child_named
from rastergrad.files.views import View, make_camera
from rastergrad.render.camera import Camera

OPENCV_FROM_OPENGL = np.diag([1.0, -1.0, -1.0, 1.0])
_LENS_TERMS: Sequence[str] = "k1", "k2", "k3", "k4", "p1", "p2"
_IMPLIED_SUFFIXES = "", ".png", ".jpg", ".jpeg", ".exr"


def read_views(path: Path) -> tuple[list[View], np.ndarray | None]:
    """The views, and nerfstudio's matrix [4, 4] from the world that was solved to theirs."""
    with blaming(path):
        try:
            root = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"truncated, or not JSON ({error})") from None
        photos = [_find(path.parent, frame["file_path"]) for frame in root["frames"]]
        common = os.path.commonpath([photo.absolute().parent for photo in photos] or [path])
        views = [
            _read_view(
                root | frame, photo, photo.absolute().relative_to(common).as_posix(), path.parent
            )
            for frame, photo in zip(root["frames"], photos, strict=True)
        ]
        applied = root.get("applied_transform")
        return views, None if applied is None else _matrix(applied)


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


def _find(folder: Path, name: str) -> Path:
    """Blender leaves the extension out, and absolute paths go stale when a capture is moved."""
    written = folder / name.replace("\\", "/")
    for parent in written.parent, folder / written.parent.name:
        for suffix in _IMPLIED_SUFFIXES:
            if found := child_named(parent, written.name + suffix):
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


def _read_view(settings: dict[str, Any], photo: Path, name: str, folder: Path) -> View:
    if "w" in settings and "h" in settings:
        height, width = round(settings["h"]), round(settings["w"])
    else:
        with blaming(photo):
            height, width = stored_size(photo)[0] if photo.exists() else (1, 1)

    def focal(axis: str, side: int) -> float | None:
        angle = settings.get(f"camera_angle_{axis}")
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

    world_from_camera = _matrix(settings["transform_matrix"]) @ OPENCV_FROM_OPENGL
    # Blender's cameras keep their object's scale, which changes nothing that they see.
    world_from_camera[:3, :3] /= np.linalg.norm(world_from_camera[:3, :3], axis=0).clip(1e-30)
    camera = make_camera(np.linalg.inv(world_from_camera), (fx, fy), center, (height, width))
    mask = _find(folder, settings["mask_path"]) if settings.get("mask_path") else None
    return View(name, camera, photo, make_lens(model, terms), mask)
