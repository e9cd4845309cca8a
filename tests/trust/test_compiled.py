"""The ops as PyTorch operators, and under `torch.compile`."""

import warnings

import pytest
import torch
from exercises import EXERCISES
from harness import assert_close, outputs_and_gradients
from torch.utils._python_dispatch import TorchDispatchMode
from trust import calls


@pytest.fixture(autouse=True)
def _no_compiled_code():
    torch.compiler.reset()


class OperatorLog(TorchDispatchMode):
    """The last call of each of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "rastergrad":
            self.calls[operator] = arguments
        return operator(*arguments, **options or {})


@pytest.mark.parametrize("name", EXERCISES)
def test_opcheck(name, kernels, monkeypatch):
    with monkeypatch.context() as patch, OperatorLog() as log:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        outputs_and_gradients(*EXERCISES[name](kernels, 1), kernels)
    assert log.calls
    for operator, arguments in log.calls.items():
        if "_backward" in operator.name():
            # The forward operator's check traces it, and it has no gradient of its own.
            torch.library.opcheck(
                operator, arguments, test_utils=("test_schema", "test_faketensor")
            )
        else:
            torch.library.opcheck(operator, arguments)


@pytest.mark.parametrize("call", calls.DENSE_OPS)
def test_one_graph_serves_every_size(call, kernels):
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Dynamo")
        compiled(**calls.leaves_of(calls.arguments(call, kernels, calls.sample_tensors(5))))
    tensors = calls.arguments(call, kernels, calls.sample_tensors(11))
    with torch.compiler.set_stance("fail_on_recompile"):
        found = calls.step(compiled, tensors)
    calls.assert_same(found, calls.step(call, tensors))


def test_inductor(cuda):
    tensors = calls.arguments(calls.rasterize_textured, cuda)
    found = calls.step(torch.compile(calls.rasterize_textured, fullgraph=True), tensors)
    calls.assert_same(found, calls.step(calls.rasterize_textured, tensors))


def penalty_gradient(call, tensors):
    """Of a loss that reaches `colors` both directly and through a first derivative."""
    leaves = calls.leaves_of(tensors)
    loss = call(**leaves).sum()
    (slope,) = torch.autograd.grad(loss, leaves["alphas"], create_graph=True)
    return torch.autograd.grad(loss + slope.square().sum(), leaves["colors"])[0]


def test_second_derivatives_are_right_or_refused(kernels):
    tensors = calls.arguments(calls.composite, kernels)
    expected = penalty_gradient(calls.composite, tensors)
    found = penalty_gradient(torch.compile(calls.composite, backend="eager"), tensors)
    assert_close(found, expected, 1e-5)
    with pytest.raises(RuntimeError, match=r"double backward|create_graph"):
        penalty_gradient(torch.compile(calls.composite, backend="aot_eager"), tensors)
