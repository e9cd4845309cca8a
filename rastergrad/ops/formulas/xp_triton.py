"""The vocabulary of formulas, in Triton. See `xp`."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


def __getattr__(name: str) -> Any:
    # Looked up late, because Triton's interpreter replaces these functions while it runs.
    return getattr(tl, name)


@triton.constexpr_function
def has_ptx() -> bool:
    """Whether kernels are compiled for NVIDIA's GPUs."""
    return not (torch.version.hip or triton.knobs.runtime.interpret)


@triton.jit
def log2(value: tl.tensor) -> tl.tensor:
    """One instruction where `tl.log2` takes twenty, and within 2⁻²² of it near 1."""
    if has_ptx():
        return libdevice.fast_log2f(value)
    else:
        return tl.log2(value)


@triton.jit
def clamp(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def ones_like(value: tl.tensor) -> tl.tensor:
    return tl.full(value.shape, 1, value.dtype)


@triton.jit
def reciprocal(value: tl.tensor) -> tl.tensor:
    return tl.div_rn(ones_like(value), value)


@triton.jit
def divide(value: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    return tl.div_rn(value, divisor)


@triton.jit
def quotient(value: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Two instructions, where a division takes six."""
    if has_ptx():
        return libdevice.fast_dividef(value, divisor)
    else:
        return value / divisor


@triton.jit
def to_int(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32)


@triton.jit
def to_float(value: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.cast(value, like.dtype)


@triton.jit
def with_gradient_of(value: tl.tensor, surrogate: tl.tensor) -> tl.tensor:
    return value
