"""PyTorch3D's four pinhole and orthographic camera classes."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from rastergrad.compat.pytorch3d.transforms import Device, Transform3d, as_floats
from rastergrad.ops import checks
from rastergrad.render.camera import rigid_transform

Entries = dict[tuple[int, int], Tensor]

_SHAPES: dict[str, tuple[int | str, ...]] = {"R": ("N", 3, 3), "T": ("N", 3), "K": ("N", 4, 4)}


class CamerasBase(nn.Module):
    """Each field is a tensor with a batch of N. A method's keywords stand in for fields."""

    perspective: ClassVar[bool]
    R: Tensor  # [N, 3, 3]
    T: Tensor  # [N, 3]

    def __init__(self, R: Any, T: Any, device: Device, in_ndc: bool = True, **others: Any) -> None:
        super().__init__()
        self._in_ndc, self._names = in_ndc, ("R", "T", *others)
        given = {
            "R": torch.eye(3, device=device)[None] if R is None else R,
            "T": torch.zeros(1, 3, device=device) if T is None else T,
        }
        fields = {name: self._checked(name, v, device) for name, v in (given | others).items()}
        count = checks.batch(type(self).__name__, **fields)
        for name, field in fields.items():
            self._hold(name, field, count)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in getattr(self, "_names", ()):
            self._hold(name, self._checked(name, value, self.device), len(self))
        else:
            super().__setattr__(name, value)

    @property
    def device(self) -> torch.device:
        return self.R.device

    def __len__(self) -> int:
        return len(self.R)

    def __getitem__(self, index: int | slice | list[int] | Tensor) -> Self:
        return self._mapped(lambda field: field[[index] if isinstance(index, int) else index])

    def clone(self) -> Self:
        return self._mapped(torch.clone)

    def is_perspective(self) -> bool:
        return self.perspective

    def in_ndc(self) -> bool:
        return self._in_ndc

    def get_znear(self) -> Tensor | None:
        return getattr(self, "znear", None)

    def get_image_size(self) -> Tensor | None:
        return getattr(self, "image_size", None)

    def get_camera_center(self, **kwargs: Any) -> Tensor:  # [N, 3]
        return self.get_world_to_view_transform(**kwargs).inverse().get_matrix()[:, 3, :3]

    def get_world_to_view_transform(self, **kwargs: Any) -> Transform3d:
        rotation, translation = self._fields(kwargs, "R", "T")
        return Transform3d(rigid_transform(rotation.mT, translation).mT)

    def get_projection_transform(self, **kwargs: Any) -> Transform3d:
        if kwargs.get("K", self.K) is not None:
            return Transform3d(self._fields(kwargs, "K")[0].mT)
        one = torch.ones_like(self.T[:1, 0])
        return _transform(self._projection(kwargs) | {(3, 2 if self.perspective else 3): one})

    def get_full_projection_transform(self, **kwargs: Any) -> Transform3d:
        projection = self.get_projection_transform(**kwargs)
        return self.get_world_to_view_transform(**kwargs).compose(projection)

    def get_ndc_camera_transform(self, **kwargs: Any) -> Transform3d:
        """From what the projection gives to NDC."""
        if self._in_ndc:
            return Transform3d(torch.eye(4, dtype=self.R.dtype, device=self.device)[None])
        middle, unit = self._screen(kwargs)
        matrix = self.get_projection_transform(**kwargs).get_matrix()
        # The principal point counts right and down, though the projection's axes do not.
        x, y = ((middle - 2 * matrix[:, 2 if self.perspective else 3, :2]) / unit).unbind(1)
        scale, one = 1 / unit[:, 0], torch.ones_like(x)
        diagonal = {(0, 0): scale, (1, 1): scale, (2, 2): one, (3, 3): one}
        return _transform(diagonal | {(0, 3): x, (1, 3): y})

    def transform_points(self, points: Tensor, eps: float | None = None, **kwargs: Any) -> Tensor:
        return self.get_full_projection_transform(**kwargs).transform_points(points, eps)

    def transform_points_ndc(
        self, points: Tensor, eps: float | None = None, **kwargs: Any
    ) -> Tensor:
        to_ndc = self.get_ndc_camera_transform(**kwargs)
        transform = self.get_full_projection_transform(**kwargs).compose(to_ndc)
        return transform.transform_points(points, eps)

    def transform_points_screen(
        self, points: Tensor, eps: float | None = None, with_xyflip: bool = True, **kwargs: Any
    ) -> Tensor:
        ndc, (middle, unit) = self.transform_points_ndc(points, eps, **kwargs), self._screen(kwargs)
        if ndc.dim() == 3:
            middle, unit = middle[:, None], unit[:, None]
        xy = middle - unit * ndc[..., :2]
        return torch.cat([xy if with_xyflip else -xy, ndc[..., 2:]], -1)

    def unproject_points(
        self,
        xy_depth: Tensor,  # [P, 3] or [N, P, 3]: projected x and y, and view depth
        world_coordinates: bool = True,
        scaled_depth_input: bool = False,
        from_ndc: bool = False,
        **kwargs: Any,
    ) -> Tensor:
        transform = self.get_projection_transform(**kwargs)
        if not scaled_depth_input:
            xy, depth = xy_depth.split([2, 1], -1)
            on_axis = transform.transform_points(torch.cat([torch.zeros_like(xy), depth], -1))
            xy_depth = torch.cat([xy.expand_as(on_axis[..., :2]), on_axis[..., 2:]], -1)
        if world_coordinates:
            transform = self.get_full_projection_transform(**kwargs)
        if from_ndc:
            transform = transform.compose(self.get_ndc_camera_transform(**kwargs))
        return transform.inverse().transform_points(xy_depth)

    def _projection(self, kwargs: dict[str, Any]) -> Entries:
        """The first three rows of `K`."""
        raise NotImplementedError

    def _fields(self, kwargs: dict[str, Any], *names: str) -> list[Tensor]:
        return [as_floats(kwargs.get(name, getattr(self, name)), self.device) for name in names]

    def _screen(self, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """In pixels: the image's middle [N, 2], and a unit of NDC [N, 1]."""
        size = kwargs.get("image_size", self.get_image_size())
        if size is None:
            raise ValueError(f"{type(self).__name__}: screen space needs image_size, got None")
        middle = as_floats(size, self.device).reshape(-1, 2).flip(1) / 2
        return middle, middle.amin(1, keepdim=True)

    def _checked(self, name: str, value: Any, device: Device) -> Tensor | None:
        if value is None and name not in ("R", "T"):
            return None
        field = as_floats(value, device)
        if name in _SHAPES:
            checks.shape(type(self).__name__, name, field, _SHAPES[name])
        return field.reshape(-1, 2) if name == "image_size" else field

    def _hold(self, name: str, field: Tensor | None, count: int) -> None:
        if hasattr(self, name):
            delattr(self, name)
        if field is not None and len(field) == 1 != count:
            field = field.expand(count, *field.shape[1:])
        if isinstance(field, nn.Parameter):
            self.register_parameter(name, field)
        else:
            self.register_buffer(name, field, persistent=False)

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> Self:
        other = type(self).__new__(type(self))
        nn.Module.__init__(other)
        vars(other).update(vars(self) | vars(other))  # our plain attributes, and its own tables
        for name in self._names:
            field = getattr(self, name)
            other.register_buffer(name, field if field is None else function(field), False)
        return other


class FoVPerspectiveCameras(CamerasBase):
    """`fov` spans the image's short side, and `aspect_ratio` is a pixel's."""

    perspective = True

    def __init__(
        self,
        znear: Any = 1.0,
        zfar: Any = 100.0,
        aspect_ratio: Any = 1.0,
        fov: Any = 60.0,
        degrees: bool = True,
        R: Tensor | None = None,
        T: Tensor | None = None,
        K: Tensor | None = None,
        device: Device = "cpu",
    ) -> None:
        fields = {"znear": znear, "zfar": zfar, "aspect_ratio": aspect_ratio, "fov": fov}
        super().__init__(R, T, device, K=K, **fields)
        self.degrees = degrees

    def _projection(self, kwargs: dict[str, Any]) -> Entries:
        near, far, aspect, fov = self._fields(kwargs, "znear", "zfar", "aspect_ratio", "fov")
        focal = 1 / torch.tan((fov.deg2rad() if kwargs.get("degrees", self.degrees) else fov) / 2)
        slope = far / (far - near)
        return {(0, 0): focal / aspect, (1, 1): focal, (2, 2): slope, (2, 3): -near * slope}


class FoVOrthographicCameras(CamerasBase):
    perspective = False

    def __init__(
        self,
        znear: Any = 1.0,
        zfar: Any = 100.0,
        max_y: Any = 1.0,
        min_y: Any = -1.0,
        max_x: Any = 1.0,
        min_x: Any = -1.0,
        scale_xyz: Any = ((1.0, 1.0, 1.0),),
        R: Tensor | None = None,
        T: Tensor | None = None,
        K: Tensor | None = None,
        device: Device = "cpu",
    ) -> None:
        box = {"max_y": max_y, "min_y": min_y, "max_x": max_x, "min_x": min_x}
        super().__init__(R, T, device, K=K, znear=znear, zfar=zfar, scale_xyz=scale_xyz, **box)

    def _projection(self, kwargs: dict[str, Any]) -> Entries:
        near, far, scale = self._fields(kwargs, "znear", "zfar", "scale_xyz")
        entries = {(2, 2): scale[:, 2] / (far - near), (2, 3): -near / (far - near)}
        for axis, letter in enumerate("xy"):
            low, high = self._fields(kwargs, f"min_{letter}", f"max_{letter}")
            entries[axis, axis] = 2 * scale[:, axis] / (high - low)
            entries[axis, 3] = -(high + low) / (high - low)
        return entries


class _CalibratedCameras(CamerasBase):
    """Focal length and principal point are in NDC, or without `in_ndc` in pixels."""

    def __init__(
        self,
        focal_length: Any = 1.0,
        principal_point: Any = ((0.0, 0.0),),
        R: Tensor | None = None,
        T: Tensor | None = None,
        K: Tensor | None = None,
        device: Device = "cpu",
        in_ndc: bool = True,
        image_size: Any = None,
    ) -> None:
        fields = {"focal_length": focal_length, "principal_point": principal_point}
        super().__init__(R, T, device, in_ndc, K=K, image_size=image_size, **fields)

    def get_principal_point(self, **kwargs: Any) -> Tensor:
        """[N, 2], also when `K` gives it."""
        matrix = self.get_projection_transform(**kwargs).get_matrix()
        return matrix[:, 2 if self.perspective else 3, :2]

    def _projection(self, kwargs: dict[str, Any]) -> Entries:
        focal, centre = self._fields(kwargs, "focal_length", "principal_point")
        checks.shape(type(self).__name__, "focal_length", focal, ("N",), ("N", 1), ("N", 2))
        checks.shape(type(self).__name__, "principal_point", centre, ("N", 2))
        focal, column = focal.reshape(len(focal), -1), 2 if self.perspective else 3
        entries = {(0, 0): focal[:, 0], (1, 1): focal[:, -1]}
        entries |= {(0, column): centre[:, 0], (1, column): centre[:, 1]}
        return entries | {(2, 3 if self.perspective else 2): torch.ones_like(focal[:, 0])}


class PerspectiveCameras(_CalibratedCameras):
    perspective = True


class OrthographicCameras(_CalibratedCameras):
    perspective = False


def _transform(entries: Entries) -> Transform3d:
    """From the entries [N] that are not 0, by row and column of a matrix for column vectors."""
    entries = dict(zip(entries, torch.broadcast_tensors(*entries.values()), strict=True))
    zero = torch.zeros_like(entries[0, 0])
    cells = [entries.get((row, column), zero) for column in range(4) for row in range(4)]
    return Transform3d(torch.stack(cells, 1).view(-1, 4, 4))
