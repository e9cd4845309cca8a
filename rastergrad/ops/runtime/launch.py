"""Declares and launches Triton kernels, with little Python on the way."""

import inspect
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl

from rastergrad.ops.runtime.registration import shapes_only
from rastergrad.ops.runtime.tape import STREAM, recording

# For annotations: a tensor on the host, or None; its address inside the kernel.
Pointer = tl.tensor


class _Constants(SimpleNamespace):
    """A named tuple of constants, in the form whose fields Triton 3.6 takes for constexprs."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(repr(self))


def _for_compiler(constant: Any) -> Any:
    if not hasattr(constant, "_fields"):
        return constant
    return _Constants(**{name: tl.constexpr(value) for name, value in constant._asdict().items()})


class Kernel:
    """A kernel whose parameters are `Pointer`s, then typed scalars, then `tl.constexpr`s.

    Scalars are never specialised on, so a new size compiles nothing.
    """

    def __init__(self, function: Callable[..., None], exact: bool) -> None:
        kinds = {name: p.annotation for name, p in inspect.signature(function).parameters.items()}
        scalars = [name for name, kind in kinds.items() if isinstance(kind, tl.dtype)]
        self.absent: list[Any] = [None for kind in kinds.values() if kind is Pointer]
        # A compiled kernel takes an argument for each constexpr, and ignores it.
        self.placeholders = [None for kind in kinds.values() if kind is tl.constexpr]
        self.jitted = triton.jit(function, do_not_specialize=scalars)
        # `debug` keeps `tl.device_assert`; the overflow checks that come with it are too slow.
        self.options = {"debug": True, "sanitize_overflow": False, "enable_fp_fusion": not exact}
        self.compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, programs: int, *arguments: Any, **constants: Any) -> None:
        """Run on a 1D grid. `constants` holds the constexprs, and may hold `num_warps`."""
        if shapes_only.active or programs == 0:
            return
        addresses, dtypes, low_bits = self.absent.copy(), self.absent.copy(), 0
        for position in range(len(addresses)):
            if (tensor := arguments[position]) is not None:
                addresses[position] = address = tensor.data_ptr()
                dtypes[position], some = tensor.dtype, tensor
                low_bits |= address
        device = some.get_device()
        if device >= 0 and device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                self(programs, *arguments, **constants)
            compiled = None
        elif device < 0 or low_bits % 16:
            self.launch_generic(programs, arguments, constants)
            compiled = None
        # With aligned tensors, this is all that Triton compiles a kernel for.
        elif compiled := self.compiled.get(variant := (device, *dtypes, *constants.items())):
            stream = torch._C._cuda_getCurrentRawStream(device)
            values = *addresses, *arguments[len(addresses) :]
            compiled.run(*self.launcher_arguments(compiled, programs, stream, values))
        else:
            compiled = self.compiled[variant] = self.launch_generic(programs, arguments, constants)
        if (recorder := recording.recorder) is not None:
            if compiled is None:
                recorder.give_up()
            else:
                values = self.launcher_arguments(compiled, programs, STREAM, arguments)
                recorder.note_launch(compiled.run, values)

    def launcher_arguments(
        self, compiled: Any, programs: int, stream: object, arguments: tuple[Any, ...]
    ) -> tuple[Any, ...]:
        grid, no_hooks = (programs, 1, 1), (None, None, None)
        handles = stream, compiled.function, compiled.packed_metadata
        return *grid, *handles, *no_hooks, *arguments, *self.placeholders

    def launch_generic(
        self, programs: int, arguments: tuple[Any, ...], constants: dict[str, Any]
    ) -> Any:
        """Triton's own route, which compiles if it must, or interprets. It costs twice the time."""
        if not triton.knobs.runtime.interpret:
            constants = {name: _for_compiler(value) for name, value in constants.items()}
        return self.jitted[(programs,)](*arguments, **constants, **self.options)


def kernel(function: Callable[..., None]) -> Kernel:
    return Kernel(function, exact=False)


def exact_kernel(function: Callable[..., None]) -> Kernel:
    """A kernel that rounds every product, as PyTorch does: it has no fused multiply-add."""
    return Kernel(function, exact=True)


@cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def register_limit(count: int) -> dict[str, int]:
    """A launch option that trades registers for warps in flight. Only NVIDIA's back end has it."""
    return {} if torch.version.hip else {"maxnreg": count}


def blocks(count: int, block: int) -> int:
    """How many blocks of `block` items hold `count` items."""
    return -(-count // block)


def power_of_two(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << max(int(count) - 1, 0).bit_length()


def batch_stride(tensor: torch.Tensor | None) -> int:
    """Rows from one view to the next in `tensor` [B, N, ...]; 0 where a batch of 1 is shared."""
    shape = (1, 0) if tensor is None else tensor.shape
    return 0 if shape[0] == 1 else shape[1]


def empty_if(needed: bool, like: torch.Tensor | None) -> torch.Tensor | None:
    """Room for the gradient of `like`, if it is needed."""
    return like.new_empty(like.shape) if needed and like is not None else None
