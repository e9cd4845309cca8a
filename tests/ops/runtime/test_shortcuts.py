"""Calls that repeat are played from tapes, which must change nothing."""

import ctypes
from types import SimpleNamespace

import pytest
import torch
import torch._dynamo  # it lists the attributes of tensors, so it must load before they change
from exercises import EXERCISES
from harness import kernel_device, outputs_and_gradients, relative_error, soup
from torch.utils.checkpoint import checkpoint

from rastergrad import ops
from rastergrad.compat import nvdiffrast as dr
from rastergrad.ops import checks
from rastergrad.ops.runtime import shortcuts, tape


def pretend_that_the_cpu_is_a_gpu(monkeypatch):
    """Gives the interpreter a compiled kernel's launcher, which takes addresses."""
    from compile_kernels import all_kernels

    from rastergrad.ops.runtime import launch

    interpret = launch.Kernel.launch_generic

    def at(address, dtype):
        memory = (ctypes.c_char * dtype.itemsize).from_address(address)
        return torch.frombuffer(memory, dtype=dtype) if address else torch.empty(0, dtype=dtype)

    def compile_and_launch(kernel, programs, arguments, constants):
        dtypes = [getattr(argument, "dtype", None) for argument in arguments]

        def run(programs, *values):
            with torch._C.DisableTorchFunction():
                pairs = zip(values[8:], dtypes, strict=False)
                interpret(kernel, programs, [at(v, t) if t else v for v, t in pairs], constants)

        with torch._C.DisableTorchFunction():
            interpret(kernel, programs, arguments, constants)
        return SimpleNamespace(run=run, function=0, packed_metadata=0)

    for kernel in all_kernels():
        monkeypatch.setattr(kernel, "compiled", {})
    monkeypatch.setattr(launch.Kernel, "launch_generic", compile_and_launch)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: 0)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
    monkeypatch.setattr(shortcuts, "_is_current", bool)
    monkeypatch.setattr(checks, "index_range", lambda *_: None)
    monkeypatch.setattr(tape, "_allocate", torch._C._dynamo.guards._empty_strided_cpu)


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


def assert_tapes_agree(function, inputs, device):
    """The third call plays both tapes, on other values than those that they were made with."""
    for factor in 0.8, 0.9, 1.0:
        found = outputs_and_gradients(function, [factor * tensor for tensor in inputs], device)
    with ops.use_schedule("portable"):
        expected = outputs_and_gradients(function, inputs, device)
    for got, want in zip(found, expected, strict=True):
        assert (got.shape, got.requires_grad) == (want.shape, want.requires_grad)
        assert relative_error(got, want) < 1e-4


TAPED = {
    *("rasterize", "interpolate", "sample_texture", "transform_points"),
    *("project_points", "place_points", "rasterize_small_points", "composite", "grid_sample"),
}


@pytest.mark.parametrize("name", EXERCISES)
def test_each_op(name, taping):
    device, played = taping
    assert_tapes_agree(*EXERCISES[name](device, 1), device)
    assert len(played) >= (3 if name in TAPED else 0)


def test_a_drop_in_step_is_played_whole(taping):
    (device, played), (clip, faces) = taping, soup(4)
    faces, context = faces.to(device), dr.RasterizeCudaContext()
    topology = dr.antialias_construct_topology_hash(faces)

    def step(clip, uv, texture):
        rast, rast_db = dr.rasterize(context, clip, faces, (7, 9))
        color = dr.texture(texture, *dr.interpolate(uv, rast, faces, rast_db, "all"))
        return dr.antialias(color, rast, clip, faces, topology)

    assert_tapes_agree(step, [clip, torch.rand(12, 2), torch.rand(1, 4, 4, 3)], device)
    assert len(set(map(id, played))) == 8


def test_one_tensor_for_two_arguments_and_then_two(taping):
    (device, played), (clip, faces) = taping, soup(3, size=1.0)
    clip, faces = clip.to(device), faces.to(device)
    rest = (5, 9), torch.rand(4, 4, 3, device=device), torch.rand(9, 2, device=device)
    ops.rasterize_textured(clip, faces, *rest, faces)
    found = ops.rasterize_textured(clip, faces, *rest, faces.flip(1))
    with ops.use_schedule("portable"):
        expected = ops.rasterize_textured(clip, faces, *rest, faces.flip(1))
    assert len(played) == 1
    assert relative_error(found.color, expected.color) < 1e-4


def test_a_function_that_hooks_a_gradient_keeps_its_hook(taping):
    (device, _), (clip, faces) = taping, soup(4)
    faces = faces.to(device)
    rast, _ = dr.rasterize(None, clip.to(device), faces, (7, 9))
    topology = dr.antialias_construct_topology_hash(faces)

    def boosted(color, clip):
        return dr.antialias(color, rast, clip, faces, topology, pos_gradient_boost=3.0)

    assert_tapes_agree(boosted, [torch.rand(1, 7, 9, 3), clip], device)


def test_second_derivatives_and_unused_outputs(taping):
    device, played = taping
    function, inputs = EXERCISES["rasterize_textured"](device, 1)

    def gradients(*inputs):
        loss = function(*inputs).color.square().sum()
        return torch.autograd.grad(loss, inputs, create_graph=True)

    assert_tapes_agree(gradients, inputs, device)
    played.clear()
    assert_tapes_agree(lambda *inputs: function(*inputs).alpha, inputs, device)
    assert len(set(map(id, played))) == 2


def test_a_checkpoint_recomputes_as_it_first_computed(taping):
    device, _ = taping
    function, inputs = EXERCISES["sample_texture"](device, 1)
    assert_tapes_agree(lambda *x: checkpoint(function, *x, use_reentrant=False), inputs, device)


def test_forward_mode_is_not_dropped(taping):
    device, _ = taping
    matrices, points = torch.eye(4, device=device)[None], torch.rand(5, 3, device=device)
    ops.transform_points(matrices, points)
    with torch.autograd.forward_ad.dual_level():
        moved = ops.transform_points(matrices, torch.autograd.forward_ad.make_dual(points, points))
        assert torch.equal(torch.autograd.forward_ad.unpack_dual(moved).tangent[0, :, :3], points)


def test_backward_stays_out_of_arguments_that_take_no_gradient(taping):
    (device, played), (clip, faces) = taping, soup(12, size=1.0)
    clip, faces = clip.to(device).requires_grad_(), faces.to(device)
    front = ops.rasterize(clip, faces, (7, 9))
    front.barycentrics.sum().backward()  # which frees the graph behind its depth
    layers = [ops.rasterize(clip, faces, (7, 9), near=front.depth) for _ in range(2)]
    assert len(played) == 1
    plain, taped = (torch.autograd.grad(layer.barycentrics.sum(), clip)[0] for layer in layers)
    assert plain.any()
    assert relative_error(taped, plain) < 1e-4


def test_other_accelerators_need_no_cuda(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: 0)  # as on MPS
    monkeypatch.delattr(torch._C, "_cuda_getDevice", raising=False)
    points = torch.rand(5, 3)
    assert torch.equal(ops.transform_points(torch.eye(4)[None], points)[0, :, :3], points)
