"""Scenes: named objects in their poses, with lights and a background."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from rastergrad import ops
from rastergrad.ops.core import checks
from rastergrad.render.camera import Camera
from rastergrad.render.draw_options import DrawOptions, drawing_cameras
from rastergrad.render.environment import Environment
from rastergrad.render.lights import Color, Shader, Surface
from rastergrad.render.merged_cloud import MergedCloud
from rastergrad.render.merged_mesh import MergedMesh
from rastergrad.render.mesh import Mesh, bounding_box
from rastergrad.render.parameters import as_floats, hold
from rastergrad.render.point_cloud import PointCloud
from rastergrad.render.pose import Pose, pose_matrices
from rastergrad.render.rendering import Rendering, finished
from rastergrad.render.texture_renderer import draw_mesh


class Scene(nn.Module):
    """Meshes and point clouds by name: `Scene(cow=mesh)` has `scene.cow` and `scene.poses.cow`.

    Without `lights` meshes show their own colours; points always do. The `background` is a colour
    [C], an image [H, W, C] or [B, H, W, C] of the cameras' size, or an `Environment`. Poses, lights
    and the background are frozen until their `requires_grad_()`.
    """

    poses: Any  # a `ModuleDict` of `Pose`s
    lights: Any  # a `ModuleList`; takes any sequence
    background: Any  # a tensor, an `Environment` or None; takes a colour as numbers too

    def __init__(
        self,
        *,
        lights: Sequence[nn.Module] = (),
        background: Color | Environment | None = None,
        **objects: Mesh | PointCloud,
    ) -> None:
        super().__init__()
        self.poses = nn.ModuleDict()
        for name, thing in objects.items():
            self.add(name, thing)
        self.lights, self.background = lights, background

    def add(self, name: str, thing: Mesh | PointCloud, pose: Pose | None = None) -> None:
        """Put an object in the scene. One object may stand in it under several names."""
        if not isinstance(thing, Mesh | PointCloud):
            kind = type(thing).__name__
            raise ValueError(f"Scene: {name} must be a Mesh or a PointCloud, got {kind}")
        if name not in self.poses and (hasattr(self, name) or hasattr(self.poses, name)):
            raise ValueError(f"Scene: an object's name must be a free attribute, got {name!r}")
        if not self.poses:
            self.to(_points_of(thing).device)
        self.add_module(name, thing)
        if pose is not None or name not in self.poses:
            self.poses[name] = (pose or Pose()).to(_points_of(thing).device)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Mesh | PointCloud):
            self.add(name, value)
        elif name == "lights":
            super().__setattr__(name, nn.ModuleList(value).to(self._device))
        elif name == "background" and isinstance(value, Environment):
            self._parameters.pop(name, None)
            self._buffers.pop(name, None)
            super().__setattr__(name, value.to(self._device))
        elif name == "background":
            hold(
                self,
                name,
                None if value is None else as_floats(value).to(self._device),
                trainable=False,
            )
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name in self.poses:
            del self.poses[name]

    @property
    def _device(self) -> torch.device | None:
        """That of the objects, which lights and backgrounds follow when they are set."""
        return next((_points_of(getattr(self, name)).device for name in self.poses), None)

    @property
    def names(self) -> list[str]:
        """The objects' names, in the order of their ids: meshes first, and then point clouds."""
        return sorted(self.poses, key=lambda name: isinstance(getattr(self, name), PointCloud))

    @property
    def bounds(self) -> Tensor:  # [2, 3] least and greatest corner, as posed
        with torch.no_grad():
            placed = [points.reshape(-1, 3) for points in self._placed_points()]
        return bounding_box(torch.cat(placed) if placed else torch.zeros(0, 3))

    def render(
        self,
        cameras: Camera,
        *,
        normals: bool = False,
        object_ids: bool = False,
        supersample: int = 1,
        shader: Shader | None = None,
        layers: int | None = None,
    ) -> Rendering:
        """Colour, alpha and depth, differentiable in everything in the scene and in the cameras.

        The background goes into the colour; alpha stays that of the objects. A `shader` takes the
        place of the lights. `supersample` n draws n × n samples in each pixel. For `layers`, see
        `TextureRenderer`.
        """
        return self(cameras, normals, object_ids, supersample, shader, layers)  # type: ignore[no-any-return]

    def forward(
        self,
        cameras: Camera,
        normals: bool = False,
        object_ids: bool = False,
        supersample: int = 1,
        shader: Shader | None = None,
        layers: int | None = None,
    ) -> Rendering:
        """`render`, under the name that wrappers such as `DistributedDataParallel` call."""
        things, placed = [getattr(self, name) for name in self.names], self._placed_points()
        if not things:
            nothing = self._empty_mesh(cameras.focal.device)
            things, placed = [nothing], [nothing.vertices]
        channels = {thing.channels for thing in things}
        if len(channels) > 1:
            raise ValueError(f"Scene: objects must have one channel count, got {sorted(channels)}")
        if shader is None and self.lights:
            shader = self._lit
        options = DrawOptions(shader, layers, supersample, normals, object_ids)
        device = placed[0].device
        split = sum(isinstance(thing, Mesh) for thing in things)
        mesh = MergedMesh(things[:split], placed[:split]) if split else None
        batched = [points for points in placed[split:] if points.dim() == 3]
        fine = drawing_cameras(cameras, options, device, batched + (mesh.batched if mesh else []))
        between = None
        if things[split:]:
            scales = [self.poses[name].scale for name in self.names[split:]]
            cloud = MergedCloud(things[split:], placed[split:], scales, first_id=split)
            between = partial(cloud.draw, fine, options)
        if mesh:
            image = draw_mesh(mesh, fine, options, between)
        else:
            assert between is not None
            image = finished(between(None, None), supersample)
        if self.background is None:
            return image
        return image._replace(color=image.over(self._background(cameras.to(device), image.color)))

    def _placed_points(self) -> list[Tensor]:
        """Each object's vertices or positions in world space, in the order of `names`."""
        names, device = self.names, self._device
        if device is None:
            return []
        matrices = pose_matrices([self.poses[name] for name in names], device)
        return [
            ops.transform_points(matrix[None], _points_of(getattr(self, name)))[..., :3].squeeze(0)
            for name, matrix in zip(names, matrices, strict=True)
        ]

    def _empty_mesh(self, device: torch.device) -> Mesh:
        """With the background's channels, and on its device."""
        like = (
            self.background.faces if isinstance(self.background, Environment) else self.background
        )
        like = torch.zeros(3, device=device) if like is None else like
        none = like.new_zeros(0, 3, dtype=torch.float32)
        return Mesh(
            none, none.int(), texture=like.new_zeros(1, 1, like.shape[-1] if like.dim() else 3)
        )

    def _lit(self, surface: Surface) -> Tensor:
        first, *others = (light(surface) for light in self.lights)
        return cast(Tensor, sum(others, first))

    def _background(self, cameras: Camera, color: Tensor) -> Tensor:
        background = self.background
        if isinstance(background, Environment):
            background = background(*(rays.to(color.dtype) for rays in cameras.rays()))
        views, *image = color.shape
        shapes = (), image[-1:], image, (1, *image), (views, *image)
        checks.floating("Scene", "background", background, *shapes)
        return cast(Tensor, background)


def _points_of(thing: Mesh | PointCloud) -> Tensor:
    return thing.vertices if isinstance(thing, Mesh) else thing.positions
