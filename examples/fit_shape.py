"""Deform a sphere until its silhouettes match an object's. It can grow no holes.

SOURCE is a mesh file to photograph, or a capture whose masks are the silhouettes: the photos'
alpha, or `--masks`. Without it, a built-in fish is photographed. Every fourth view is held out.
Writes the shape, and a GIF of the fit.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import trange

import rastergrad as rg
from rastergrad.cli.examples import example_parser


def ball_behind(cameras: rg.Camera, masks: Tensor) -> tuple[Tensor, float]:
    """The point [3] nearest to the rays through the masks' centres, and a radius like theirs."""
    rays = F.normalize((cameras.rays()[0] * masks).sum((1, 2)), dim=1)
    across = torch.eye(3).to(rays) - rays[:, :, None] * rays[:, None]
    centre = torch.linalg.solve(across.sum(0), (across @ cameras.position[..., None]).sum(0))[:, 0]
    radii = (masks.sum((1, 2, 3)) / math.pi).sqrt() * cameras.pixel_size(centre[None])[:, 0]
    return centre, float(radii.mean())


parser = example_parser(__doc__, "source", steps=300, size=128)
parser.add_argument("--masks", metavar="DIR", help="silhouettes, named like the photos")
args = parser.parse_args()
torch.manual_seed(0)

if args.source and args.source.suffix.lower() in (".obj", ".ply", ".gltf", ".glb"):
    capture = rg.photograph(rg.load_mesh(args.source), size=args.size)
elif args.source:
    capture = rg.load_capture(args.source, masks=args.masks)
else:
    capture = rg.photograph(rg.fish(), size=args.size)
mesh = rg.sphere(4).requires_grad_(False).to(args.device)
cameras, _, masks = capture.batch(args.size, like=mesh.vertices)
if masks.mean() > 0.9:
    parser.error("the photos have no silhouettes in their alpha; give --masks")
fitted = torch.tensor([view for view in range(len(cameras)) if view % 4])
held_out = slice(0, None, 4)

centre, radius = ball_behind(cameras[fitted], masks[fitted])
mesh.vertices = centre + radius * mesh.vertices
scene = rg.Scene(mesh=mesh)


@torch.no_grad()
def overlap() -> float:
    return rg.iou(scene.render(cameras[held_out]).alpha, masks[held_out])


@torch.no_grad()
def picture() -> Tensor:
    image = scene.render(cameras[held_out][:2], normals=True)
    normals = rg.srgb_to_linear((image.normals + image.alpha) / 2)
    return rg.montage({"Held-out mask": masks[held_out][:2], "Fitted normals": normals})


optimizer = torch.optim.Adam([rg.smooth_steps(mesh)], lr=0.15 * radius)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
before, frames = overlap(), []
for step in trange(args.steps):
    if step % (args.steps // 30 + 1) == 0:
        frames.append(picture())
    views = fitted[torch.randperm(len(fitted))[:6]]
    error = F.mse_loss(scene.render(cameras[views]).alpha, masks[views])
    optimizer.zero_grad()
    (error + 0.01 * rg.normal_consistency_loss(mesh)).backward()
    optimizer.step()
    schedule.step()

print(f"IoU on held-out views: {before:.3f} before, {overlap():.3f} after")
rg.write_gif(args.output / "fit.gif", [*frames, picture()])
rg.save_mesh(args.output / "fitted.ply", mesh)
print(f"Wrote {args.output}")
