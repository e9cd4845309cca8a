import ctypes
from types import SimpleNamespace

import pytest
import torch
import torch._dynamo  # it lists the attributes of tensors, so it must load before they change
from harness import kernel_device

from rastergrad import ops
from rastergrad.ops import checks
from rastergrad.ops.runtime import private, shortcuts, tape


def pretend_that_the_cpu_is_a_gpu(monkeypatch):
    """Gives the interpreter a compiled kernel's launcher, which takes addresses."""
    from compile_kernels import all_kernels

    from rastergrad.ops.runtime import launch

    interpret = launch.Kernel.launch_generic

    def at(address, dtype):
        memory = (ctypes.c_char * dtype.itemsize).from_address(address)
        return torch.frombuffer(memory, dtype=dtype) if address else torch.empty(0, dtype=dtype)

    def compile_and_launch(kernel, programs, values, *fixed):
        dtypes = [getattr(value, "dtype", None) for value in values]

        def run(programs, stream, *raw):
            with torch._C.DisableTorchFunction():
                pairs = zip(raw, dtypes, strict=False)
                interpret(kernel, programs, [at(v, t) if t else v for v, t in pairs], *fixed)

        with torch._C.DisableTorchFunction():
            interpret(kernel, programs, values, *fixed)
        return SimpleNamespace(run=run)

    for kernel in all_kernels():
        monkeypatch.setattr(kernel, "compiled", {})
    monkeypatch.setattr(launch.Kernel, "launch_generic", compile_and_launch)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: 0)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(shortcuts, "_is_current", bool)
    monkeypatch.setattr(checks, "index_range", lambda *_: None)
    doors = {
        "current_device": lambda: 0,
        "current_stream": lambda device: 0,
        "allocate": lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype),
        "launcher": lambda compiled, programs, stream: (compiled.run, (programs, stream)),
    }
    for name, function in doors.items():
        monkeypatch.setitem(vars(private), name, function)


@pytest.fixture
def taping(monkeypatch):
    """Tapes each call at once. Gives the device, and the list of the tapes that were played."""
    device, played, play = kernel_device(), [], tape.Tape.play
    if device == "cpu":
        pretend_that_the_cpu_is_a_gpu(monkeypatch)
    monkeypatch.setattr(shortcuts, "PLAIN_CALLS", 0)
    monkeypatch.setattr(shortcuts, "_known", {})
    monkeypatch.setattr(tape.Tape, "play", lambda t, given: played.append(t) or play(t, given))
    with ops.use_schedule("kernels"):
        yield device, played
