"""Lookups at given places, forward and backward to the values and the places."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.breadth.case import Entry, Setting
from benchmarks.contest import Contest, assert_alike, random_like
from benchmarks.mesh_tasks import drtk, nvdiffrast
from rastergrad import ops
from rastergrad.compat import drtk as drtk_drop_in
from rastergrad.compat import nvdiffrast as nvdiffrast_drop_in

Case = Callable[[Setting], Iterator[Entry]]


def _warp(views: int, size: tuple[int, int], device: str) -> Tensor:  # [B, H, W, 2] in [-1, 1]
    rows, columns = (torch.linspace(-1, 1, side, device=device) for side in size)
    grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)
    return 0.9 * grid + 0.08 * torch.sin(
        4 * grid.flip(-1) + torch.rand(views, 1, 1, 2, device=device)
    )


def _entry(
    interface: str,
    ours: Callable[[], Tensor],
    peers: dict[str, Callable[[], Tensor]],
    leaves: Sequence[Tensor],
) -> Entry:
    upstream = torch.randn_like(ours().detach())

    def step(sample: Callable[[], Tensor]) -> Sequence[Tensor]:
        result = sample()
        return result, *torch.autograd.grad(result, leaves, upstream)

    def check(peer: str, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
        assert_alike(ours[0], theirs[0], 0.02)

    steps = {name: partial(step, peer) for name, peer in peers.items()}
    return Entry(interface, Contest(partial(step, ours), steps, check), [*leaves, upstream])


def _grid(
    views: int,
    channels: int,
    side: int,
    size: tuple[int, int],
    mode: str = "bilinear",
    dtype: torch.dtype = torch.float32,
    layout: torch.memory_format = torch.contiguous_format,
) -> Case:
    def case(setting: Setting) -> Iterator[Entry]:
        sides = setting.size(side) if side > 4 else (side, side)
        input = torch.rand(views, channels, *sides, device=setting.device, dtype=dtype)
        input = input.contiguous(memory_format=layout).requires_grad_()
        grid = _warp(views, setting.size(*size), setting.device).to(dtype).requires_grad_()
        ours, theirs = (
            partial(f, input, grid, mode, "zeros", False) for f in (ops.grid_sample, F.grid_sample)
        )
        yield _entry("ops.grid_sample", ours, {"torch": theirs}, [input, grid])

    return case


def _unmipped(side: int, size: int) -> Case:
    def case(setting: Setting) -> Iterator[Entry]:
        texture = torch.rand(1, *setting.size(side), 3, device=setting.device, requires_grad=True)
        uv = (_warp(1, setting.size(size), setting.device) / 2 + 0.5).requires_grad_()
        peers = {}
        if nvdiffrast and setting.device == "cuda":
            peers["nvdiffrast"] = partial(nvdiffrast.texture, texture, uv)
        ours = partial(nvdiffrast_drop_in.texture, texture, uv)
        yield _entry("compat.nvdiffrast", ours, peers, [texture, uv])

    return case


def _given_levels(size: int) -> Case:
    def case(setting: Setting) -> Iterator[Entry]:
        side, device = setting.size(1024)[0], setting.device
        levels = [
            torch.rand(1, 3, side >> n, side >> n, device=device, requires_grad=True)
            for n in range(5)
        ]
        grid = _warp(1, setting.size(size), device)
        jacobian = 3 / side * random_like(*grid.shape, 2, device=device)

        def sample(library: ModuleType) -> Tensor:
            return library.mipmap_grid_sample(levels, grid, jacobian, 4, padding_mode="border")

        peers = {"drtk": partial(sample, drtk)} if drtk and device == "cuda" else {}
        yield _entry("compat.drtk", partial(sample, drtk_drop_in), peers, levels)

    return case


CASES = {
    "grid, 64²": _grid(1, 3, 64, (64, 64)),
    "grid, 500 views": _grid(500, 3, 160, (160, 160)),
    "grid, 1 channel": _grid(8, 1, 1000, (1000, 1000)),
    "grid, 64 channels": _grid(4, 64, 256, (300, 400)),
    "grid, channels last": _grid(4, 32, 512, (512, 512), layout=torch.channels_last),
    "grid, half precision": _grid(4, 16, 512, (512, 512), dtype=torch.float16),
    "grid, nearest": _grid(4, 3, 1024, (1024, 1024), "nearest"),
    "grid, 4×4 to 4K": _grid(1, 3, 4, (2160, 3840)),
    "grid, 4096² to 512²": _grid(1, 3, 4096, (512, 512)),
    "no mipmaps, 2048²": _unmipped(2048, 2048),
    "no mipmaps, 4096² to 512²": _unmipped(4096, 512),
    "given levels, 512²": _given_levels(512),
    "given levels, 2048²": _given_levels(2048),
}
