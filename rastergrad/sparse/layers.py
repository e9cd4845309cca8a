"""The convolutional layers, and a container that mixes them with dense ones."""

import math
from collections.abc import Hashable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from rastergrad import ops
from rastergrad.ops import NeighbourMap, SparseConvTensor
from rastergrad.ops.sparse.neighbours import Kind, Sizes, checked_window, map_for
from rastergrad.sparse.layouts import converted, stored_shape


class SparseModule(nn.Module):
    """A module that `SparseSequential` calls on the sparse tensor, and not on its features."""


class SparseSequential(nn.Sequential, SparseModule):
    """Modules in turn. Dense ones, such as `ReLU` and `BatchNorm1d`, get the features [M, C]."""

    def __init__(self, *modules: Any, **named: nn.Module) -> None:
        super().__init__(*modules)
        for name, module in named.items():
            self.add_module(name, module)

    def forward(self, input: Any) -> Any:
        for module in self:
            if isinstance(input, SparseConvTensor) and not isinstance(module, SparseModule):
                input = input.replace_feature(module(input.features))
            else:
                input = module(input)
        return input


class SparseConvolution(SparseModule):
    """What all the layers share. `weight` is [*kernel_size, Ci, Co], as in mmcv.

    Layers with the same sites and geometry share one neighbour map. `indice_key` names that map,
    for an inverse layer to find. Under autocast a layer computes in half precision.
    """

    axes: ClassVar[int]
    kind: ClassVar[Kind] = "regular"
    # Marks our own checkpoints: other libraries leave the version at 1.
    _version = 2

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Hashable | None = None,
        *,
        output_padding: Sizes = 0,
    ) -> None:
        super().__init__()
        where, sizes = type(self).__name__, (kernel_size, stride, padding, dilation, output_padding)
        if groups != 1:
            raise ValueError(f"{where}: groups must be 1, got {groups}")
        if min(in_channels, out_channels) < 1:
            raise ValueError(
                f"{where}: channels must be positive, got {in_channels} and {out_channels}"
            )
        self.window = checked_window(where, self.axes, self.kind, *sizes)
        self.in_channels, self.out_channels, self.indice_key = in_channels, out_channels, indice_key
        self.weight = nn.Parameter(torch.empty(*self.window.kernel_size, in_channels, out_channels))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As PyTorch's dense convolutions start."""
        bound = math.prod(self.weight.shape[:-1]) ** -0.5
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        where = type(self).__name__
        if not isinstance(input, SparseConvTensor):
            raise ValueError(
                f"{where}: input must be a SparseConvTensor, got {type(input).__name__}"
            )
        if (len(input.spatial_shape), input.features.shape[1]) != (self.axes, self.in_channels):
            raise ValueError(
                f"{where}: input must have {self.axes} axes and {self.in_channels} channels, "
                f"got {input}"
            )
        device = input.features.device.type
        half = torch.is_autocast_enabled(device) and input.features.dtype != torch.float64
        dtype = torch.get_autocast_dtype(device) if half else input.features.dtype
        # A tensor of our own, so that the caller's does not learn this layer's key.
        input = input.replace_feature(input.features.to(dtype))
        return ops.sparse_conv(input, self._neighbours(where, input), self.weight, self.bias)

    def _neighbours(self, where: str, input: SparseConvTensor) -> NeighbourMap:
        if (named := input.indice_dict.get(self.indice_key)) is not None:
            owner = f"indice_key {self.indice_key!r}"
            input.require_sites(where, named.inputs, owner)
            if named.window != self.window:
                raise ValueError(
                    f"{where}: {owner} was built for {named.window}, got {self.window}"
                )
            return named
        key = input.sites, self.window
        if key not in input.known_maps:
            with torch.inference_mode(False):  # the map may serve a training step later
                input.known_maps[key] = map_for(where, *key)
        if self.indice_key is not None:
            input.indice_dict[self.indice_key] = input.known_maps[key]
        return input.known_maps[key]

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        """Take spconv's layout too, where the shape tells it from ours and mmcv's."""
        key, shape = f"{prefix}weight", self.weight.shape
        foreign = key in state_dict and metadata.get("version") != self._version
        if foreign and state_dict[key].shape == stored_shape("spconv", shape):
            if state_dict[key].shape == shape and shape.numel() > 1:
                raise ValueError(
                    f"load_state_dict: {key} of shape {list(shape)} may be mmcv's or spconv's; "
                    "say which with rastergrad.sparse.load_weights"
                )
            state_dict[key] = converted("spconv", state_dict[key], self.window.stride)
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)

    def extra_repr(self) -> str:
        sizes = [f"{name}={size}" for name, size in self.window._asdict().items() if name != "kind"]
        key = f"indice_key={self.indice_key!r}"
        return ", ".join([f"{self.in_channels}, {self.out_channels}", *sizes, key])


class SubMConvolution(SparseConvolution):
    """Keeps the input's sites, and centres the kernel on each."""

    kind = "submanifold"


class SparseTransposedConvolution(SparseConvolution):
    """Spreads each site over its kernel, in a grid that `stride` enlarges."""

    kind = "transposed"


class SparseInverseConvolution(SparseConvolution):
    """Returns to the input sites of the earlier layer with this `indice_key` and kernel size."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        indice_key: Hashable,
        bias: bool = True,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, bias=bias, indice_key=indice_key)

    def _neighbours(self, where: str, input: SparseConvTensor) -> NeighbourMap:
        owner = f"indice_key {self.indice_key!r}"
        if (paired := input.indice_dict.get(self.indice_key)) is None:
            raise ValueError(f"{where}: {owner} must be one of {list(input.indice_dict)}")
        input.require_sites(where, paired.outputs, owner)
        if paired.window.kernel_size != self.window.kernel_size:
            raise ValueError(
                f"{where}: {owner} has kernel_size {paired.window.kernel_size}, "
                f"got {self.window.kernel_size}"
            )
        return paired.inverse()


class SparseConv2d(SparseConvolution):
    axes = 2


class SparseConv3d(SparseConvolution):
    axes = 3


class SparseConv4d(SparseConvolution):
    axes = 4


class SubMConv2d(SubMConvolution):
    axes = 2


class SubMConv3d(SubMConvolution):
    axes = 3


class SubMConv4d(SubMConvolution):
    axes = 4


class SparseConvTranspose2d(SparseTransposedConvolution):
    axes = 2


class SparseConvTranspose3d(SparseTransposedConvolution):
    axes = 3


class SparseConvTranspose4d(SparseTransposedConvolution):
    axes = 4


class SparseInverseConv2d(SparseInverseConvolution):
    axes = 2


class SparseInverseConv3d(SparseInverseConvolution):
    axes = 3


class SparseInverseConv4d(SparseInverseConvolution):
    axes = 4
