"""Fit one texture in several processes, each with its own GPU and its own share of the photos.

    torchrun --nproc-per-node 2 examples/distributed.py [MESH [CAPTURE]]

MESH needs UVs and one material. Without a CAPTURE the mesh is photographed, and without a MESH a
built-in fish is. The first rank writes the textured mesh, and a photo beside the fit.
"""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from tqdm import trange

import rastergrad as rg
from rastergrad.cli.examples import example_parser

parser = example_parser(__doc__, "mesh", "capture", steps=150, size=256)
parser.add_argument("--texels", type=int, default=256, metavar="N", help="the texture's side")
args = parser.parse_args()
if not dist.is_torchelastic_launched():
    parser.error("start this script with torchrun")

if args.device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(rank)

mesh = rg.load_mesh(args.mesh) if args.mesh else rg.fish()
capture = rg.load_capture(args.capture) if args.capture else rg.photograph(mesh, size=args.size)
mesh.texture = rg.Texture.constant((0.3, 0.3, 0.3), (args.texels, args.texels))
scene = rg.Scene(mesh=mesh).to(args.device)
# A rank reads only its own photos.
share = rg.Capture(capture.views[rank::ranks])
cameras, photos, masks = share.batch(args.size, like=mesh.vertices)


@torch.no_grad()
def score() -> float:
    """The mean over the ranks, all of which must call it."""
    image = scene.render(cameras)
    total = photos.new_tensor(rg.psnr(image.color, photos, image.alpha * masks))
    dist.all_reduce(total)
    return float(total) / ranks


# The wrapper averages the ranks' gradients, so their textures stay the same.
model = DistributedDataParallel(scene)
optimizer = torch.optim.Adam(mesh.texture.parameters(), lr=0.03)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
before = score()
for _ in trange(args.steps, disable=rank > 0):
    views = torch.randperm(len(cameras))[:2]
    error = model(cameras[views]).color - photos[views]
    optimizer.zero_grad()
    (error.square() * masks[views]).mean().backward()
    optimizer.step()
    schedule.step()
    mesh.texture.image.data.clamp_(0, 1)

after = score()
dist.destroy_process_group()
if rank == 0:
    print(f"PSNR on the photos of {ranks} ranks: {before:.2f} before, {after:.2f} after")
    panels = {"Photo": photos[0], "Fit": scene.render(cameras[0]).over(photos[0])}
    rg.write_image(args.output / "fit.png", rg.montage(panels))
    rg.save_mesh(args.output / "fitted.glb", mesh)
    print(f"Wrote {args.output}")
