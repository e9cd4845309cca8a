"""`torch.vmap` over code whose shapes depend on its data, as a loop over the batch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Sequence[Any]]  # from tensors and Nones to the same


def is_batched(tensor: Tensor) -> bool:
    return all_slices(tensor).dim() > tensor.dim()


def all_slices(tensor: Tensor) -> Tensor:
    """The values that `tensor` has anywhere in the batches of `vmap`, for the host to look at."""
    return torch.func.debug_unwrap(tensor)


def slice_by_slice(function: Function, *inputs: Tensor | None) -> Sequence[Any]:
    """`function(*inputs)`, called on each slice of a batch, and differentiated so too."""
    if any(tensor is not None and is_batched(tensor) for tensor in inputs):
        return _Looped.apply(function, *inputs)  # type: ignore[no-any-return]
    return function(*inputs)


class _Looped(torch.autograd.Function):
    @staticmethod
    def forward(function: Function, *inputs: Tensor | None) -> Any:
        return tuple(function(*inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        (ctx.function, *tensors), ctx.output_count = inputs, len(output)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def vmap(info: Any, in_dims: Any, function: Function, *inputs: Any) -> tuple[Any, Any]:
        calls = [
            [
                t if dim is None else t.select(dim, i)
                for t, dim in zip(inputs, in_dims[1:], strict=True)
            ]
            for i in range(info.batch_size)
        ]
        results = zip(*(slice_by_slice(function, *call) for call in calls), strict=True)
        outputs = tuple(None if each[0] is None else torch.stack(each) for each in results)
        return outputs, tuple(None if each is None else 0 for each in outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        vjp = partial(_vjp, ctx.function, ctx.needs_input_grad[1:])
        return None, *slice_by_slice(vjp, *ctx.saved_tensors, *grads)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        jvp = partial(_jvp, ctx.function, ctx.output_count)
        return tuple(slice_by_slice(jvp, *ctx.saved_tensors, *tangents))


def _of_some(
    function: Function, inputs: Sequence[Any], some: dict[int, Tensor]
) -> dict[int, Tensor]:
    """The floating outputs by position, with `some` of the inputs replaced."""
    outputs = function(*(some.get(position, tensor) for position, tensor in enumerate(inputs)))
    return {i: t for i, t in enumerate(outputs) if t is not None and t.is_floating_point()}


def _vjp(function: Function, needed: Sequence[bool], *tensors: Any) -> list[Tensor | None]:
    inputs, grads = tensors[: len(needed)], tensors[len(needed) :]
    wanted = {position: inputs[position] for position, need in enumerate(needed) if need}
    outputs, pull_back, *_ = torch.func.vjp(partial(_of_some, function, inputs), wanted)
    (found,) = pull_back(
        {i: torch.zeros_like(t) if grads[i] is None else grads[i] for i, t in outputs.items()}
    )
    return [found.get(position) for position in range(len(inputs))]


def _jvp(function: Function, output_count: int, *tensors: Any) -> list[Tensor | None]:
    count = len(tensors) // 2
    inputs, tangents = (
        tensors[:count],
        {i: t for i, t in enumerate(tensors[count:]) if t is not None},
    )
    moving = {position: inputs[position].clone() for position in tangents}
    found = torch.func.jvp(partial(_of_some, function, inputs), (moving,), (tangents,))[1]
    return [found.get(position) for position in range(output_count)]
