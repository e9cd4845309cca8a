"""From a point cloud to sparse voxels, and back."""

import itertools
import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from rastergrad.ops import checks
from rastergrad.ops.portable.rows import add_rows, take
from rastergrad.ops.sparse.sites import check_extents, keys_of, sites_from_keys
from rastergrad.ops.sparse.tensor import SparseConvTensor

Spread = Literal["nearest", "linear"]


class Voxelization(NamedTuple):
    """Voxels, and each point's place among them. Cell i spans i to i + 1 sizes from `origin`."""

    voxels: SparseConvTensor
    origin: Tensor  # [n]
    rows: Tensor  # [P, K] int64: the voxels that each point touches
    weights: Tensor  # [P, K], which sum to 1

    def to_points(self, voxels: SparseConvTensor) -> Tensor:
        """Features on the same sites, such as a network's output, read at the points: [P, C]."""
        voxels.require_sites("to_points", self.voxels.sites, "the voxelization")
        features = voxels.features
        values = take(features, self.rows.flatten()).view(*self.rows.shape, features.shape[1])
        return (values * self.weights[..., None]).sum(1).to(features.dtype)


def voxelize(
    positions: Tensor,
    features: Tensor,
    voxel_size: float,
    *,
    batch: Tensor | None = None,
    mode: Spread = "nearest",
) -> Voxelization:
    """Each voxel that a point touches, with the weighted mean of the points' features.

    `positions` are [P, n], `features` [P, C], and `batch` [P] is each point's cloud. A point
    touches the voxel that it lies in or, in "linear" mode, the 2ⁿ with centres around it. Voxels
    are aligned to multiples of `voxel_size`, and the grid just holds them, with its axes in the
    order of the positions'. Differentiable in `features` and, in "linear" mode, `positions`.
    """
    where = "voxelize"
    positions = checks.geometry(where, "positions", positions, ("P", 2), ("P", 3), ("P", 4))
    count = len(positions)
    checks.floating(where, "features", features, (count, "C"))
    checks.choice(where, "mode", mode, Spread)
    if not 0 < voxel_size < math.inf:
        raise ValueError(f"{where}: voxel_size must be positive and finite, got {voxel_size}")
    if batch is None:
        batch = positions.new_zeros(count, dtype=torch.int64)
    checks.integer(where, "batch", batch, (count,))

    cells, weights = _touched_cells(positions / voxel_size, mode)
    corners, clouds = (
        t.flatten(0, 1) if count else t.new_zeros(1, t.shape[2])
        for t in (cells, batch[:, None, None])
    )
    (low, high), (first_cloud, last_cloud) = (
        torch.stack(t.aminmax(dim=0)).tolist() for t in (corners, clouds)
    )
    if not all(map(math.isfinite, low + high)):
        raise ValueError(f"{where}: positions must be finite, got from {low} to {high}")
    if first_cloud[0] < 0:
        raise ValueError(f"{where}: batch must be at least 0, got {first_cloud[0]}")
    extents = [
        int(last - first) + 1 for first, last in zip([0, *low], last_cloud + high, strict=True)
    ]
    check_extents(where, extents)
    cells = cells.long() - cells.new_tensor(low).long()
    cells = torch.cat([batch[:, None, None].expand(-1, cells.shape[1], 1), cells], 2)
    sites, rows = sites_from_keys(keys_of(cells, extents), extents)

    def summed(values: Tensor) -> Tensor:  # [P, K, C] -> [M, C]
        zeros = values.new_zeros(len(sites), values.shape[2])
        return add_rows(zeros, rows.flatten(), values.flatten(0, 1))

    mass = summed(weights[..., None])
    means = summed(weights[..., None] * features[:, None]) / mass.where(mass > 0, 1)
    voxels = SparseConvTensor.on_sites(means.to(features.dtype), sites)
    return Voxelization(voxels, positions.new_tensor(low) * voxel_size, rows, weights)


def _touched_cells(scaled: Tensor, mode: Spread) -> tuple[Tensor, Tensor]:  # [P, K, n], [P, K]
    if mode == "nearest":
        return scaled.detach().floor()[:, None], scaled.new_ones(len(scaled), 1)
    steps = scaled.new_tensor(list(itertools.product((0, 1), repeat=scaled.shape[1])))
    centred = scaled[:, None] - 0.5
    first = centred.detach().floor()
    fraction = centred - first
    return first + steps, fraction.where(steps == 1, 1 - fraction).prod(2)
