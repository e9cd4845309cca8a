"""Train a sparse U-Net that gives a cloud's points the features with which they match photos.

The cloud is voxelised, the network runs on the voxels, and its output goes back to the points.
`PointRenderer` draws those features, and a decoder turns each pixel's into a colour.

Give a CLOUD and its CAPTURE, or neither for a poor scan of a built-in fish. Every fourth photo is
held out. Writes one of those between the plain cloud's render and the network's.
"""

import torch
from torch import Tensor, nn
from tqdm import trange

import rastergrad as rg
from rastergrad import sparse
from rastergrad.cli.examples import example_parser

render = rg.PointRenderer()


def block(convolution: nn.Module) -> nn.Module:
    return sparse.SparseSequential(convolution, nn.GELU())


class UNet(sparse.SparseModule):
    """One level of the network, with the coarser levels inside it."""

    def __init__(self, width: int, *coarser: int) -> None:
        super().__init__()
        self.encode = block(sparse.SubMConv3d(width, width, 3))
        self.detour = None
        if coarser:
            key = f"level {len(coarser)}"
            down = sparse.SparseConv3d(width, coarser[0], 2, stride=2, padding=1, indice_key=key)
            up = sparse.SparseInverseConv3d(coarser[0], width, 2, indice_key=key)
            self.detour = sparse.SparseSequential(block(down), UNet(*coarser), block(up))

    def forward(self, voxels: sparse.SparseConvTensor) -> sparse.SparseConvTensor:
        voxels = voxels + self.encode(voxels)
        return voxels if self.detour is None else voxels + self.detour(voxels)


class NeuralCloud(nn.Module):
    def __init__(self, cloud: rg.PointCloud, voxel_size: float, features: int = 8) -> None:
        super().__init__()
        self.cloud = cloud.requires_grad_(False)
        low, high = cloud.bounds
        place = 2 * (cloud.positions - low) / (high - low).max() - 1
        known = torch.cat([2 * rg.linear_to_srgb(cloud.features) - 1, place.float()], 1)
        # The voxels are built once, so their neighbour maps are too.
        self.grid = sparse.voxelize(cloud.positions, known, voxel_size)
        self.network = sparse.SparseSequential(
            sparse.SubMConv3d(6, 16, 3), UNet(16, 32, 64), nn.Linear(16, 1 + features)
        )
        self.decoder = nn.Sequential(nn.Linear(3 + features, 16), nn.GELU(), nn.Linear(16, 3))
        # Training starts from the plain cloud.
        for parameter in self.decoder[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, cameras: rg.Camera, background: Tensor | float) -> Tensor:  # [B, H, W, 3]
        predicted, cloud = self.grid.to_points(self.network(self.grid.voxels)), self.cloud
        features = torch.cat([cloud.features, predicted[:, 1:]], 1)
        opacities = (predicted[:, 0] + 3).sigmoid()
        points = rg.PointCloud(cloud.positions, features, radii=cloud.radii, opacities=opacities)
        image = render(points, cameras)
        seen = image.color / image.alpha.clamp(min=0.01)
        # A change in sRGB is about as visible on a dark colour as on a light one.
        color = rg.srgb_to_linear(rg.linear_to_srgb(seen[..., :3]) + self.decoder(seen))
        return image._replace(color=image.alpha * color).over(background)


parser = example_parser(__doc__, "cloud", "capture", steps=240, size=256)
args = parser.parse_args()
torch.manual_seed(0)

if args.capture:
    cloud, capture = rg.load_points(args.cloud), rg.load_capture(args.capture)
elif args.cloud:
    parser.error("a CLOUD needs its CAPTURE")
else:
    cloud, capture = rg.fish_scan(), rg.photograph(rg.fish(), size=args.size)
cloud.to(args.device)
cameras, photos, masks = capture.batch(args.size, like=cloud.positions)
fitted, held_out = [view for view in range(len(cameras)) if view % 4], slice(0, None, 4)
model = NeuralCloud(cloud, voxel_size=1.5 * float(cloud.radii.median())).to(args.device)
# A photo also shows the surroundings, which the cloud is not asked to explain.
masks = rg.solid_mask(render(cloud, cameras).alpha) & (masks > 0.5)

optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
for step in trange(args.steps):
    view = fitted[step % len(fitted)]
    # A random background keeps the object opaque. Around it, stray points are free to fade.
    background = torch.rand(3, device=args.device).where(masks[view], photos[view])
    image = model(cameras[view], background)
    optimizer.zero_grad()
    (rg.linear_to_srgb(image) - rg.linear_to_srgb(photos[view])).abs().mean().backward()
    optimizer.step()
    schedule.step()

with torch.no_grad():
    plain, neural = render(cloud, cameras[held_out]).over(0.2), model(cameras[held_out], 0.2)
scores = [rg.psnr(images, photos[held_out], masks[held_out]) for images in (plain, neural)]
print(f"PSNR on held-out photos: {scores[0]:.2f} before, {scores[1]:.2f} after")
panels = {"Plain": plain[0], "Held-out photo": photos[0], "Neural": neural[0]}
rg.write_image(args.output / "fit.png", rg.montage(panels))
print(f"Wrote {args.output}")
