"""Colour a mesh from a 3D feature volume that is sampled at the rendered surface. It needs no UVs.

The volume and a small decoder are fitted to photos. Without a CAPTURE the mesh is photographed, and
without a MESH a built-in fish is. Every fourth photo is held out. Writes one beside the fit.
"""

import torch
from torch import Tensor, nn
from tqdm import trange

import rastergrad as rg
from rastergrad import ops
from rastergrad.cli.examples import example_parser


class FeatureVolume(nn.Module):
    def __init__(self, mesh: rg.Mesh, side: int = 48, channels: int = 8) -> None:
        super().__init__()
        self.mesh, (low, high) = mesh.requires_grad_(False), mesh.bounds
        self.places = ((2 * mesh.vertices - low - high) / (high - low).max()).float()
        # With channels last, a voxel's features lie together and the result is already an image.
        volume = torch.zeros(1, channels, side, side, side)
        self.volume = nn.Parameter(volume.to(memory_format=torch.channels_last_3d))
        self.decoder = nn.Sequential(nn.Linear(channels, 16), nn.GELU(), nn.Linear(16, 3))

    def forward(self, cameras: rg.Camera) -> tuple[Tensor, Tensor]:  # [B, H, W, 3], [B, H, W, 1]
        """Colour, and where the mesh is."""
        (near, far), faces = cameras.depth_bounds, self.mesh.faces
        clip = cameras.project(self.mesh.vertices).float()
        fragments = ops.rasterize(clip, faces, cameras.size, near=near, far=far)
        surface, mask = ops.interpolate(self.places, faces, fragments), fragments.mask[..., None]
        # One volume serves all views. Each view is a slab of points, one deep.
        features = ops.grid_sample(self.volume, surface[:, None], padding_mode="border")
        return self.decoder(features[:, :, 0].movedim(1, 3)).sigmoid() * mask, mask


args = example_parser(__doc__, "mesh", "capture", steps=200, size=160).parse_args()
torch.manual_seed(0)

mesh = rg.load_mesh(args.mesh) if args.mesh else rg.fish()
capture = rg.load_capture(args.capture) if args.capture else rg.photograph(mesh, size=args.size)
model = FeatureVolume(mesh.to(args.device)).to(args.device)
cameras, photos, masks = capture.batch(args.size, like=mesh.vertices)
fitted = torch.tensor([view for view in range(len(cameras)) if view % 4])
held_out = slice(0, None, 4)


@torch.no_grad()
def held_out_psnr() -> float:
    color, mask = model(cameras[held_out])
    return rg.psnr(color, photos[held_out], mask * masks[held_out])


optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
before = held_out_psnr()
for _ in trange(args.steps):
    views = fitted[torch.randperm(len(fitted))[:3]]
    error = model(cameras[views])[0] - photos[views]
    optimizer.zero_grad()
    (error.square() * masks[views]).mean().backward()
    optimizer.step()

print(f"PSNR on held-out photos: {before:.2f} before, {held_out_psnr():.2f} after")
panels = {"Held-out photo": photos[0], "Fit": model(cameras[0])[0]}
rg.write_image(args.output / "fit.png", rg.montage(panels))
print(f"Wrote {args.output}")
