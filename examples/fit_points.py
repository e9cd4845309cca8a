"""Fit a point cloud's colours, opacities, radii and positions to photos.

Give a CLOUD and its CAPTURE, or neither for a poor scan of a built-in fish. Every fourth
photo is held out. Writes the fitted cloud, and a held-out photo between its renders before and
after.
"""

import torch
from tqdm import trange

import rastergrad as rg
from rastergrad.cli.examples import example_parser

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
render = rg.PointRenderer()
with torch.no_grad():
    # A photo also shows the surroundings, which the cloud is not asked to explain.
    masks = rg.solid_mask(render(cloud, cameras).alpha) & (masks > 0.5)
    before = render(cloud, cameras[held_out]).over(0.2)

# Radii and opacities are fitted in forms that cannot leave their ranges.
positions, features = cloud.positions, cloud.features
log_radii = cloud.radii.log().expand(len(positions)).clone()
logits = cloud.opacities.logit(eps=0.05).expand(len(positions)).clone()
spacing = float(cloud.radii.median())
rates = {positions: 0.03 * spacing, features: 0.01, log_radii: 0.02, logits: 0.2}
groups = [{"params": [tensor.requires_grad_()], "lr": rate} for tensor, rate in rates.items()]
optimizer = torch.optim.Adam(groups, eps=1e-15)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)


def current() -> rg.PointCloud:
    return rg.PointCloud(positions, features, radii=log_radii.exp(), opacities=logits.sigmoid())


for step in trange(args.steps):
    view = fitted[step % len(fitted)]
    # A random background keeps the object opaque. Around it, stray points are free to fade.
    background = torch.rand(3, device=args.device).where(masks[view], photos[view])
    image = render(current(), cameras[view]).over(background)
    optimizer.zero_grad()
    (rg.linear_to_srgb(image) - rg.linear_to_srgb(photos[view])).abs().mean().backward()
    optimizer.step()
    schedule.step()
    features.data.clamp_(0, 1)

with torch.no_grad():
    after = render(current(), cameras[held_out]).over(0.2)
scores = [rg.psnr(images, photos[held_out], masks[held_out]) for images in (before, after)]
print(f"PSNR on held-out photos: {scores[0]:.2f} before, {scores[1]:.2f} after")
panels = {"Before": before[0], "Held-out photo": photos[0], "After": after[0]}
rg.write_image(args.output / "fit.png", rg.montage(panels))
rg.save_points(args.output / "fitted.ply", current())
print(f"Wrote {args.output}")
