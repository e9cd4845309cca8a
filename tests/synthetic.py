"""Small captures whose true texture is known."""

import math

import torch
import torch.nn.functional as F

import rastergrad as rg
from rastergrad.files.transforms import encode_transforms

RED = 0.8, 0.0, 0.0


def sphere(texture=None, radius=1.0, rings=16):
    """With latitude and longitude as UVs if there is a `texture`."""
    v, u = torch.cartesian_prod(
        torch.linspace(0, 1, rings + 1), torch.linspace(0, 1, 2 * rings + 1)
    ).T
    ring, turn = (v * math.pi).sin().clamp(min=0), u % 1 * 2 * math.pi
    vertices = radius * torch.stack([ring * turn.sin(), (v * math.pi).cos(), ring * turn.cos()], 1)
    index = torch.arange(len(u)).view(rings + 1, -1)
    a, b, c, d = index[:-1, :-1], index[1:, :-1], index[1:, 1:], index[:-1, 1:]
    faces = torch.stack([a, b, c, a, c, d], -1).view(-1, 3)
    return rg.Mesh(
        vertices, faces, uv=None if texture is None else torch.stack([u, v], 1), texture=texture
    )


def pattern(cells=12):
    """Blobs of middling colours."""
    noise = torch.rand(1, 3, cells, 2 * cells, generator=torch.Generator().manual_seed(1))
    image = F.interpolate(noise.repeat(1, 1, 1, 3), scale_factor=8, mode="bilinear")[0]
    return rg.srgb_to_linear(0.2 + 0.55 * image.chunk(3, 2)[1].permute(1, 2, 0))


TRUTH = sphere(pattern())


def cameras(views=10, size=64, **options):
    bounds = torch.tensor([[-0.65] * 3, [0.65] * 3])
    options.setdefault("elevation", torch.tensor([30.0, -30.0]).repeat(views)[:views])
    return rg.Camera.orbit(bounds, views, size=(size, size), **options)


@torch.no_grad()
def photograph(mesh, cameras):
    """[B, H, W, 4], on black."""
    rendering = rg.TextureRenderer()(mesh, cameras)
    return torch.cat([rendering.color, rendering.alpha], -1)


def vignetted(photos, falloff):
    """Square `photos` [B, H, W, 4], with exp(-falloff) of the light at the middle of each side."""
    squares = torch.linspace(-1, 1, photos.shape[1]).square()
    gain = (-falloff * (squares + squares[:, None])).exp()[..., None]
    return torch.cat([photos[..., :3] * gain, photos[..., 3:]], -1)


def psnr(mesh, truth, size=96, **options):
    """In sRGB, from new directions."""
    views = cameras(3, size, **{"azimuth": 17, "elevation": 10.0, **options})
    got, wanted = photograph(mesh.cpu(), views), photograph(truth, views)
    error = (rg.linear_to_srgb(got) - rg.linear_to_srgb(wanted))[wanted[..., 3] * got[..., 3] > 0]
    return -10 * math.log10(float(error[:, :3].square().mean()))


def write_capture(folder, cameras, photos, names=None):
    names = names or [f"images/{k:02}.png" for k in range(len(photos))]
    for name, photo in zip(names, photos, strict=True):
        rg.write_image(folder / name, photo)
    (folder / "transforms.json").write_bytes(encode_transforms(cameras, names))
    return folder
