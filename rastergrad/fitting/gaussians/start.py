"""The Gaussians that a fit starts from."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rastergrad.files.captures import Capture
from rastergrad.render.camera import Camera
from rastergrad.render.gaussians import Gaussians
from rastergrad.render.point_cloud import PointCloud

_FEWEST_POINTS, _MOST_RANDOM = 100, 100_000
# So many times its own size from the origin, float32 cannot hold a scene's detail.
_TOO_FAR = 4096


def starting_gaussians(capture: Capture, budget: int) -> tuple[Gaussians, float]:
    """At the sparse points, or else at random where the cameras look; and the scene's radius."""
    cameras, generator = [view.camera for view in capture.views], torch.Generator().manual_seed(0)
    eyes = torch.cat([camera.position for camera in cameras]).detach().double()
    cloud = capture.points
    if cloud is not None and len(cloud.positions) >= _FEWEST_POINTS:
        chosen = torch.randperm(len(cloud.positions), generator=generator)[: budget // 2]
        points, colors = cloud.positions[chosen].double(), cloud.features[chosen]
    else:
        count = min(budget // 4, _MOST_RANDOM)
        points, colors = _random_points(cameras, eyes, count, generator), None
    middle = points.nanmedian(0).values
    radius = float((eyes - middle).norm(dim=1).median())
    if not float(middle.norm()) < _TOO_FAR * radius:
        raise ValueError(
            f"fit_gaussians: the scene is {radius:.3g} wide and {float(middle.norm()):.3g} from "
            "the origin, and splat files hold float32; move its cameras nearer to the origin"
        )
    return Gaussians.from_points(PointCloud(points.float(), colors)), radius


def _random_points(
    cameras: Sequence[Camera], eyes: Tensor, count: int, generator: torch.Generator
) -> Tensor:
    """Through random pixels, at depths around that at which the optical axes meet."""
    poses = torch.cat([camera.world_from_camera for camera in cameras]).detach().double()
    forward = poses[:, :3, 2]
    across = torch.eye(3) - forward[:, :, None] * forward[:, None]
    focus = torch.linalg.pinv(across.sum(0)) @ (across @ eyes[..., None]).sum(0)[:, 0]
    # Axes that are parallel or part meet nowhere ahead, and the cameras' spread must do.
    spread = float((eyes - eyes.mean(0)).norm(dim=1).max()) or 1.0
    distance = max(float(((focus - eyes) * forward).sum(1).median()), spread / 2)
    view = torch.randint(len(cameras), (count,), generator=generator)
    lenses = [[torch.tensor([c.size[::-1]]), c.focal, c.center] for c in cameras]
    sides, focal, center = (torch.cat(each).detach()[view] for each in zip(*lenses, strict=True))
    pixel, depth = torch.rand(count, 3, generator=generator).split([2, 1], 1)
    rays = torch.cat([(pixel * sides - center) / focal, torch.ones(count, 1)], 1).double()
    directions = (poses[view, :3, :3] * rays[:, None]).sum(2)
    return eyes[view].addcmul(directions, 0.5 + depth.double(), value=distance)
