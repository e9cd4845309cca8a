"""Whether the mesh and the cameras belong together, and if not, the likely cause.

Where they do, a point of the surface has much the same colour in every photo that sees it.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rastergrad.scenes.files.captures import Capture
from rastergrad.scenes.files.transforms import OPENCV_FROM_OPENGL
from rastergrad.scenes.files.views import resample
from rastergrad.scenes.fitting import planes
from rastergrad.scenes.fitting.sight import Shape, Sight, usable
from rastergrad.scenes.fitting.streaming import read_ahead
from rastergrad.scenes.fitting.survey import thumbnail_size

Repose = Callable[[Tensor], Tensor]  # from one camera_from_world [1, 4, 4] to another

_FLIP = torch.from_numpy(OPENCV_FROM_OPENGL)
_Y_UP_FROM_Z_UP = torch.tensor([[1, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1]]).double()
_MISTAKES: dict[str, Repose] = {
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

_MOST_VIEWS, _POINTS, _LEAST_SHARED = 12, 20_000, 100
# Correlations of one surface's colours between photos.
_CONVINCING, _HOPELESS, _CLEAR_GAIN = 0.75, 0.4, 0.2
_PLAIN = 0.012  # colours that vary less than this tell nothing


class _Verdict(NamedTuple):
    in_view: bool
    correlation: float | None  # None if the photos share too little, or show no pattern


def check_agreement(shape: Shape, capture: Capture) -> tuple[Tensor | None, str]:
    """Any matrix [4, 4] from the mesh's world to the cameras', and what is wrong, if anything."""
    judge = _Judge(shape, capture)
    given = judge(lambda pose: pose)
    score = given.correlation or 0.0
    if (original := capture.world_from_original) is not None:
        other = judge(partial(torch.matmul, other=original))
        if (other.correlation or 0.0, other.in_view) > (score, given.in_view):
            given, score = other, other.correlation or 0.0
        else:
            original = None
    if score >= _CONVINCING:
        return original, ""
    best, cause = max((judge(fix).correlation or 0.0, cause) for cause, fix in _MISTAKES.items())
    if best < max(score + _CLEAR_GAIN, _CONVINCING):
        if given.correlation is None:
            return original, ""  # the survey of all views tells if none sees the mesh
        if score > _HOPELESS:
            warnings.warn(f"the photos line up poorly on the mesh; {_OTHER_FRAME}", stacklevel=2)
            return original, ""
        cause = f"{_OTHER_FRAME}, or the poses wrong"
    symptom = (
        "the photos do not line up on the mesh" if given.in_view else "no camera sees the mesh"
    )
    return None, f"{symptom}: {cause}"


class _Judge:
    def __init__(self, shape: Shape, capture: Capture) -> None:
        # Runs of neighbours, which overlap even in a long walk.
        count = len(capture.views)
        starts = torch.linspace(0, max(count - 3, 0), _MOST_VIEWS // 3).round().int().tolist()
        chosen = sorted({min(start + step, count - 1) for start in starts for step in range(3)})
        self.shape, self.views = shape, [capture.views[k] for k in chosen]
        sizes = [thumbnail_size(view) for view in self.views]
        photos = read_ahead(self.views, sizes, shape.device)
        self.photos = [
            resample(photo, view.grid(size, shape.device))
            for view, size, photo in zip(self.views, sizes, photos, strict=True)
        ]

    def __call__(self, repose: Repose) -> _Verdict:
        sights = []
        for view, photo in zip(self.views, self.photos, strict=True):
            camera = replace(
                view.camera, camera_from_world=repose(view.camera.camera_from_world.double())
            )
            sights.append(
                Sight(self.shape, self.shape.frame(camera, thumbnail_size(view)), usable(photo[3]))
            )
        points, faces = (torch.cat(part) for part in zip(*map(self._points, sights), strict=True))
        if not len(points):
            return _Verdict(False, None)
        colors = points.new_full((len(sights), len(points), 3), torch.nan)
        for row, sight, photo in zip(colors, sights, self.photos, strict=True):
            index, grid = sight.locate(points, faces)
            row[index] = resample(planes.blur(photo[:3]), grid).T
        return _Verdict(True, _correlation(colors.cpu()))

    def _points(self, sight: Sight) -> tuple[Tensor, Tensor]:  # [N, 3], and their faces [N]
        pixels = (sight.trust.flatten() > 0).nonzero()[:, 0]
        pixels = pixels[:: len(pixels) * len(self.views) // _POINTS + 1]
        faces = sight.fragments.face.flatten()[pixels]
        corners = self.shape.vertices[self.shape.faces[faces]]
        return (corners * sight.fragments.weights.view(-1, 3, 1)[pixels]).sum(1), faces


def _correlation(colors: Tensor) -> float | None:
    """Over the views of `colors` [B, N, 3], the median correlation with the best-matching other."""
    seen = ~colors[..., 0].isnan()
    best: dict[int, float] = {}
    for a, b in torch.combinations(torch.arange(len(colors))).tolist():
        shared = (seen[a] & seen[b]).nonzero()[:, 0]
        if len(shared) < max(_LEAST_SHARED, 0.2 * min(int(seen[a].sum()), int(seen[b].sum()))):
            continue
        pair = torch.stack([colors[a, shared], colors[b, shared]])
        pair = pair - pair.mean(1, keepdim=True)
        if (pair - pair.median(1, keepdim=True).values).norm(dim=2).median(1).values.min() > _PLAIN:
            value = float(torch.cosine_similarity(pair[0].flatten(), pair[1].flatten(), 0))
            best[a], best[b] = max(best.get(a, -1), value), max(best.get(b, -1), value)
    return float(torch.tensor(list(best.values())).median()) if len(best) >= 3 else None
