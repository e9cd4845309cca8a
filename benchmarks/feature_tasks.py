"""The benchmark's tasks on features in images, volumes and sparse voxels."""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.contest import Contest, Step, assert_alike, installed, random_like
from benchmarks.workloads import grid_case, voxel_case
from rastergrad import ops, sparse

# channels, axes, mode
GRIDS = {
    "bilinear_c3": (3, 2, "bilinear"),
    "bilinear_c16": (16, 2, "bilinear"),
    "bicubic_c3": (3, 2, "bicubic"),
    "volume_c16": (16, 3, "bilinear"),
}
RESOLUTION, CHANNELS = 512, 64


def grid_sample(workload: str, device: str) -> Contest:
    channels, axes, mode = GRIDS[workload]
    input, grid = (tensor.requires_grad_() for tensor in grid_case(channels, axes, device))
    upstream = random_like(1, channels, *grid.shape[1:-1], device=device)

    def step(sample: Callable[..., Tensor]) -> Sequence[Tensor]:
        sampled = sample(input, grid, mode, "zeros", False)
        return sampled, *torch.autograd.grad(sampled, (input, grid), upstream)

    def check(peer: str, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
        # The grid's gradient jumps between texels, where rounding picks the side for a few points.
        for found, expected, tolerance in zip(ours, theirs, (1e-3, 1e-3, 2e-2), strict=True):
            assert_alike(found, expected, tolerance)

    return Contest(partial(step, ops.grid_sample), {"torch": partial(step, F.grid_sample)}, check)


def submanifold(workload: str, device: str) -> Contest:
    indices = voxel_case(RESOLUTION, device).contiguous()
    features = random_like(len(indices), CHANNELS, device=device).half().requires_grad_()
    upstream = features.detach().flip(0)

    def layer_of(library: ModuleType) -> torch.nn.Module:
        layer = library.SubMConv3d(CHANNELS, CHANNELS, 3, padding=1, bias=False, indice_key="map")
        return layer.to(device, torch.float16)

    def step_of(library: ModuleType, layer: torch.nn.Module) -> Step:
        fresh = partial(library.SparseConvTensor, features, indices, [RESOLUTION] * 3, 1)
        mapped = layer(fresh()).replace_feature(features) if workload == "cached_pairs" else None

        def step() -> Sequence[Tensor]:
            result = layer(fresh() if mapped is None else mapped).features
            return result, *torch.autograd.grad(result, (features, layer.weight), upstream)

        return step

    def check(peer: str, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
        for found, expected in zip(ours, (*theirs[:2], theirs[2].movedim(0, -1)), strict=True):
            assert_alike(found, expected, 1e-2)

    layer, peers = layer_of(sparse), {}
    if device == "cuda" and (spconv := installed("spconv_triton.pytorch")):
        their_layer = layer_of(spconv)
        layer.load_state_dict(their_layer.state_dict())
        peers["spconv-triton"] = step_of(spconv, their_layer)
    return Contest(step_of(sparse, layer), peers, check)


TASKS = {task.__name__: task for task in (grid_sample, submanifold)}
