"""Colour a mesh from a 3D feature volume that is sampled at the rendered surface. It needs no UVs.

python examples/feature_volume.py [MESH] -o DIR

The volume and a small decoder are fitted to photos of the mesh, or of a marble ball if none is
given. Writes a new view of the original beside that of the fit.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import rastergrad
from rastergrad import Camera, Mesh, linear_to_srgb, ops


class FeatureVolume(nn.Module):
    def __init__(self, bounds: Tensor, side: int = 48, channels: int = 8) -> None:
        super().__init__()
        self.centre, self.reach = bounds.mean(0), (bounds[1] - bounds[0]).max() / 2
        # With channels last, a voxel's features lie together and the result is already an image.
        volume = torch.zeros(1, channels, side, side, side)
        self.volume = nn.Parameter(volume.to(memory_format=torch.channels_last_3d))
        self.decoder = nn.Sequential(nn.Linear(channels, 16), nn.GELU(), nn.Linear(16, 3))

    def forward(self, mesh: Mesh, cameras: Camera) -> Tensor:  # [B, H, W, 3] linear, on black
        near, far = cameras.depth_bounds
        clip = cameras.project(mesh.vertices)
        fragments = ops.rasterize(clip, mesh.faces, cameras.size, near=near, far=far)
        surface = ops.interpolate((mesh.vertices - self.centre) / self.reach, mesh.faces, fragments)
        # One volume serves all views. Each view is a slab of points, one deep.
        features = ops.grid_sample(self.volume, surface[:, None], padding_mode="border")
        return self.decoder(features[:, :, 0].movedim(1, 3)).sigmoid() * fragments.mask[..., None]


def marble_ball() -> Mesh:
    ball = rastergrad.sphere(5)
    x, y, z = ball.vertices.T
    vein = (9 * x + 3 * (4 * y).sin() + 2 * (6 * z).cos()).sin()[:, None] ** 4
    colors = torch.tensor([0.8, 0.75, 0.65]).lerp(torch.tensor([0.02, 0.15, 0.1]), vein)
    return Mesh(ball.vertices, ball.faces, colors=colors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mesh", type=Path, nargs="?")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--size", type=int, default=160, help="the photos' side")
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = rastergrad.load_mesh(args.mesh) if args.mesh else marble_ball()
    mesh, size = mesh.to(device).requires_grad_(False), (args.size, args.size)
    elevations = torch.tensor([45.0, 0.0, -45.0]).repeat(4)
    cameras = Camera.orbit(mesh.bounds, 12, size=size, elevation=elevations).to(device)
    new_view = Camera.orbit(mesh.bounds, 1, size=size, azimuth=45).to(device)
    photos, truth = (rastergrad.TextureRenderer()(mesh, c).color for c in (cameras, new_view))

    model = FeatureVolume(mesh.bounds).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)

    @torch.no_grad()
    def psnr() -> float:
        error = F.mse_loss(linear_to_srgb(model(mesh, new_view)), linear_to_srgb(truth))
        return float(-10 * error.log10())

    before = psnr()
    for step in range(args.steps):
        views = slice(step % 4, None, 4)
        loss = F.mse_loss(model(mesh, cameras[views]), photos[views])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"PSNR on a new view: {before:.2f} dB before, {psnr():.2f} dB after")
    pair = torch.cat([truth, model(mesh, new_view).detach()], 2)[0]
    rastergrad.write_image(args.output / "original-fit.png", pair)


if __name__ == "__main__":
    main()
