"""The UV layout and the texture's size: the user's UVs if they will do, or else new ones."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rastergrad import ops
from rastergrad.fitting import planes
from rastergrad.fitting.normalized_mesh import NormalizedMesh
from rastergrad.fitting.unwrapping.charts import Charts, Unwrapper
from rastergrad.ops.triangles.visibility import Tie
from rastergrad.render.mesh import Mesh

_SMALLEST_DEFAULT = 64
# Texels around each chart. Four keep charts apart through three mip levels.
_MARGINS = 4.0, 2.0, 1.0, 0.5
_MOST_MARGIN_SHARE = 0.2
_OVERLAP_TEST_SIZE, _OVERLAP_ROUNDS = 1024, 6
# Shares of a layout that may be at fault before it is given up.
_USER_TOLERANCE, _OWN_TOLERANCE = 2e-3, 5e-5


class Atlas(NamedTuple):
    uv: Tensor  # [T, 2]
    faces: Tensor  # [F, 3]
    size: int
    origin: str  # how it came about, for the report

    def to(self, device: torch.device | str) -> "Atlas":
        return self._replace(uv=self.uv.to(device), faces=self.faces.to(device))

    @property
    def clip(self) -> Tensor:  # [1, T, 4]
        """Positions that draw the layout across an image."""
        return F.pad(F.pad(self.uv * 2 - 1, (0, 1)), (0, 1), value=1.0)[None]

    def owners(self, size: int, tie: Tie = "first") -> Tensor:
        """The face [size, size] at each texel's centre, or -1."""
        return ops.rasterize(self.clip, self.faces, (size, size), tie=tie).face[0]

    def overlap(self) -> tuple[float, Tensor]:
        """The share of texels that have several faces, and the topmost of those faces."""
        first, last = self.owners(_OVERLAP_TEST_SIZE), self.owners(_OVERLAP_TEST_SIZE, "last")
        faces = last[first != last]
        return len(faces) / max(int((first >= 0).sum()), 1), faces.unique().long()

    @property
    def areas(self) -> Tensor:  # [F]
        a, b, c = self.uv[self.faces].unbind(1)
        return ((b - a) * (c - a).flip(1)).diff()[:, 0].abs() / 2


def make_atlas(
    mesh: Mesh, geometry: NormalizedMesh, density: Tensor, size: int | None, largest: int
) -> Atlas:
    """By default a texel is about as fine as the best photo's pixel, up to `largest` a side."""
    fault = "the mesh has no UVs"
    if mesh.uv is not None and mesh.uv_faces is not None:
        uv = mesh.uv.detach().float()
        atlas = Atlas(uv, mesh.uv_faces, 0, "the mesh's own UVs").to(geometry.device)
        if not (fault := _fault(atlas, geometry)):
            pixels, seen = geometry.areas * density**2, density > 0
            side = math.sqrt(float(pixels.sum() / (atlas.areas[seen].sum() + planes.TINY)))
            return atlas._replace(size=size or _rounded_size(side, largest))
    unwrapper = Unwrapper(geometry, density)
    for rounds_left in reversed(range(_OVERLAP_ROUNDS)):
        charts = unwrapper.flatten()
        room = float((charts.extents + 2 * _MARGINS[1]).prod(1).sum())
        side = size or _rounded_size(math.sqrt(room), largest)
        origin = f"unwrapped into {len(charts.extents)} charts, since {fault}"
        atlas = Atlas(_packed(charts, side), charts.faces.int(), side, origin)
        share, faces = atlas.overlap()
        if share <= _OWN_TOLERANCE:
            break
        unwrapper.split_off(faces, singly=rounds_left <= 2)
    return atlas


def _fault(atlas: Atlas, geometry: NormalizedMesh) -> str:
    used = atlas.uv[atlas.faces]
    if not ((used - 0.5).abs() <= 0.5 + _USER_TOLERANCE).all():
        return "the mesh's UVs leave the unit square"
    if geometry.areas[atlas.areas == 0].sum() > _USER_TOLERANCE * geometry.areas.sum():
        return "some of the mesh's faces have no room in its UVs"
    return "the mesh's UVs overlap" if atlas.overlap()[0] > _USER_TOLERANCE else ""


def _rounded_size(side: float, largest: int) -> int:
    """A power of two, which loses at most a tenth of the resolution."""
    return min(1 << math.ceil(math.log2(max(0.9 * side, _SMALLEST_DEFAULT))), largest)


def _packed(charts: Charts, size: int) -> Tensor:  # [T, 2]
    """The UVs of the largest scale at which the charts fit."""
    extents = charts.extents.cpu().double().numpy()
    order = np.argsort(-extents[:, 1], kind="stable")
    affordable = (
        m for m in _MARGINS if len(order) * (2 * m + 1) ** 2 <= _MOST_MARGIN_SHARE * size**2
    )
    margin = next(affordable, _MARGINS[-1])

    def place(scale: float) -> np.ndarray | None:
        return _shelf_packed(np.ceil(extents[order] * scale + 2 * margin), size)

    low, high, corners = 0.0, size / max(extents.max(), planes.TINY), None
    for _ in range(14):
        middle = (low + high) / 2
        if (attempt := place(middle)) is None:
            high = middle
        else:
            low, corners = middle, attempt
    if corners is None:
        raise ValueError(
            f"fit_texture: size {size} is too small for the mesh's {len(order)} charts"
        )
    offsets = torch.from_numpy(corners[np.argsort(order)] + margin).float().to(charts.points.device)
    return (charts.points * low + offsets[charts.point_charts]) / size


def _shelf_packed(boxes: np.ndarray, size: int) -> np.ndarray | None:
    """Corners [K, 2] for `boxes` [K, 2], highest first, in rows; None if they do not fit."""
    corners, ends = np.empty_like(boxes), boxes[:, 0].cumsum()
    starts = ends - boxes[:, 0]
    first, top = 0, 0.0
    while first < len(boxes):
        last = int(np.searchsorted(ends, starts[first] + size, side="right"))
        if last == first or top + boxes[first, 1] > size:
            return None
        corners[first:last, 0], corners[first:last, 1] = starts[first:last] - starts[first], top
        first, top = last, top + boxes[first, 1]
    return corners
