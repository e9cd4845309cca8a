"""Train a sparse U-Net that gives a cloud's points the features with which they match photos.

python examples/neural_points.py CLOUD.ply CAPTURE -o DIR

The cloud is voxelised, the network runs on the voxels, and its output goes back to the points.
`PointRenderer` draws those features, and a decoder turns each pixel's into a colour. Every fourth
photo is held out. Writes one of those between the plain cloud's render and the network's.
"""

import argparse
from pathlib import Path

import torch
from fit_points import photos_of, picture, psnr
from torch import Tensor, nn

import rastergrad
from rastergrad import Camera, PointCloud, linear_to_srgb, sparse, srgb_to_linear

render = rastergrad.PointRenderer()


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
            self.detour = sparse.SparseSequential(
                block(
                    sparse.SparseConv3d(width, coarser[0], 2, stride=2, padding=1, indice_key=key)
                ),
                UNet(*coarser),
                block(sparse.SparseInverseConv3d(coarser[0], width, 2, indice_key=key)),
            )

    def forward(self, voxels: sparse.SparseConvTensor) -> sparse.SparseConvTensor:
        voxels = voxels + self.encode(voxels)
        return voxels if self.detour is None else voxels + self.detour(voxels)


class NeuralCloud(nn.Module):
    def __init__(self, cloud: PointCloud, voxel_size: float, features: int = 8) -> None:
        super().__init__()
        self.cloud = cloud.requires_grad_(False)
        low, high = cloud.bounds
        place = 2 * (cloud.positions - low) / (high - low).max() - 1
        known = torch.cat([2 * linear_to_srgb(cloud.features) - 1, place.float()], 1)
        # The voxels are built once, so their neighbour maps are too.
        self.grid = sparse.voxelize(cloud.positions, known, voxel_size)
        self.network = sparse.SparseSequential(
            sparse.SubMConv3d(6, 16, 3), UNet(16, 32, 64), nn.Linear(16, 1 + features)
        )
        self.decoder = nn.Sequential(nn.Linear(3 + features, 16), nn.GELU(), nn.Linear(16, 3))
        # Training starts from the plain cloud.
        for parameter in self.decoder[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, cameras: Camera, background: Tensor | float) -> Tensor:  # [B, H, W, 3] sRGB
        predicted, cloud = self.grid.to_points(self.network(self.grid.voxels)), self.cloud
        features = torch.cat([cloud.features, predicted[:, 1:]], 1)
        opacities = (predicted[:, 0] + 3).sigmoid()
        image = render(
            PointCloud(cloud.positions, features, radii=cloud.radii, opacities=opacities), cameras
        )
        color = image.color[..., :3] + image.alpha * self.decoder(image.color)
        return linear_to_srgb(image._replace(color=color).over(background))


def train(model: NeuralCloud, cameras: Camera, photos: Tensor, masks: Tensor, steps: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    linear = srgb_to_linear(photos)
    for step in range(steps):
        view = step % len(cameras)
        # A random background keeps the object opaque. Around it, stray points are free to fade.
        background = torch.rand(3, device=photos.device).where(masks[view], linear[view])
        loss = (model(cameras[view], background) - photos[view]).abs().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cloud", type=Path)
    parser.add_argument("capture", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=240)
    parser.add_argument("--reduce", type=int, default=4, help="divide the photos' size by this")
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    cloud = rastergrad.load_points(args.cloud).to(device)
    cameras, photos, masks = photos_of(cloud, args.capture, args.reduce)
    model = NeuralCloud(cloud, voxel_size=2 * float(cloud.radii.median())).to(device)
    held_out = torch.arange(len(cameras), device=device) % 4 == 3
    train(model, cameras[~held_out], photos[~held_out], masks[~held_out], args.steps)

    cameras, photos, masks = cameras[held_out], photos[held_out], masks[held_out]
    with torch.no_grad():
        plain, neural = picture(cloud, cameras), model(cameras, 0.2)
    before, after = psnr(plain, photos, masks), psnr(neural, photos, masks)
    print(f"PSNR on held-out photos: {before:.2f} dB before, {after:.2f} dB after")
    strip = torch.cat([plain[0], photos[0], neural[0]], 1)
    rastergrad.write_image(args.output / "plain-photo-neural.png", strip, linear=False)


if __name__ == "__main__":
    main()
