"""Sparse convolutional layers, under the names that spconv and mmcv give them."""

from rastergrad.ops import SparseConvTensor, Voxelization, voxelize
from rastergrad.sparse.checkpoints import load_weights
from rastergrad.sparse.layers import (
    SparseConv2d,
    SparseConv3d,
    SparseConv4d,
    SparseConvTranspose2d,
    SparseConvTranspose3d,
    SparseConvTranspose4d,
    SparseInverseConv2d,
    SparseInverseConv3d,
    SparseInverseConv4d,
    SparseModule,
    SparseSequential,
    SubMConv2d,
    SubMConv3d,
    SubMConv4d,
)

__all__ = [
    "SparseConv2d",
    "SparseConv3d",
    "SparseConv4d",
    "SparseConvTensor",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvTranspose4d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseInverseConv4d",
    "SparseModule",
    "SparseSequential",
    "SubMConv2d",
    "SubMConv3d",
    "SubMConv4d",
    "Voxelization",
    "load_weights",
    "voxelize",
]
