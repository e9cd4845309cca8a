"""Loads a checkpoint whose origin is known."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from rastergrad.ops import checks
from rastergrad.sparse.layers import SparseConvolution
from rastergrad.sparse.layouts import Source, converted, stored_shape


def load_weights(
    model: nn.Module, state_dict: Mapping[str, Tensor], source: Source, *, strict: bool = True
) -> Any:
    """`model.load_state_dict` for weights whose shapes do not tell which library stored them.

    "mmcv" also serves spconv 1, "spconv" is 2.2 and later, and "spconv-native" is the native
    algorithm of 2.0 and 2.1.
    """
    checks.choice("load_weights", "source", source, Source)
    state: Any = OrderedDict(state_dict)
    state._metadata = dict(getattr(state_dict, "_metadata", {}))
    for name, layer in model.named_modules(remove_duplicate=False):
        key = f"{name}.weight".removeprefix(".")
        if isinstance(layer, SparseConvolution) and key in state:
            checks.shape("load_weights", key, state[key], stored_shape(source, layer.weight.shape))
            state[key] = converted(source, state[key], layer.window.stride)
            state._metadata[name] = {"version": layer._version}
    return model.load_state_dict(state, strict)
