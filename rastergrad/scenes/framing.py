"""Cameras that frame a model."""

from dataclasses import replace

import torch
from torch import Tensor

from rastergrad.ops import checks
from rastergrad.render.camera import Camera
from rastergrad.render.mesh import bounding_box

_GOLDEN_SECTION = 0.618


def cameras_around(points: Tensor, views: int, size: int, *, fill: float = 0.9) -> Camera:
    """Square views from all sides, above and below, in which `points` [N, 3] span up to `fill`."""
    points = checks.geometry("cameras_around", "points", points, ("N", 3)).detach()
    heights = (torch.arange(max(views, 1)) * _GOLDEN_SECTION + 0.6) % 1 * 1.9 - 0.95
    elevations = heights.asin().rad2deg()
    cameras = Camera.orbit(bounding_box(points), views, size=(size, size), elevation=elevations)
    return zoomed_to(cameras, points[points.isfinite().all(1)], fill)


def zoomed_to(cameras: Camera, points: Tensor, fill: float) -> Camera:
    """Centred cameras, zoomed until `points` [N, 3] span `fill` of the frame.

    All zoom alike, so that a turntable looks steady.
    """
    boxes = []
    for view in range(len(cameras)):
        clip = cameras[view].project(points)[0]
        boxes.append(torch.stack((clip[:, :2] / clip[:, 3:]).aminmax(dim=0)))
    low, high = torch.cat(boxes).aminmax(dim=0)
    zoom = 2 * fill / (float((high - low).max()) or 1.0)
    center = cameras.center * (1 - zoom * (low + high) / 2)
    return replace(cameras, focal=cameras.focal * zoom, center=center)
