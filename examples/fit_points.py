"""Fit a point cloud's colours, opacities, radii and positions to a capture's photos.

python examples/fit_points.py CLOUD.ply CAPTURE -o DIR

Every fourth photo is held out. Writes the fitted cloud, and a held-out photo between its renders
before and after.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import rastergrad
from rastergrad import Camera, PointCloud, linear_to_srgb, srgb_to_linear

render = rastergrad.PointRenderer()


def fit(
    cloud: PointCloud, cameras: Camera, photos: Tensor, masks: Tensor, steps: int
) -> PointCloud:
    spacing = float(cloud.radii.median())
    positions, features = (t.detach().clone() for t in (cloud.positions, cloud.features))
    # Radii and opacities are fitted in forms that cannot leave their ranges.
    log_radii = cloud.radii.detach().log().expand(len(positions)).clone()
    logits = cloud.opacities.detach().logit(eps=0.05).expand(len(positions)).clone()
    rates = {positions: 0.03 * spacing, features: 0.01, log_radii: 0.02, logits: 0.2}
    groups = [{"params": [tensor.requires_grad_()], "lr": rate} for tensor, rate in rates.items()]
    optimizer = torch.optim.Adam(groups, eps=1e-15)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    linear = srgb_to_linear(photos)

    def current() -> PointCloud:
        return PointCloud(positions, features, radii=log_radii.exp(), opacities=logits.sigmoid())

    for step in range(steps):
        view = step % len(cameras)
        # A random background keeps the object opaque. Around it, stray points are free to fade.
        background = torch.rand(3, device=photos.device).where(masks[view], linear[view])
        image = linear_to_srgb(render(current(), cameras[view]).over(background))
        loss = (image - photos[view]).abs().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        features.data.clamp_(0, 1)
    return current()


@torch.no_grad()
def picture(cloud: PointCloud, cameras: Camera) -> Tensor:  # [B, H, W, 3] sRGB, on mid grey
    return linear_to_srgb(render(cloud, cameras).over(0.2))


@torch.no_grad()
def covered(cloud: PointCloud, cameras: Camera) -> Tensor:  # [B, H, W, 1]
    """Where the object is, less its rim and any stray points. The cloud holds nothing else."""
    empty = (render(cloud, cameras).alpha < 0.5).movedim(3, 1).float()
    reach = cameras.size[1] // 60 + 2
    core = F.avg_pool2d(empty, 2 * reach + 1, 1, reach) < 0.02
    return F.max_pool2d(core.float(), 2 * reach - 3, 1, reach - 2).movedim(1, 3) > 0


def photos_of(cloud: PointCloud, path: Path, reduce: int) -> tuple[Camera, Tensor, Tensor]:
    """The cameras, their sRGB photos [B, H, W, 3], and where those show the cloud [B, H, W, 1]."""
    capture, like = rastergrad.load_capture(path), cloud.positions
    size = capture.cameras.size[0] // reduce, capture.cameras.size[1] // reduce
    cameras = capture.cameras.resized(size).to(like.dtype).to(like.device)
    photos = capture.photos(size).to(like.device)
    masks = covered(cloud, cameras) & (photos[..., 3:] > 0.5)
    return cameras, linear_to_srgb(photos[..., :3]), masks


def psnr(images: Tensor, photos: Tensor, masks: Tensor) -> float:
    return float(-10 * (images - photos)[masks[..., 0]].square().mean().log10())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cloud", type=Path)
    parser.add_argument("capture", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=240)
    parser.add_argument("--reduce", type=int, default=2, help="divide the photos' size by this")
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    cloud = rastergrad.load_points(args.cloud).to(device)
    cameras, photos, masks = photos_of(cloud, args.capture, args.reduce)

    held_out = torch.arange(len(cameras), device=device) % 4 == 3
    fitted = fit(cloud, cameras[~held_out], photos[~held_out], masks[~held_out], args.steps)

    before, after = picture(cloud, cameras), picture(fitted, cameras)
    for name, views in ("fitted", ~held_out), ("held-out", held_out):
        scores = [psnr(images[views], photos[views], masks[views]) for images in (before, after)]
        print(f"PSNR on {name} photos: {scores[0]:.2f} dB before, {scores[1]:.2f} dB after")
    strip = torch.cat([before, photos, after], 2)[held_out][0]
    rastergrad.write_image(args.output / "before-photo-after.png", strip, linear=False)
    rastergrad.save_points(args.output / "fitted.ply", fitted)


if __name__ == "__main__":
    main()
