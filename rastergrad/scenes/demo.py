"""The demo: photograph a tiled knot, forget its texture, and fit one to the photos."""

import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rastergrad.render.camera import Camera
from rastergrad.render.mesh import Mesh
from rastergrad.render.texture import Texture
from rastergrad.render.texture_renderer import TextureRenderer
from rastergrad.scenes.files.atomic import write_files
from rastergrad.scenes.files.errors import PathLike
from rastergrad.scenes.files.images import encode_image, write_image
from rastergrad.scenes.files.meshes import encode_mesh
from rastergrad.scenes.files.srgb import srgb_to_linear
from rastergrad.scenes.files.transforms import encode_transforms
from rastergrad.scenes.fitting.fit import fit_texture, output_files
from rastergrad.scenes.fitting.results import TextureFit
from rastergrad.scenes.fitting.streaming import Progress, quietly

_PHOTOS, _HOLD_OUT = 24, 6
_GLAZES = torch.tensor([[16, 64, 130], [12, 140, 160], [240, 170, 48], [214, 72, 54]]) / 255
_IVORY, _INK, _PAPER = torch.tensor([[250, 243, 224], [18, 26, 56], [247, 245, 240]]) / 255


def run_demo(
    folder: PathLike, *, size: int = 512, progress: Progress = quietly
) -> tuple[TextureFit, list[Path]]:
    """Gives the fit, and what was written: a picture, a model, a report, and the capture."""
    if not 32 <= size <= 2048:
        raise ValueError(f"demo: size must be from 32 to 2048, got {size}")
    capture, model, picture = (Path(folder, f"knot{end}") for end in ("-capture", ".glb", ".png"))
    target, normals = tiled_knot(size // 2)
    write_files(_photograph(target, size, capture, progress))
    fit = fit_texture(capture / "mesh.ply", capture, model, hold_out=_HOLD_OUT, progress=progress)
    start = Mesh(target.vertices, target.faces, uv=target.uv, uv_faces=target.uv_faces)
    panels = {"Target": target, "Start": start, "Result": fit.mesh}
    image = torch.cat([_portrait(mesh, normals, size, title) for title, mesh in panels.items()], 1)
    write_image(picture, image)
    return fit, [picture, *output_files(model), capture]


def tiled_knot(texels_around: int, along: int = 360, around: int = 40) -> tuple[Mesh, Tensor]:
    """A tube along a trefoil, and its vertices' normals [V, 3]."""
    t = torch.arange(along) * (2 * math.pi / along)
    spine = torch.stack(
        [t.sin() + 2 * (2 * t).sin(), t.cos() - 2 * (2 * t).cos(), -1.1 * (3 * t).sin()], 1
    )
    tangent = F.normalize(spine.roll(-1, 0) - spine.roll(1, 0))
    side = F.normalize(torch.linalg.cross(tangent, torch.tensor([[0.0, 0.0, 1.0]])))
    angle = torch.arange(around)[:, None] * (2 * math.pi / around)
    normals = angle.cos() * side[:, None] + angle.sin() * torch.linalg.cross(tangent, side)[:, None]

    def grid_faces(index: Tensor) -> Tensor:
        a, b, c, d = index[:-1, :-1], index[:-1, 1:], index[1:, 1:], index[1:, :-1]
        return torch.stack([a, b, c, a, c, d], -1).reshape(-1, 3)

    rows, columns = torch.arange(along + 1)[:, None], torch.arange(around + 1)
    travelled = F.pad((spine.roll(-1, 0) - spine).norm(dim=1).cumsum(0), (1, 0))
    mesh = Mesh(
        (spine[:, None] + 0.62 * normals).flatten(0, 1),
        grid_faces(rows % along * around + columns % around),
        uv=torch.cartesian_prod(travelled / travelled[-1], columns / around),
        uv_faces=grid_faces(rows * (around + 1) + columns),
        texture=_tiles(texels_around),
    )
    return mesh, normals.flatten(0, 1)


def _tiles(height: int, tiles_along: int = 36, tiles_around: int = 5) -> Tensor:  # [H, 8H, 3]
    """Glazed tiles with a rosette each, in colours that drift along the tube."""
    u = (torch.arange(8 * height) + 0.5) / (8 * height)
    v = (torch.arange(height)[:, None] + 0.5) / height
    x, y = torch.broadcast_tensors(u * tiles_along % 1 - 0.5, v * tiles_around % 1 - 0.5)
    radius, petals = torch.hypot(x, y), (8 * torch.atan2(y, x)).cos()
    to_corner = torch.hypot(0.5 - x.abs(), 0.5 - y.abs())

    def glaze(phase: float) -> Tensor:
        place = (u * 2 + phase) % 1 * len(_GLAZES)
        first, blend = place.long(), (place % 1 * 3 - 2).clamp(min=0)[:, None]
        return _GLAZES[first].lerp(_GLAZES[(first + 1) % len(_GLAZES)], blend)

    image = glaze(0).expand(height, -1, 3)
    for depth, color in (  # each shape is where its depth is positive
        (0.25 - to_corner, _IVORY),
        (0.21 - to_corner, _INK),
        (0.15 - (1 - x.abs() - y.abs()), glaze(0.5)),
        (0.32 + 0.06 * petals - radius, _IVORY),
        (0.2 - 0.04 * petals - radius, glaze(0.5)),
        (0.1 - radius, _INK),
        (0.05 - radius, _IVORY),
    ):
        image = image.lerp(color, (depth[..., None] * height / tiles_around + 0.5).clamp(0, 1))
    return srgb_to_linear(image)


@torch.no_grad()
def _photograph(mesh: Mesh, size: int, folder: Path, progress: Progress) -> dict[Path, bytes]:
    """The files of a capture in which exposure and white balance wander, as a phone's do."""
    number = torch.arange(_PHOTOS)
    heights = (number * 0.618 % 1 * 1.9 - 0.95).asin().rad2deg()
    cameras = _closer(Camera.orbit(mesh.bounds, _PHOTOS, size=(size, size), elevation=heights))
    gains = (
        0.3 * (number[:, None] * 2.4).sin()
        + 0.08 * (number[:, None] * torch.tensor([1, 2, 3])).cos()
    ).exp()
    names = [f"images/{k:02}.jpg" for k in range(_PHOTOS)]
    files = encode_mesh(folder / "mesh.ply", Mesh(mesh.vertices, mesh.faces))
    files[folder / "transforms.json"] = encode_transforms(cameras, names)
    for k, name in enumerate(names):
        photo = TextureRenderer()(mesh, cameras[k]).over(0.3)[0] * gains[k].clamp(max=1.1)
        files[folder / name] = encode_image(photo, ".jpg")
        progress("Taking photos", k + 1, _PHOTOS)
    return files


@torch.no_grad()
def _portrait(mesh: Mesh, normals: Tensor, size: int, title: str) -> Tensor:  # [size, size, 3]
    """The mesh under a soft light, from where no photo was taken."""
    from PIL import Image, ImageDraw, ImageFont

    camera = _closer(
        Camera.orbit(mesh.bounds, 1, size=(2 * size, 2 * size), azimuth=14, elevation=12)
    )
    light = (normals @ F.normalize(torch.tensor([-0.4, 0.6, 0.8]), dim=0)).clamp(min=-0.3)
    shade = (0.36 + 0.7 * light)[:, None].expand(-1, 3)
    texture = Texture(mesh.texture.image.detach())
    lit = Mesh(
        mesh.vertices, mesh.faces, uv=mesh.uv, uv_faces=mesh.uv_faces, texture=texture, colors=shade
    )
    image = TextureRenderer()(lit, camera).over(srgb_to_linear(_PAPER))[0]
    label = Image.new("L", (2 * size, 2 * size))
    ImageDraw.Draw(label).text(
        (size / 12, size / 16), title, 255, ImageFont.load_default(size / 10)
    )
    image = image.lerp(srgb_to_linear(_INK), torch.from_numpy(np.array(label))[..., None] / 255)
    return F.avg_pool2d(image.permute(2, 0, 1), 2).permute(1, 2, 0)


def _closer(cameras: Camera) -> Camera:
    """An orbit frames the corners of the box, which a knot does not reach."""
    return Camera(cameras.camera_from_world, cameras.focal * 1.32, cameras.center, cameras.size)
