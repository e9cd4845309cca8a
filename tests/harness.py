"""What the tests of every op family share."""

import dataclasses
from functools import cache

import pytest
import torch

from rastergrad import ops


@cache
def _prepare_interpreter():
    from triton.runtime import interpreter

    from rastergrad.ops.blocks import tiles

    # The interpreter's time goes by operations, not by lanes, so few large tiles are quicker.
    tiles.TILE_PIXELS, tiles.TILE_WIDTH = 1024, 32
    # Checking each integer operation for overflow is off on the GPU too.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # It patches the language again at each call of a Triton function, though once will do.
    patch_language, patched = interpreter._patch_lang, set()
    launch = interpreter.GridExecutor.__call__

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    def call(self, *args, **kwargs):
        module = self.fn.__module__
        if not module.startswith("rastergrad.") and module not in patched:
            patch_language(self.fn)
            patched.add(module)
        return self.rewrite()(*args, **kwargs)

    interpreter.GridExecutor.__call__ = launch_afresh
    interpreter.InterpretedFunction.__call__ = call


def kernel_device():
    """Where kernels run: on the GPU, or else in Triton's interpreter."""
    if torch.cuda.is_available():
        return "cuda"
    pytest.importorskip("triton", "3.8", reason="interpreting the kernels needs Triton 3.8")
    _prepare_interpreter()
    return "cpu"


def relative_error(got, want):
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    return float((got - want).norm() / want.norm().clamp(min=1e-30))


def outputs_and_gradients(function, inputs, device="cpu"):
    """Results of `function`, then the gradients of a fixed random loss for each input tensor."""
    leaves = [tensor.detach().to(device).requires_grad_() for tensor in inputs]
    outputs = function(*leaves)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    outputs = [output.nan_to_num(posinf=0) for output in outputs if output is not None]
    generator, loss = torch.Generator().manual_seed(1), 0
    for output in outputs:
        upstream = torch.randn(output.shape, generator=generator).to(device)
        loss = loss + (output * upstream).sum()
    return [*outputs, *torch.autograd.grad(loss, leaves, materialize_grads=True)]


def assert_schedules_agree(function, *inputs, tolerance=1e-4):
    """Kernels match the portable code in every output and gradient of `function(*inputs)`."""
    with ops.use_schedule("portable"):
        expected = outputs_and_gradients(function, inputs)
    with ops.use_schedule("kernels"):
        found = outputs_and_gradients(function, inputs, kernel_device())
    for position, (got, want) in enumerate(zip(found, expected, strict=True)):
        assert (got.shape, got.dtype) == (want.shape, want.dtype), position
        if want.is_floating_point():
            assert relative_error(got, want) < tolerance, position
        else:
            assert torch.equal(got.cpu(), want), position


def soup(count, batch=1, size=0.6):
    """Random triangles: clip [batch, 3 count, 4] with varied w, and faces [count, 3]."""
    centres = 1.6 * torch.rand(batch, count, 1, 3) - 0.8
    ndc = centres + size * (2 * torch.rand(batch, count, 3, 3) - 1) * torch.tensor([1, 1, 0.2])
    w = 0.5 + 2 * torch.rand(batch, count, 3, 1)
    clip = torch.cat([ndc * w, w], -1).flatten(1, 2)
    return clip, torch.arange(3 * count, dtype=torch.int32).view(count, 3)


def quad(z=0.0, half=1.0):
    """A square that shows its front: clip [1, 4, 4], faces [2, 3] and uv [4, 2]."""
    uv = torch.tensor([[0.0, 0.0], [0.0, 1.0], [1.0, 1.0], [1.0, 0.0]])
    clip = torch.cat([half * (2 * uv - 1), torch.full((4, 1), z), torch.ones(4, 1)], 1)[None]
    return clip, torch.tensor([[0, 1, 2], [0, 2, 3]], dtype=torch.int32), uv


def cloud(count, batch=1):
    """Random points, a few of them outside the image: clip [batch, count, 4] with varied w."""
    ndc = (2 * torch.rand(batch, count, 3) - 1) * torch.tensor([1.1, 1.1, 0.9])
    w = 0.5 + 2 * torch.rand(batch, count, 1)
    return torch.cat([ndc * w, w], -1)
