"""The sparse tensor: features at the occupied sites of a batch of grids."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from rastergrad.ops import checks
from rastergrad.ops.sparse.neighbours import NeighbourMap
from rastergrad.ops.sparse.sites import Sites, checked_sites


class SparseConvTensor:
    """A row of `features` for each row of `indices`: a batch number, then a cell's coordinates.

    The sites are checked here, once, and must not be changed in place afterwards. A tensor shares
    its neighbour maps with those that layers and `replace_feature` derive from it.
    """

    sites: Sites
    features: Tensor  # [M, C]
    indice_dict: dict[Hashable, NeighbourMap]  # the maps of earlier layers, by `indice_key`
    known_maps: dict[Hashable, NeighbourMap]  # every map built so far, by sites and window

    def __init__(
        self, features: Tensor, indices: Tensor, spatial_shape: Sequence[int], batch_size: int
    ) -> None:
        """`features` are [M, C], and `indices` [M, 1 + n] are int32 or int64."""
        self._fill(features, checked_sites("SparseConvTensor", indices, spatial_shape, batch_size))

    @classmethod
    def on_sites(
        cls, features: Tensor, sites: Sites, parent: "SparseConvTensor | None" = None
    ) -> "SparseConvTensor":
        """Features on sites that are known to be valid, with the maps of `parent`."""
        tensor = object.__new__(cls)
        tensor._fill(features, sites)
        if parent is not None:
            tensor.indice_dict, tensor.known_maps = dict(parent.indice_dict), parent.known_maps
        return tensor

    def _fill(self, features: Tensor, sites: Sites) -> None:
        checks.floating("SparseConvTensor", "features", features, (len(sites), "C"))
        if features.device != sites.indices.device:
            raise ValueError(
                "SparseConvTensor: features and indices must be on one device, "
                f"got {features.device} and {sites.indices.device}"
            )
        self.features, self.sites, self.indice_dict, self.known_maps = features, sites, {}, {}

    @property
    def indices(self) -> Tensor:  # [M, 1 + n] int32
        return self.sites.indices

    @property
    def spatial_shape(self) -> list[int]:
        return list(self.sites.spatial_shape)

    @property
    def batch_size(self) -> int:
        return self.sites.batch_size

    def replace_feature(self, features: Tensor) -> "SparseConvTensor":
        """Other features [M, C'] on the same sites."""
        return self.on_sites(features, self.sites, self)

    def dense(self, channels_first: bool = True) -> Tensor:
        """[B, C, *spatial_shape], or with the channels last; 0 at the empty cells."""
        shape = [self.batch_size, *self.spatial_shape]
        shape.insert(1 if channels_first else len(shape), self.features.shape[1])
        dense = self.features.new_zeros(shape)
        rows = dense.movedim(1, -1) if channels_first else dense
        rows.index_put_(tuple(self.indices.long().T), self.features)
        return dense

    @classmethod
    def from_dense(cls, dense: Tensor) -> "SparseConvTensor":
        """The cells of `dense` [B, *spatial_shape, C] at which some channel is not 0."""
        occupied = torch.any(dense != 0, -1)
        return cls(dense[occupied], occupied.nonzero(), dense.shape[1:-1], dense.shape[0])

    def require_sites(self, where: str, expected: Sites, owner: str) -> None:
        if not self.sites.same_as(expected):
            raise ValueError(
                f"{where}: {owner} was built for other sites: {expected}, got {self.sites}"
            )

    def __add__(self, other: "SparseConvTensor") -> "SparseConvTensor":
        other.require_sites("SparseConvTensor", self.sites, "the first term of the sum")
        return self.replace_feature(self.features + other.features)

    def __repr__(self) -> str:
        return f"SparseConvTensor({self.sites}, {self.features.shape[1]} channels)"
