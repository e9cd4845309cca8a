"""Point cases. A step goes forward, and backward to the features and the positions."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import rastergrad
from benchmarks.breadth.case import Entry, Setting, sample_file
from benchmarks.contest import Contest, Step, assert_alike, random_like
from benchmarks.point_tasks import renderer, structures
from benchmarks.workloads import knot
from rastergrad import ops
from rastergrad.compat import pytorch3d as drop_in

DISTANCE, FOV = 3.0, 45.0


def _pytorch3d_step(
    library: Any, clouds: Any, cloud: rastergrad.PointCloud, k: int, upstream: Tensor
) -> Step:
    (views, side), device = upstream.shape[:2], upstream.device
    rotation, shift = library.look_at_view_transform(
        DISTANCE, 20, torch.arange(views) * 360 / views
    )
    cameras = library.FoVPerspectiveCameras(R=rotation, T=shift, fov=FOV, znear=0.1, device=device)
    settings = library.PointsRasterizationSettings(side, 2 * float(cloud.radii) / side, k)
    draw = library.PointsRenderer(
        library.PointsRasterizer(cameras, settings), library.AlphaCompositor()
    )

    def step() -> Sequence[Tensor]:
        positions, features = (t.expand(views, -1, -1) for t in (cloud.positions, cloud.features))
        color = draw(clouds(positions, features=features.float()))
        return color, *torch.autograd.grad(color, [cloud.features, cloud.positions], upstream)

    return step


def _check(peer: str, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
    assert_alike(ours[0], theirs[0], 0.05)


def _case(
    positions: Callable[[Setting], Tensor],
    views: int,
    side: int,
    radius: float,
    k: int | None = None,
    *,
    channels: int = 3,
    opacity: float = 1.0,
    dtype: torch.dtype = torch.float32,
) -> Callable[[Setting], Iterator[Entry]]:
    """PyTorch3D needs a K and `Scene.render` takes none, so a case has one of the two."""

    def case(setting: Setting) -> Iterator[Entry]:
        points, size = positions(setting).to(setting.device), setting.size(side)
        features = torch.rand(len(points), channels, device=setting.device).to(dtype)
        cloud = rastergrad.PointCloud(
            points, features, radii=radius, opacities=opacity, radius_unit="pixels"
        )
        cloud.positions.requires_grad_()
        turn, tilt = torch.arange(views) * 2 * torch.pi / views, torch.tensor(20.0).deg2rad()
        eyes = torch.stack([turn.sin(), tilt.tan().expand(views), turn.cos()], 1) * tilt.cos()
        cameras = rastergrad.Camera.look_at(DISTANCE * eyes, size=size, fov=FOV, near=0.1).to(
            points.device
        )
        upstream = random_like(views, *size, channels, device=setting.device)

        def with_ops() -> ops.PointImage:
            clip = cameras.project(cloud.positions)
            return ops.splat_points(clip, radius, size, cloud.features, opacity, k=k)

        def step(draw: Callable[[], Any]) -> Sequence[Tensor]:
            color = draw().color
            return color, *torch.autograd.grad(color, [cloud.features, cloud.positions], upstream)

        steps, peers = {"ops": partial(step, with_ops)}, {}
        steps["PointRenderer"] = partial(step, partial(rastergrad.PointRenderer(k), cloud, cameras))
        if k is None:
            steps["Scene.render"] = partial(
                step, partial(rastergrad.Scene(cloud=cloud).render, cameras)
            )
        else:
            steps["compat.pytorch3d"] = _pytorch3d_step(
                drop_in, drop_in.Pointclouds, cloud, k, upstream
            )
            if renderer and setting.device == "cuda":
                peers["pytorch3d"] = _pytorch3d_step(
                    renderer, structures.Pointclouds, cloud, k, upstream
                )
        for interface, ours in steps.items():
            yield Entry(interface, Contest(ours, peers, _check), [points, features, upstream])

    return case


def _on_knot(count: int, scale: float = 1.0) -> Callable[[Setting], Tensor]:
    return lambda setting: scale * knot(*torch.rand(2, setting.count(count)))


def _from_file(name: str) -> Callable[[Setting], Tensor]:
    def load(setting: Setting) -> Tensor:
        positions = rastergrad.load_points(sample_file(name)).positions.detach()
        positions = positions - positions.median(0).values
        return (positions / positions.norm(dim=1).quantile(0.95)).float()[:: setting.shrink**2]

    return load


_million = _on_knot(1_000_000)
CASES = {
    "stereo cloud": _case(_from_file("points/banana_mvs.ply"), 4, 1024, 2.5, 8),
    "lidar scan": _case(_from_file("points/lidar_scan.ply"), 1, 512, 1.5, 8),
    "points, 500 views": _case(_on_knot(20_000), 500, 160, 1.5, 8),
    "points, 8192² view": _case(_on_knot(100_000), 1, 8192, 12.0, 4),
    "points, 1 channel": _case(_on_knot(200_000), 2, 800, 2.0, 8, channels=1),
    "points, 16 channels": _case(_on_knot(200_000), 2, 800, 2.0, 8, channels=16),
    "points, 64 halves": _case(_on_knot(200_000), 2, 512, 2.0, 8, channels=64, dtype=torch.float16),
    "1M points": _case(_million, 4, 1024, 2.0),
    "10M points": _case(_on_knot(10_000_000), 4, 1024, 2.0),
    "1M faint points": _case(_million, 4, 1024, 2.0, opacity=0.05),
    "1M wide points": _case(_million, 4, 1024, 12.0),
    "200 huge points": _case(_on_knot(200), 4, 1024, 300.0),
    "1M points in 4×4 pixels": _case(_on_knot(1_000_000, 0.004), 1, 1024, 1.5),
}
