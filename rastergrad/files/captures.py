"""Photos with their cameras."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from rastergrad.files import colmap, transforms
from rastergrad.files.errors import FileError, PathLike, blaming
from rastergrad.files.images import stored_size
from rastergrad.files.references import child_named
from rastergrad.files.sizes import size_within
from rastergrad.files.views import View
from rastergrad.ops import checks
from rastergrad.render.camera import Camera

_MODEL_FOLDERS = ".", "sparse/0", "sparse"
_TRANSFORMS_NAMES = "transforms.json", "transforms_train.json"
_MASK_SUFFIXES = ".png", ".jpg", ".jpeg"


@dataclass(frozen=True, eq=False)
class Capture:
    """Views in name order. Photos are read when asked for, so there can be any number."""

    views: Sequence[View]
    skipped: dict[str, str] = field(default_factory=dict)  # why, by the photo's name
    sources: Sequence[Path] = ()  # the files that give the cameras
    # nerfstudio turns the world that COLMAP solved by this matrix. A mesh may be in either.
    world_from_original: Tensor | None = None  # [4, 4]

    @classmethod
    def from_tensors(
        cls,
        cameras: Camera,
        photos: Tensor,  # [B, H, W, 3], or 4 with a mask; linear light if float, sRGB if uint8
        masks: Tensor | None = None,  # [B, H, W], 0 where a photo must not be used
    ) -> "Capture":
        where, count = "Capture.from_tensors", len(cameras)
        checks.shape(where, "photos", photos, *((count, *cameras.size, c) for c in (3, 4)))
        if not photos.is_floating_point() and photos.dtype != torch.uint8:
            raise ValueError(f"{where}: photos must be floating point or uint8, got {photos.dtype}")
        if masks is not None:
            checks.shape(where, "masks", masks, (count, *cameras.size))
            masks = (masks.byte() if masks.dtype == torch.bool else masks)[..., None]
        cameras = cameras.to("cpu")
        return cls(
            [
                View(f"view {k}", cameras[k], photos[k], mask=None if masks is None else masks[k])
                for k in range(count)
            ]
        )

    @property
    def cameras(self) -> Camera:
        """One batch, in float64 if it was loaded. The photos must share a size."""
        cameras = [view.camera for view in self.views]
        if len(sizes := {camera.size for camera in cameras}) != 1:
            raise ValueError(f"Capture: cameras needs one size, got {sorted(sizes)}; use views")
        return replace(
            cameras[0],
            camera_from_world=torch.cat([camera.camera_from_world for camera in cameras]),
            focal=torch.cat([camera.focal for camera in cameras]),
            center=torch.cat([camera.center for camera in cameras]),
        )

    def photos(self, size: tuple[int, int] | None = None) -> Tensor:  # [B, H, W, 4]
        """What `cameras.resized(size)` see: undistorted linear RGB, and 1 where it may be used."""
        size = size or self.cameras.size
        return torch.stack([view.read(size) for view in self.views])

    def batch(
        self, side: int, like: Tensor
    ) -> tuple[Camera, Tensor, Tensor]:  # photos [B, H, W, 3], masks [B, H, W, 1]
        """All that a training loop needs, at most `side` pixels wide and high.

        It is on the device of the geometry `like`, and the cameras are in that dtype.
        """
        cameras = self.cameras
        cameras = cameras.resized(size_within(cameras.size, side)).to(like.dtype).to(like.device)
        photos = self.photos(cameras.size).to(like.device)
        return cameras, photos[..., :3].contiguous(), photos[..., 3:].contiguous()

    @property
    def files(self) -> list[Path]:
        images = (source for view in self.views for source in (view.photo, view.mask))
        return [*self.sources, *(source for source in images if isinstance(source, Path))]


def load_capture(path: PathLike, *, masks: PathLike | None = None) -> Capture:
    """A folder with a COLMAP model or a transforms.json, or the path of either.

    `masks` is a folder of images, named like the photos, that are black where those must not be
    used. A photo that is missing, or has another shape than its camera, is skipped with a warning.
    """
    path = Path(path)
    with blaming(path):
        listed = _read_cameras(path)
        views, skipped = [], {}
        for view in sorted(listed.views, key=lambda view: view.name):
            matched = _matched_to_photo(view)
            if isinstance(matched, View):
                views.append(matched)
            else:
                skipped[view.name] = matched
        if not views:
            cause = next(iter(skipped.values()), "it lists none")
            raise ValueError(f"no photo can be used: {cause}")
    for name, cause in skipped.items():
        warnings.warn(f"{name} is skipped: {cause}", stacklevel=2)
    if masks is not None:
        views = _with_masks(views, Path(masks))
    return replace(listed, views=[_checked_mask(view) for view in views], skipped=skipped)


def _read_cameras(path: Path) -> Capture:
    """COLMAP's model comes first, because the NeRF tools move the world that the mesh is in."""
    path.stat()
    if path.is_dir():
        for files in filter(None, (colmap.model_files(path / name) for name in _MODEL_FOLDERS)):
            beside = (folder / "images" for folder in (path, path / "..", path / "../.."))
            photos = next(filter(Path.is_dir, beside), path)
            return Capture(colmap.read_views(files[0], files[1], photos), sources=files)
        found = next(filter(None, (child_named(path, name) for name in _TRANSFORMS_NAMES)), None)
        if found is None:
            raise ValueError("holds neither transforms.json nor a COLMAP model in sparse/0")
        path = found
    views, applied = transforms.read_views(path)
    return Capture(views, {}, [path], None if applied is None else torch.from_numpy(applied))


