"""The vocabulary of formulas, in PyTorch. `xp_triton` is the same vocabulary in Triton."""

import torch
from torch import Tensor, abs, ceil, cos, exp2, floor, log2, ones_like, sin, sqrt, where, zeros_like
from torch.autograd.forward_ad import unpack_dual

__all__ = [
    "Bound",
    "abs",
    "ceil",
    "clamp",
    "cos",
    "divide",
    "exp2",
    "floor",
    "log2",
    "maximum",
    "minimum",
    "ones_like",
    "quotient",
    "reciprocal",
    "sin",
    "sqrt",
    "to_float",
    "to_int",
    "where",
    "with_gradient_of",
    "zeros_like",
]


Bound = Tensor | float


def _has_derivative(value: Tensor) -> bool:
    return value.requires_grad or unpack_dual(value).tangent is not None


def _differentiated(value: Tensor, bound: Bound) -> bool:
    """`Tensor.clamp` is quicker, but its gradient at a tie differs between PyTorch's releases."""
    return _has_derivative(value) or (isinstance(bound, Tensor) and _has_derivative(bound))


def minimum(value: Tensor, bound: Bound) -> Tensor:
    """The lesser. At a tie the gradient goes to `value`."""
    if _differentiated(value, bound):
        return where(value > bound, bound, value)
    return value.clamp(max=bound)


def maximum(value: Tensor, bound: Bound) -> Tensor:
    """The greater. At a tie the gradient goes to `value`."""
    if _differentiated(value, bound):
        return where(value < bound, bound, value)
    return value.clamp(min=bound)


def clamp(value: Tensor, low: Bound, high: Bound) -> Tensor:
    return minimum(maximum(value, low), high)


def reciprocal(value: Tensor) -> Tensor:
    """Correctly rounded, so that both schedules get the same bits."""
    return value.reciprocal()


def divide(value: Tensor, divisor: Tensor) -> Tensor:
    """Correctly rounded too, so that a value over itself is 1."""
    return value / divisor


def quotient(value: Bound, divisor: Tensor) -> Tensor:
    """For inner loops: quick, and within 2 ulp if the divisor's size is from 2⁻¹²⁶ to 2¹²⁶."""
    return value / divisor


def to_int(value: Tensor) -> Tensor:
    return value.to(torch.int32)


def to_float(value: Bound, like: Tensor) -> Tensor:
    return torch.as_tensor(value, dtype=like.dtype, device=like.device)


def with_gradient_of(value: Tensor, surrogate: Tensor) -> Tensor:
    """Exactly `value`, but differentiated as `surrogate`."""
    if not _has_derivative(surrogate):
        return value
    return value.detach() + (surrogate - surrogate.detach())
