"""Procedural models with textures, so that a first fit needs no files."""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from rastergrad.render.mesh import Mesh
from rastergrad.render.point_cloud import PointCloud
from rastergrad.render.srgb import srgb_to_linear
from rastergrad.render.texture import Texture

_GLAZES = torch.tensor([[16, 64, 130], [12, 140, 160], [240, 170, 48], [214, 72, 54]]) / 255
_IVORY, _INK, _ORANGE, _YELLOW = (
    torch.tensor([[250, 243, 224], [18, 26, 56], [236, 92, 24], [250, 190, 60]]) / 255
)


def knot(texels: int = 256, *, along: int = 360, around: int = 40) -> Mesh:
    """A tiled tube along a trefoil, about 7 wide. Its texture is `texels` × 8 `texels`."""
    t = torch.arange(along) * (math.tau / along)
    spine = torch.stack(
        [t.sin() + 2 * (2 * t).sin(), t.cos() - 2 * (2 * t).cos(), -1.1 * (3 * t).sin()], 1
    )
    tangent = F.normalize(spine.roll(-1, 0) - spine.roll(1, 0))
    side = F.normalize(torch.linalg.cross(tangent, torch.tensor([[0.0, 0.0, 1.0]])))
    angle = torch.arange(around)[:, None] * (math.tau / around)
    outward = angle.cos() * side[:, None] + angle.sin() * torch.linalg.cross(tangent, side)[:, None]
    travelled = F.pad((spine.roll(-1, 0) - spine).norm(dim=1).cumsum(0), (1, 0))
    return _tube(spine[:, None] + 0.62 * outward, travelled / travelled[-1], _tiles(texels))


def fish(texels: int = 256, *, along: int = 80, around: int = 48) -> Mesh:
    """A clownfish that faces +x with y up, about 2 long. Its texture is `texels` × `texels`."""
    # Rings crowd at the ends, where the profile bends fastest.
    u = (1 - torch.linspace(0, math.pi, along).cos()) / 2
    rings = _fish_surface(u[:, None], torch.arange(around) / around)
    return _tube(rings, u, Texture(_fish_skin(texels), wrap=("border", "repeat")))


@torch.no_grad()
def fish_scan(count: int = 10_000) -> PointCloud:
    """`count` points of `fish` as a poor scanner gives them: dull, noisy, and one in 30 astray."""
    mesh, generator = fish(), torch.Generator().manual_seed(0)
    assert mesh.uv is not None
    corners = mesh.vertices[mesh.faces]
    a, b, c = corners.unbind(1)
    areas = torch.linalg.cross(b - a, c - a).norm(dim=1)
    face = areas.multinomial(count, replacement=True, generator=generator)
    weights = F.normalize(torch.empty(count, 3, 1).exponential_(generator=generator), p=1)
    colors = mesh.texture((weights * mesh.uv[mesh.uv_faces][face]).sum(1)[None, None])[0, 0]
    offsets, noise = torch.randn(2, count, 3, generator=generator)
    offsets[::30] *= 40
    positions = (weights * corners[face]).sum(1) + 0.003 * offsets
    return PointCloud(
        positions, (0.1 + 0.6 * colors + 0.15 * noise).clamp(0, 1), radii=3 / count**0.5
    )


def _tube(rings: Tensor, u: Tensor, texture: Texture | Tensor) -> Mesh:
    """Joins `rings` [N, M, 3] that lie at `u` [N], or at `u` [N + 1] into a loop."""
    count, around, _ = rings.shape
    rows, columns = torch.arange(len(u))[:, None], torch.arange(around + 1)

    def faces(index: Tensor) -> Tensor:
        a, b, c, d = index[:-1, :-1], index[:-1, 1:], index[1:, 1:], index[1:, :-1]
        return torch.stack([a, b, c, a, c, d], -1).reshape(-1, 3)

    return Mesh(
        rings.flatten(0, 1),
        faces(rows % count * around + columns % around),
        uv=torch.cartesian_prod(u, columns / around),
        uv_faces=faces(rows * (around + 1) + columns),
        texture=texture,
    )


