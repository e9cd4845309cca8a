"""How other libraries store a sparse convolution's weight."""

import math
from collections.abc import Sequence
from typing import Literal

from torch import Tensor

Source = Literal["rastergrad", "mmcv", "spconv", "spconv-native"]


def stored_shape(source: Source, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape that `source` gives a weight whose shape here is [*kernel_size, Ci, Co]."""
    *kernel_size, inputs, outputs = shape
    if source == "spconv":
        return outputs, *kernel_size, inputs
    if source == "spconv-native":
        return *kernel_size, outputs, inputs
    return tuple(shape)


def converted(source: Source, weight: Tensor, stride: Sequence[int]) -> Tensor:
    """A weight of `source` as [*kernel_size, Ci, Co]."""
    if source == "spconv":
        moved = weight.movedim(0, -1)
        # spconv reads a pointwise layer's weight as [Ci, Co], whatever its shape says.
        pointwise = math.prod((*moved.shape[:-2], *stride)) == 1
        return weight.reshape(moved.shape) if pointwise else moved
    return weight.mT if source == "spconv-native" else weight
