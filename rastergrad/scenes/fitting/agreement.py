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
from rastergrad.scenes.files.sizes import scaled_size
from rastergrad.scenes.files.transforms import OPENCV_FROM_OPENGL
from rastergrad.scenes.fitting import graphs, planes
from rastergrad.scenes.fitting.sight import Shape, Sight
from rastergrad.scenes.fitting.survey import thumbnails

Repose = Callable[[Tensor], Tensor]  # from some camera_from_world [B, 4, 4] to others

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

_MOST_VIEWS, _POINTS, _LEAST_SHARED = 12, 6000, 40
# Correlations of one surface's colours between photos, and of its detail within so many pixels.
_CONVINCING, _HOPELESS, _CLEAR_GAIN = 0.75, 0.4, 0.2
_CONVINCING_DETAIL, _DETAIL_PIXELS = 0.8, 16
_GRAZING = 0.4  # a cosine
_PLAIN = 0.012  # colours that vary less than this tell nothing


class _Verdict(NamedTuple):
    """Inside a room or a yard, colours line up on any walls, and only detail tells."""

    in_view: bool
    decided: bool = False  # not if the photos share too little, or show no pattern
    colors: float = 0.0
    detail: float = 0.0

    def clearly_beats(self, other: "_Verdict") -> bool:
        by_colors = self.colors >= max(other.colors + _CLEAR_GAIN, _CONVINCING)
        return by_colors or self.detail >= max(other.detail + _CLEAR_GAIN, _CONVINCING_DETAIL)

    @property
    def rank(self) -> tuple[float, bool]:
        return self.colors + self.detail, self.in_view


def check_agreement(shape: Shape, capture: Capture) -> tuple[Tensor | None, str]:
    """Any matrix [4, 4] from the mesh's world to the cameras', and what is wrong, if anything."""
    judge = _Judge(shape, capture)
    given = judge(lambda pose: pose)
    if (original := capture.world_from_original) is not None:
        other = judge(partial(torch.matmul, other=original))
        given, original = (other, original) if other.rank > given.rank else (given, None)
    if given.colors >= _CONVINCING and given.detail >= _CONVINCING_DETAIL:
        return original, ""
    mended = {cause: judge(fix) for cause, fix in _MISTAKES.items()}
    cause = max(mended, key=lambda cause: mended[cause].rank)
    if not mended[cause].clearly_beats(given):
        # Without a verdict, the survey of all views tells if none sees the mesh.
        if not given.decided or given.colors >= _CONVINCING:
            return original, ""
        if given.colors > _HOPELESS:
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
        self.shape, self.count = shape, len(chosen)
        self.thumbnails = list(thumbnails(shape, [capture.views[k] for k in chosen]))

    def __call__(self, repose: Repose) -> _Verdict:
        sights = []
        for batch, photos in self.thumbnails:
            cameras = batch.cameras.to(torch.float64)
            cameras = replace(cameras, camera_from_world=repose(cameras.camera_from_world))
            sights.append(Sight(self.shape, self.shape.frame(cameras, batch.size), photos[3]))
            # Near its outline, a mesh that is a little too large lies over the background.
            sights[-1].trust *= sights[-1].cosine.abs() > _GRAZING
        points, faces = (torch.cat(part) for part in zip(*map(self._points, sights), strict=True))
        if not len(points):
            return _Verdict(in_view=False)
        colors = points.new_full((self.count, len(points), 6), torch.nan)
        for sight, (batch, photos) in zip(sights, self.thumbnails, strict=True):
            cells = scaled_size(batch.size, 1 / _DETAIL_PIXELS)
            images = planes.blur(photos[:3]), planes.local_mean(photos[:3], sight.trust, cells)
            spots = sight.locate(points, faces)
            view = torch.repeat_interleave(torch.tensor(spots.counts, device=points.device))
            colors[batch.span][view, spots.points] = spots.read(torch.cat(images))
        return _correlated(colors)

    def _points(self, sight: Sight) -> tuple[Tensor, Tensor]:  # [N, 3], and their faces [N]
        pixels = (sight.trust.flatten() > 0).nonzero()[:, 0]
        pixels = pixels[:: len(pixels) * self.count // (_POINTS * len(sight.trust)) + 1]
        faces = sight.fragments.face.flatten()[pixels]
        corners = self.shape.vertices[self.shape.faces[faces]]
        return (corners * sight.fragments.weights.reshape(-1, 3, 1)[pixels]).sum(1), faces


def _correlated(colors: Tensor) -> _Verdict:
    """Over B views, the median correlation with the best-matching other.

    `colors` [B, N, 6] holds each point's colour and that of its surroundings, or NaN.
    """
    pairs = torch.combinations(torch.arange(len(colors), device=colors.device))  # [P, 2]
    seen = ~colors[..., 0].isnan()[pairs]  # [P, 2, N]
    shared = seen.all(1)
    enough = shared.sum(1) >= (0.2 * seen.sum(2).amin(1)).clamp(min=_LEAST_SHARED)
    pairs, shared = pairs[enough], shared[enough]
    both = colors[pairs].where(shared[:, None, :, None], torch.nan)
    own, around = (both - both.nanmedian(2, keepdim=True).values).split(3, 3)
    marked = (own.norm(dim=3).nanmedian(2).values > _PLAIN).all(1)
    views = pairs[marked].flatten()
    if len(judged := views.unique()) < 3:
        return _Verdict(in_view=True)
    patterns = torch.stack([own, own - around], 2)[marked]  # [P, 2, 2, N, 3]
    # Evened out, so that a passer-by or a strip of sky cannot decide.
    strength = patterns.norm(dim=4, keepdim=True)
    patterns = patterns / (strength + strength.nanmedian(3, keepdim=True).values)
    patterns = patterns.nan_to_num().flatten(3)
    values = torch.cosine_similarity(patterns[:, 0], patterns[:, 1], 2).repeat_interleave(2, 0)
    best = graphs.reduced(values, views, "amax")[judged]
    return _Verdict(True, True, *best.median(0).values.tolist())
