"""The occupied sites of a batch of grids, and their 64-bit keys."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rastergrad.ops import checks

# Keys keep their sign with room to add an offset, and rows and coordinates are int32.
MAX_CELLS = 2**62
MAX_INDEX = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Sites:
    """Distinct cells of `batch_size` grids. `checked_sites` builds them from a user's indices."""

    indices: Tensor  # [M, 1 + n] int32: the batch, then a coordinate for each axis
    spatial_shape: tuple[int, ...]
    batch_size: int
    order: Tensor  # [M] int32: the rows, sorted by batch and then by coordinates

    def __len__(self) -> int:
        return self.indices.shape[0]

    def same_as(self, other: "Sites") -> bool:
        """The same cells in the same order. Comparing two objects waits for the device."""
        return self is other or (
            (self.spatial_shape, self.batch_size) == (other.spatial_shape, other.batch_size)
            and self.indices.device == other.indices.device
            and torch.equal(self.indices, other.indices)
        )

    def __repr__(self) -> str:
        return f"{len(self)} sites in {[self.batch_size, *self.spatial_shape]}"


def checked_sites(
    where: str, indices: Tensor, spatial_shape: Sequence[int], batch_size: int
) -> Sites:
    """Refuses repeated and out-of-range sites, which takes one read from the device."""
    try:
        extents = tuple(map(operator.index, (batch_size, *spatial_shape)))
    except TypeError:
        raise ValueError(
            f"{where}: batch_size and spatial_shape must be integers, "
            f"got {batch_size!r} and {spatial_shape!r}"
        ) from None
    check_extents(where, extents)
    checks.integer(where, "indices", indices, ("M", len(extents)))
    if len(indices) > MAX_INDEX:
        raise ValueError(f"{where}: indices may have {MAX_INDEX} rows, got {len(indices)}")
    outside = ((indices < 0) | (indices >= indices.new_tensor(extents))).any(1)
    keys, order = keys_of(indices, extents).sort()
    repeated = keys[1:] == keys[:-1]
    any_outside, any_repeated = torch.stack([outside.any(), repeated.any()]).tolist()
    if any_outside:
        site = indices[outside][0].tolist()
        raise ValueError(f"{where}: indices must lie within {list(extents)}, got {site}")
    if any_repeated:
        site = indices[order[1:][repeated][0]].tolist()
        raise ValueError(f"{where}: indices must be distinct, got {site} more than once")
    return Sites(indices.int(), extents[1:], extents[0], order.int())


def check_extents(where: str, extents: Sequence[int]) -> None:
    """`extents` are the batch size and the sides of a grid whose cells can be numbered."""
    if len(extents) < 2 or not all(1 <= side <= MAX_INDEX for side in extents):
        raise ValueError(
            f"{where}: the batch size and each side must be 1 to {MAX_INDEX}, got {list(extents)}"
        )
    if math.prod(extents) > MAX_CELLS:
        raise ValueError(f"{where}: the grids may have 2⁶² cells in all, got {list(extents)}")


def keys_of(indices: Tensor, extents: Sequence[int]) -> Tensor:  # [..., 1 + n] -> [...] int64
    """Each site's place in a dense array of shape `extents`."""
    keys = indices[..., 0].long()
    for axis in range(1, len(extents)):
        keys = torch.add(indices[..., axis], keys, alpha=extents[axis])
    return keys


def sites_from_keys(keys: Tensor, extents: Sequence[int]) -> tuple[Sites, Tensor]:
    """The distinct sites among `keys`, sorted, and each key's row among them."""
    keys, rows = keys.unique(return_inverse=True)
    columns = []
    for side in reversed(extents):
        columns.append((keys % side).int())
        keys = keys // side
    order = torch.arange(len(keys), dtype=torch.int32, device=keys.device)
    return Sites(torch.stack(columns[::-1], 1), tuple(extents[1:]), extents[0], order), rows
