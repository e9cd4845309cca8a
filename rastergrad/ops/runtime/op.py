"""The one way to define an op: a portable function, and a module of kernels that does the same."""

import importlib
import importlib.util
import subprocess
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from rastergrad.ops.runtime import registration
from rastergrad.ops.runtime.schedules import is_transformed, schedule
from rastergrad.ops.runtime.shortcuts import OpCall, quick_apply, shortcut
from rastergrad.ops.runtime.tape import recording

Options = TypeVar("Options", bound=tuple[Any, ...])
Tensors = Sequence[Tensor | None]

_HAS_TRITON = importlib.util.find_spec("triton") is not None


class Op(Generic[Options]):
    """Picks the schedule, and supplies autograd, autocast safety and `torch.compile` support.

    `options` is a named tuple of numbers, strings and such tuples. The inputs are tensors on one
    device; any but the first may be None. The two schedules are:

    - `portable(options, *inputs) -> outputs`, differentiated by autograd, to any order.
    - The module named `kernels`, imported on first use. It has `forward(options, *inputs) ->
      outputs`, and `backward(options, needed, inputs, kept, grads) -> input gradients`, whose
      trailing Nones may be left out. Both get contiguous tensors. `kept` are the outputs at the
      positions `keeps`, and then so many `extras` that `forward` appends for that use alone.
      `grads` has None for each output that the loss did not use.

    If the input at `linear_in` is the only one that needs a gradient, it is not kept alive:
    `backward` gets a stand-in of its shape and dtype. Without `has_backward`, calls that need a
    gradient are portable.
    """

    def __init__(
        self,
        name: str,
        options: type[Options],
        portable: Callable[..., Tensors],
        kernels: str,
        *,
        keeps: tuple[int, ...] = (),
        extras: int = 0,
        linear_in: int | None = None,
        has_backward: bool = True,
    ) -> None:
        self.name, self.portable, self.kernels_name = name, portable, kernels
        self.keeps, self.extras = (*keeps, *range(-extras, 0)), extras
        self.linear_in, self.has_backward = linear_in, has_backward
        registration.unregistered[name] = self, options
        self.run_kernels = shortcut(self._run_kernels)

    def __call__(self, options: Options, *inputs: Tensor | None) -> Sequence[Tensor]:
        """The outputs. One that the options leave out is None."""
        outputs: Sequence[Tensor] = self._dispatch(options, inputs)
        return outputs

    def _dispatch(self, options: Options, inputs: Tensors) -> Any:
        present = [tensor for tensor in inputs if tensor is not None]
        device, in_float64 = present[0].device, False
        for tensor in present:
            if tensor.device != device:
                raise ValueError(
                    f"{self.name}: tensors must be on one device, got {device} and {tensor.device}"
                )
            in_float64 |= tensor.dtype == torch.float64
        chosen = schedule() if self.has_backward or not _differentiated(inputs) else "portable"
        portable = (
            in_float64 or chosen == "portable" or (chosen == "auto" and device.type != "cuda")
        )
        if torch.compiler.is_compiling() and not is_transformed():
            # The kernels' host code states the shapes of the results, in float32.
            if in_float64 or not _HAS_TRITON:
                return torch.compiler.disable(self.run_portable)(options, inputs)
            return registration.call(self.name, portable, options, _contiguous(inputs))
        if portable:
            return self.run_portable(options, inputs)
        return self.run_kernels(options, *_contiguous(inputs))

    def _run_kernels(self, options: Options, *inputs: Tensor | None) -> Any:
        if _differentiated(inputs):
            outputs = _apply(self, options, *inputs)
        else:
            outputs = self.kernels.forward(options, *inputs)
        if recording.recorder is not None:
            recording.recorder.op_calls.append(OpCall(self, options, inputs, outputs))
        return outputs

    @cached_property
    def kernels(self) -> Any:
        try:
            triton = importlib.import_module("triton")
            if torch.cuda.is_available():
                triton.runtime.driver.active.get_current_target()  # builds Triton's C helpers
        except (ImportError, RuntimeError, subprocess.CalledProcessError) as error:
            raise RuntimeError(
                "rastergrad's CUDA kernels need Triton, a C compiler and Python's headers, as "
                "torch.compile does (on Debian: apt install gcc python3-dev). Without them, run "
                f"inside `with rastergrad.ops.use_schedule('portable'):`. Cause: {error}"
            ) from error
        return importlib.import_module(self.kernels_name)

    def run_portable(self, options: Options, inputs: Tensors) -> Tensors:
        assert inputs[0] is not None
        with torch.autocast(inputs[0].device.type, enabled=False):
            return self.portable(options, *inputs)

    def to_keep(
        self, needed: Sequence[bool], inputs: Tensors, outputs: Tensors
    ) -> tuple[Tensors, Any]:
        """The tensors that backward needs, and what it must know of an input that it does not."""
        saved = [*inputs, *(outputs[position] for position in self.keeps)]
        if self.linear_in is None or not needed[self.linear_in] or sum(needed) > 1:
            return saved, None
        linear, saved[self.linear_in] = saved[self.linear_in], None
        assert linear is not None
        return saved, (linear.shape, linear.dtype, linear.device)

    def remember(
        self, ctx: Any, options: Options, needed: Sequence[bool], inputs: Tensors, outputs: Tensors
    ) -> None:
        """Store in an autograd context what `differentiate` needs."""
        ctx.op, ctx.options, ctx.needed = self, options, tuple(needed)
        saved, ctx.stand_in = self.to_keep(needed, inputs, outputs)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)

    def differentiate(self, ctx: Any, grads: Tensors) -> Tensors:
        if torch.is_grad_enabled() or all(grad is None for grad in grads):
            return self.differentiate_portable(ctx, grads)
        return self.run_backward(ctx.options, ctx.needed, *self.recall(ctx), grads)

    def recall(self, ctx: Any) -> tuple[Tensors, Tensors]:
        """The inputs and the kept outputs."""
        saved = list(ctx.saved_tensors)
        if ctx.stand_in is not None:
            assert self.linear_in is not None
            shape, dtype, device = ctx.stand_in
            saved[self.linear_in] = torch.empty_strided(
                shape, [0] * len(shape), dtype=dtype, device=device
            )
        return saved[: len(ctx.needed)], saved[len(ctx.needed) :]

    def run_backward(
        self,
        options: Options,
        needed: Sequence[bool],
        inputs: Tensors,
        kept: Tensors,
        grads: Tensors,
    ) -> Tensors:
        found = self.kernels.backward(options, needed, inputs, kept, _contiguous(grads))
        return *found, *[None] * (len(inputs) - len(found))

    def differentiate_portable(self, ctx: Any, grads: Tensors) -> Tensors:
        """Gradients that can be differentiated again, which the kernels' cannot."""
        inputs = list(self.recall(ctx)[0])
        for position, tensor in enumerate(inputs):
            if tensor is None or not ctx.needed[position]:
                continue
            if ctx.stand_in is None:
                # A node of its own, or paths from one input to another would count twice.
                inputs[position] = tensor.view_as(tensor)
            else:
                inputs[position] = torch.zeros_like(tensor, requires_grad=True)
        return self.portable_gradients(ctx.options, ctx.needed, inputs, grads, True)

    def portable_gradients(
        self, options: Options, needed: Sequence[bool], inputs: Tensors, grads: Tensors, graph: bool
    ) -> Tensors:
        pairs = zip(self.run_portable(options, inputs), grads, strict=False)
        used = [(o, g) for o, g in pairs if o is not None and g is not None and o.requires_grad]
        if not used:
            return [None] * len(inputs)
        outputs, upstream = zip(*used, strict=True)
        wanted = [t for t, need in zip(inputs, needed, strict=True) if need and t is not None]
        found = iter(
            torch.autograd.grad(outputs, wanted, upstream, create_graph=graph, allow_unused=True)
        )
        return [next(found) if need else None for need in needed]


def _differentiated(inputs: Tensors) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)


def _contiguous(tensors: Tensors) -> Tensors:
    return [tensor if tensor is None else tensor.contiguous() for tensor in tensors]


class _KernelFunction(torch.autograd.Function):
    """The eager route. A registered operator would double the cost of a small call."""

    @staticmethod
    def forward(ctx: Any, op: Op[Any], options: Any, *inputs: Tensor | None) -> Any:
        outputs = op.kernels.forward(options, *inputs)
        op.remember(ctx, options, ctx.needs_input_grad[2:], inputs, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, None, *ctx.op.differentiate(ctx, grads)


_apply = quick_apply(_KernelFunction)
