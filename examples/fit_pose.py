"""Find where a coloured mesh stands in photos, from a rough guess.

The CAPTURE's masks must be the object's silhouettes: the photos' alpha, or `--masks`. The guess is
the mesh as its file has it, turned by `--turn`. Without a CAPTURE the mesh is photographed, and
without a MESH a built-in fish is. Prints the pose, and writes a GIF of the fit.
"""

import torch
import torch.nn.functional as F
from tqdm import trange

import rastergrad as rg
from rastergrad.cli.examples import example_parser

parser = example_parser(__doc__, "mesh", "capture", steps=120, size=128)
parser.add_argument("--masks", metavar="DIR", help="silhouettes, named like the photos")
parser.add_argument(
    "--turn", type=float, metavar="DEGREES", help="default: 40, or 0 with a CAPTURE"
)
args = parser.parse_args()

mesh = rg.load_mesh(args.mesh) if args.mesh else rg.fish()
if args.capture:
    capture, turn = rg.load_capture(args.capture, masks=args.masks), 0.0
else:
    capture, turn = rg.photograph(mesh, 3, args.size), 40.0

# A pose turns an object about its origin, so that should be its centre.
low, high = mesh.bounds
centre, extent = (low + high) / 2, float((high - low).norm())
mesh.vertices = mesh.vertices - centre
pose = rg.Pose.from_axis_angle((1, 2, 1), turn if args.turn is None else args.turn, centre.clone())
scene = rg.Scene()
scene.add("thing", mesh.requires_grad_(False), pose)
scene.to(args.device)
cameras, photos, masks = capture.batch(args.size, like=mesh.vertices)
if masks.mean() > 0.9:
    parser.error("the photos have no silhouettes in their alpha; give --masks")
photos = photos * masks


@torch.no_grad()
def overlap() -> float:
    return rg.iou(scene.render(cameras).alpha, masks)


@torch.no_grad()
def picture() -> torch.Tensor:
    image = scene.render(cameras[:2]).color
    return rg.montage({"Photo": photos[:2], "Fit": image, "Error": (image - photos[:2]).abs()})


rates = {pose.rotation: 0.02, pose.translation: 0.005 * extent}
optimizer = torch.optim.Adam([{"params": [t.requires_grad_()], "lr": r} for t, r in rates.items()])
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
before, frames = overlap(), []
for step in trange(args.steps):
    if step % (args.steps // 30 + 1) == 0:
        frames.append(picture())
    image = scene.render(cameras)
    optimizer.zero_grad()
    (F.mse_loss(image.alpha, masks) + F.mse_loss(image.color, photos)).backward()
    optimizer.step()
    schedule.step()

print(f"IoU of the silhouettes: {before:.3f} before, {overlap():.3f} after")
matrix = pose.matrix.detach().cpu()
matrix[:3, 3] -= matrix[:3, :3] @ centre
print("world_from_mesh:", *(" ".join(f"{x:9.4f}" for x in row) for row in matrix), sep="\n")
rg.write_gif(args.output / "fit.gif", [*frames, picture()])
print(f"Wrote {args.output}")