def _texel_centres(height: int, width: int) -> tuple[Tensor, Tensor]:  # u [W], v [H, 1]
    return (torch.arange(width) + 0.5) / width, (torch.arange(height)[:, None] + 0.5) / height


def _painted(image: Tensor, shapes: Iterable[tuple[Tensor, Tensor]], texels: float) -> Tensor:
    """Linear light from sRGB. Each shape's colour goes where its depth [H, W] is positive.

    Edges are a texel wide if one unit of depth is so many `texels`.
    """
    for depth, color in shapes:
        image = image.lerp(color, (depth[..., None] * texels + 0.5).clamp(0, 1))
    return srgb_to_linear(image)


def _tiles(height: int, tiles_along: int = 36, tiles_around: int = 5) -> Tensor:  # [H, 8H, 3]
    """Glazed tiles with a rosette each, in colours that drift along the tube."""
    u, v = _texel_centres(height, 8 * height)
    x, y = torch.broadcast_tensors(u * tiles_along % 1 - 0.5, v * tiles_around % 1 - 0.5)
    radius, petals = torch.hypot(x, y), (8 * torch.atan2(y, x)).cos()
    to_corner = torch.hypot(0.5 - x.abs(), 0.5 - y.abs())

    def glaze(phase: float) -> Tensor:
        place = (u * 2 + phase) % 1 * len(_GLAZES)
        first, blend = place.long(), (place % 1 * 3 - 2).clamp(min=0)[:, None]
        return _GLAZES[first].lerp(_GLAZES[(first + 1) % len(_GLAZES)], blend)

    shapes = (
        (0.25 - to_corner, _IVORY),
        (0.21 - to_corner, _INK),
        (0.15 - (1 - x.abs() - y.abs()), glaze(0.5)),
        (0.32 + 0.06 * petals - radius, _IVORY),
        (0.2 - 0.04 * petals - radius, glaze(0.5)),
        (0.1 - radius, _INK),
        (0.05 - radius, _IVORY),
    )
    return _painted(glaze(0).expand(height, -1, 3), shapes, height / tiles_around)


def _bump(x: Tensor, centre: float, width: float) -> Tensor:
    return (-((x - centre) / width).square()).exp()


def _fish_surface(u: Tensor, v: Tensor) -> Tensor:  # [..., 3]
    """`u` runs from the nose to the tail, and `v` around the body from its back."""
    up, side = (v * math.tau).cos(), -(v * math.tau).sin()
    body = (1 - (u / 0.4 - 1).square()).clamp(min=0).sqrt() * (12 * (0.66 - u)).sigmoid()
    ends = (1 - (2 * u - 1) ** 16).clamp(min=0).sqrt()
    tail = 0.1 * u + 0.36 * (22 * (u - 0.86)).sigmoid()
    back_fin = 0.26 * _bump(u, 0.46, 0.15) * up.relu() ** 24
    belly_fin = 0.2 * _bump(u, 0.56, 0.08) * (-up).relu() ** 24
    side_fins = 0.22 * _bump(u, 0.36, 0.06) * _bump(up, -0.3, 0.3)
    x = 1 - 2 * u - 0.6 * (back_fin + belly_fin) - 0.8 * side_fins - 0.15 * u**8 * (up * ends) ** 2
    y = up * (0.42 * body + tail * ends + back_fin + belly_fin)
    z = side * (0.22 * body + 0.04 * ends + side_fins) + 0.25 * u**3
    return torch.stack(torch.broadcast_tensors(x, y, z), -1)


def _fish_skin(texels: int) -> Tensor:  # [texels, texels, 3]
    x, y, _ = _fish_surface(*_texel_centres(texels, texels)).unbind(-1)
    curved = x + 0.45 * y.square()
    bands = 0.075 - (curved[..., None] - torch.tensor([0.52, -0.02, -0.52])).abs().amin(-1)
    to_eye = torch.hypot(x - 0.76, y - 0.09)
    shapes = (
        (bands + 0.025, _INK),
        (bands, _IVORY),
        (-0.95 - curved, _INK),
        (0.065 - to_eye, _IVORY),
        (0.042 - to_eye, _INK),
    )
    return _painted(_ORANGE.lerp(_YELLOW, (0.25 - y[..., None]).clamp(0, 1)), shapes, texels / 2)