def _matched_to_photo(view: View) -> View | str:
    """The view with its camera at the photo's size, or the reason why that cannot be."""
    assert isinstance(view.photo, Path)
    photo = child_named(view.photo.parent, view.photo.name)
    if photo is None or not photo.is_file():
        return f"{view.photo} does not exist"
    with blaming(photo):
        (height, width), turned = stored_size(photo)
    for size, upright in ((height, width), False), ((width, height), True):
        if _same_shape(size, view.camera.size) and (turned or not upright):
            return replace(view, camera=view.camera.resized(size), photo=photo, upright=upright)
    solved = f"{view.camera.size[1]}×{view.camera.size[0]}"
    return f"{photo} is {width}×{height}, which is not the shape of its camera, {solved}"


def _same_shape(a: tuple[int, int], b: tuple[int, int]) -> bool:
    """Whether one size is the other scaled, give or take rounding."""
    return abs(a[0] * b[1] - a[1] * b[0]) <= 1.5 * max(*a, *b)


def _with_masks(views: list[View], folder: Path) -> list[View]:
    def find(view: View) -> Path | None:
        name = folder / view.name
        names = (stem + suffix for suffix in _MASK_SUFFIXES for stem in (name.name, name.stem))
        return next(filter(None, (child_named(name.parent, each) for each in names)), None)

    with blaming(folder):
        folder.stat()
        masks = [find(view) for view in views]
        if not any(masks):
            raise ValueError(f"holds no mask named like a photo, such as {views[0].name}.png")
    if bare := [view.name for view, mask in zip(views, masks, strict=True) if mask is None]:
        warnings.warn(f"{folder} holds no mask for {', '.join(bare)}", stacklevel=3)
    return [replace(view, mask=mask or view.mask) for view, mask in zip(views, masks, strict=True)]


def _checked_mask(view: View) -> View:
    if isinstance(view.mask, Path):
        with blaming(view.mask):
            (height, width), turned = stored_size(view.mask)
        size = (width, height) if turned and view.upright else (height, width)
        if not _same_shape(size, view.camera.size):
            raise FileError(view.mask, f"is {width}×{height}, which is not the shape of its photo")
    return view
