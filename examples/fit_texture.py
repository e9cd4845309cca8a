"""Fit a mesh's texture to photos with Adam, under a loss that you can change.

MESH needs UVs and one material; the GLB that `rastergrad fit-texture` writes has both. Without a
CAPTURE the mesh is photographed, and without a MESH a built-in fish is. Every fourth photo is held
out. Writes the textured mesh, and a GIF of the fit.
"""

import torch
from tqdm import trange

import rastergrad as rg
from rastergrad.cli.examples import example_parser

parser = example_parser(__doc__, "mesh", "capture", steps=150, size=256)
parser.add_argument("--texels", type=int, default=256, metavar="N", help="the texture's side")
args = parser.parse_args()
torch.manual_seed(0)

mesh = rg.load_mesh(args.mesh) if args.mesh else rg.fish()
capture = rg.load_capture(args.capture) if args.capture else rg.photograph(mesh, size=args.size)
mesh.texture = rg.Texture.constant((0.3, 0.3, 0.3), (args.texels, args.texels))
mesh.to(args.device)
cameras, photos, masks = capture.batch(args.size, like=mesh.vertices)
fitted = torch.tensor([view for view in range(len(cameras)) if view % 4])
held_out = slice(0, None, 4)
render = rg.TextureRenderer()


@torch.no_grad()
def held_out_psnr() -> float:
    image = render(mesh, cameras[held_out])
    return rg.psnr(image.color, photos[held_out], image.alpha * masks[held_out])


@torch.no_grad()
def picture() -> torch.Tensor:
    image = render(mesh, cameras[0]).over(photos[0])
    return rg.montage({"Held-out photo": photos[0], "Fit": image})


optimizer = torch.optim.Adam(mesh.texture.parameters(), lr=0.03)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
before, frames = held_out_psnr(), []
for step in trange(args.steps):
    if step % (args.steps // 30 + 1) == 0:
        frames.append(picture())
    views = fitted[torch.randperm(len(fitted))[:4]]
    error = render(mesh, cameras[views]).color - photos[views]
    optimizer.zero_grad()
    (error.square() * masks[views]).mean().backward()
    optimizer.step()
    schedule.step()
    mesh.texture.image.data.clamp_(0, 1)

print(f"PSNR on held-out photos: {before:.2f} before, {held_out_psnr():.2f} after")
rg.write_gif(args.output / "fit.gif", [*frames, picture()])
rg.save_mesh(args.output / "fitted.glb", mesh)
print(f"Wrote {args.output}")
