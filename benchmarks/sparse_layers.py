"""Time sparse layers on a LiDAR scan: python -m benchmarks.sparse_layers SCAN.ply"""

import argparse
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import rastergrad
from benchmarks.contest import milliseconds, random_like
from rastergrad import sparse

VOXEL_SIZE = 0.0625


def layer_times(voxels: sparse.SparseConvTensor, channels: int, device: str) -> dict[str, float]:
    """Forward and backward through layers with 3³ kernels, in float16 on a GPU."""
    dtype, sizes = torch.float16 if device == "cuda" else torch.float32, (channels, channels, 3)
    submanifold = sparse.SubMConv3d(*sizes, bias=False).to(device, dtype)
    strided = sparse.SparseConv3d(*sizes, 2, 1, bias=False, indice_key="down").to(device, dtype)
    inverse = sparse.SparseInverseConv3d(*sizes, "down", bias=False).to(device, dtype)
    features = random_like(len(voxels.indices), channels, device=device).to(dtype).requires_grad_()
    fine = voxels.replace_feature(features)

    def step(layer: nn.Module, input: sparse.SparseConvTensor) -> tuple[Tensor, ...]:
        result = layer(input).features
        return torch.autograd.grad(result, (input.features, layer.weight), result.detach())

    def step_on_new_sites(layer: nn.Module) -> tuple[Tensor, ...]:
        return step(layer, sparse.SparseConvTensor(features, fine.indices, fine.spatial_shape, 1))

    steps = {
        "submanifold": partial(step, submanifold, fine),
        "with its map": partial(step_on_new_sites, submanifold),
        "strided": partial(step, strided, fine),
        "with its maps": partial(step_on_new_sites, strided),
        "inverse": partial(step, inverse, strided(fine)),
    }
    return {name: milliseconds(step, device) for name, step in steps.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", type=Path)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.autograd.set_multithreading_enabled(False)
    positions = rastergrad.load_points(args.scan).positions.to(args.device)
    voxels = sparse.voxelize(positions, positions, VOXEL_SIZE).voxels
    print(voxels.sites)
    for channels in 16, 256:
        times = layer_times(voxels, channels, args.device)
        print(f"{channels} channels:", ", ".join(f"{k} {ms:.2f} ms" for k, ms in times.items()))


if __name__ == "__main__":
    main()
