"""How the scene's modules hold the tensors that they are given."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rastergrad.ops.runtime.schedules import is_transformed


def as_floats(values: Tensor | Sequence[float] | float) -> Tensor:
    return values if isinstance(values, Tensor) else torch.tensor(values, dtype=torch.float32)


def hold(module: nn.Module, name: str, tensor: Tensor | None, *, trainable: bool) -> None:
    """Store `tensor` as a parameter that shares its memory, as `nn.Parameter` does.

    A tensor that already takes part in autograd, such as a network's output, is stored as it is,
    so that gradients keep flowing to it. So is any under `torch.func` or forward-mode autograd.
    """
    if hasattr(module, name):
        delattr(module, name)
    if tensor is None or isinstance(tensor, nn.Parameter):
        module.register_parameter(name, tensor)
    elif tensor.requires_grad or is_transformed():
        module.register_buffer(name, tensor)
    else:
        module.register_parameter(name, nn.Parameter(tensor.contiguous(), trainable))


class Holder(nn.Module):
    """A module whose parameters take any tensor, as in `mesh.vertices = rest + offsets`."""

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and name in self.__dict__.get("_parameters", ()):
            old = self._parameters[name]
            hold(self, name, value, trainable=old is not None and old.requires_grad)
        else:
            super().__setattr__(name, value)
