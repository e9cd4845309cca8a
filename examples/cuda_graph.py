"""Fit a texture with the whole step recorded as a CUDA graph, which takes Python out of the loop.

On other devices, or with `--eager`, the same step runs as plain Python. MESH needs UVs and one
material. Without a CAPTURE the mesh is photographed, and without a MESH a built-in knot is. Prints
the time of a step, and writes a photo beside the fit.
"""

import time
from collections.abc import Callable

import torch
from tqdm import tqdm

import rastergrad as rg
from rastergrad.cli.examples import example_parser


def warm_up(step: Callable[[], None]) -> None:
    """Kernels compile and Adam makes its state, neither of which may happen in a recording."""
    for _ in range(10):
        step()


def recorded(step: Callable[[], None]) -> Callable[[], None]:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        warm_up(step)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


parser = example_parser(__doc__, "mesh", "capture", steps=300, size=256)
parser.add_argument("--eager", action="store_true", help="record no graph, to compare")
args = parser.parse_args()
torch.manual_seed(0)

mesh = rg.load_mesh(args.mesh) if args.mesh else rg.knot(128)
capture = rg.load_capture(args.capture) if args.capture else rg.photograph(mesh, size=args.size)
height, width = (max(side, 128) for side in mesh.texture.image.shape[:2])
mesh.texture = rg.Texture.constant((0.3, 0.3, 0.3), (height, width))
mesh.to(args.device)
cameras, photos, masks = capture.batch(args.size, like=mesh.vertices)
render = rg.TextureRenderer()

if photos.is_cuda:
    torch.cuda.set_device(photos.device)
optimizer = torch.optim.Adam(mesh.texture.parameters(), lr=0.02, capturable=photos.is_cuda)
# A graph reads the same memory at every replay, so each step's input is copied in here.
views = torch.zeros(2, dtype=torch.long, device=args.device)


def step() -> None:
    """It must not read a value on the host: no `item()`, no `print`, and no `if` on a tensor."""
    error = render(mesh, cameras[views]).color - photos[views]
    (error.square() * masks[views]).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    mesh.texture.image.data.clamp_(0, 1)


@torch.no_grad()
def score() -> float:
    image = render(mesh, cameras)
    return rg.psnr(image.color, photos, image.alpha * masks)


before, is_graph = score(), photos.is_cuda and not args.eager
if is_graph:
    run = recorded(step)
else:
    warm_up(run := step)

batches = torch.randint(len(cameras), (args.steps, len(views))).to(args.device)
start = time.perf_counter()
for batch in tqdm(batches):
    views.copy_(batch)
    run()
if photos.is_cuda:
    torch.cuda.synchronize()
milliseconds = 1000 * (time.perf_counter() - start) / args.steps

print(f"{milliseconds:.2f} ms a step, {'as a CUDA graph' if is_graph else 'eagerly'}")
print(f"PSNR: {before:.2f} before, {score():.2f} after")
panels = {"Photo": photos[0], "Fit": render(mesh, cameras[0]).over(photos[0])}
rg.write_image(args.output / "fit.png", rg.montage(panels))
print(f"Wrote {args.output}")
