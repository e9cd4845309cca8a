"""Whether the mesh and the cameras belong together, and if not, the likely cause."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rastergrad.files.captures import Capture
from rastergrad.files.transforms import OPENCV_FROM_OPENGL
from rastergrad.files.views import View
from rastergrad.fitting.normalized_mesh import NormalizedMesh
from rastergrad.fitting.texture.consistency import Consistency, PhotoConsistency, PoseChange

_FLIP = torch.from_numpy(OPENCV_FROM_OPENGL)
_Y_UP_FROM_Z_UP = torch.tensor([[1, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1]]).double()
_MISTAKES: dict[str, PoseChange] = {
    "the poses seem inverted (world-to-camera for camera-to-world)": torch.linalg.inv,
    "the poses seem inverted (camera-to-world for world-to-camera)": lambda pose: (
        _FLIP @ torch.linalg.inv(_FLIP @ pose)
    ),
    "the cameras' axes seem flipped (OpenCV's for OpenGL's, or the reverse)": lambda pose: (
        _FLIP @ pose
    ),
    "the poses seem inverted, with flipped axes": lambda pose: torch.linalg.inv(_FLIP @ pose),
    "the poses seem inverted, and their axes flipped": lambda pose: _FLIP @ torch.linalg.inv(pose),
    "the mesh seems turned to y up, as glTF and OBJ exporters do": lambda pose: (
        pose @ _Y_UP_FROM_Z_UP.T
    ),
    "the mesh seems turned to z up, as Blender's importers do": lambda pose: pose @ _Y_UP_FROM_Z_UP,
    "the mesh seems turned half round its x axis": lambda pose: pose @ _FLIP,
}
_OTHER_FRAME = "it may be in another coordinate frame or scale than the cameras"

# Correlations, as in a `Consistency`.
_CONVINCING, _CONVINCING_DETAIL, _HOPELESS, _CLEAR_GAIN = 0.75, 0.8, 0.4, 0.2
_ALIGNED_DETAIL = 0.7  # rough scans by phones reach 0.78 before they are aligned
_CERTAIN = 0.999  # of colours alone, since soft shades have no detail to agree on


class Agreement(NamedTuple):
    world_from_mesh: Tensor | None  # [4, 4], if the mesh is in the capture's other world
    fault: str = ""  # what is wrong, if anything
    is_convincing: bool = False  # whether the photos line up as they are


def check_agreement(geometry: NormalizedMesh, capture: Capture) -> Agreement:
    consistency, original = PhotoConsistency(geometry, capture.views), capture.world_from_original
    given = consistency(torch.clone)
    if original is not None:
        if _rank(moved := consistency(partial(torch.matmul, other=original))) > _rank(given):
            given = moved
        else:
            original = None
    if given.colors >= _CONVINCING and given.detail >= _CONVINCING_DETAIL:
        return Agreement(original, is_convincing=True)
    # On a plain object, a mesh that strays over its silhouette would show the better pattern.
    if given.silhouettes_fit:
        return Agreement(original)
    mended = {cause: consistency(fix) for cause, fix in _MISTAKES.items()}
    cause = max(mended, key=lambda cause: _rank(mended[cause]))
    if not _clearly_beats(mended[cause], given):
        # Without a verdict, the survey of all views tells if none sees the mesh.
        if not given.decided or given.colors > _HOPELESS:
            return Agreement(original)
        cause = f"{_OTHER_FRAME}, or the poses wrong"
    symptom = (
        "the photos do not line up on the mesh" if given.in_view else "no camera sees the mesh"
    )
    return Agreement(None, f"{symptom}: {cause}")


def lines_up(geometry: NormalizedMesh, views: Sequence[View]) -> bool:
    """Whether the `views` agree on the mesh as aligned ones do, as far as can be told."""
    found = PhotoConsistency(geometry, views)(torch.clone)
    if not found.decided or found.colors >= _CERTAIN:
        return True
    return found.colors >= _CONVINCING and found.detail >= _ALIGNED_DETAIL


def _rank(found: Consistency) -> tuple[float, bool]:
    return found.colors + found.detail, found.in_view


def _clearly_beats(found: Consistency, other: Consistency) -> bool:
    by_colors = found.colors >= max(other.colors + _CLEAR_GAIN, _CONVINCING)
    return by_colors or found.detail >= max(other.detail + _CLEAR_GAIN, _CONVINCING_DETAIL)
