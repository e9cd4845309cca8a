"""Streams, devices, graphs, repeatability and leaks. All calls share their compiled kernels."""

import gc
import math
import sys
import time

import pytest
import torch
from trust import calls

from rastergrad import ops
from rastergrad.ops.runtime import shortcuts, tape

# Sparse tensors check their sites, and strided convolutions count theirs, on the host.
NEVER_WAITING = [call for call in calls.CALLS if call is not calls.sparse_conv]
# Enough for every cache, and for the tapes and then the graphs that repeated calls get.
WARM_UP = shortcuts.PLAIN_CALLS + 2 * tape.PLAYS_BEFORE_GRAPH


@pytest.fixture
def crowded(monkeypatch):
    """Tensors with which many warps add to the same addresses."""
    monkeypatch.setattr(calls, "SIZE", (150, 200))
    return calls.sample_tensors(300)


def change(tensors):
    """In place, and without waiting for the device."""
    for tensor in tensors.values():
        if tensor.is_floating_point():
            tensor.mul_(1 + 0.1 * calls.ripple(tensor))


def warmed_up(call, tensors):
    take_step = calls.stepper(call, tensors)
    for _ in range(WARM_UP):
        take_step()
    return take_step


@pytest.mark.parametrize("call", NEVER_WAITING)
def test_a_step_never_waits_for_the_device(call, cuda):
    take_step = calls.stepper(call, calls.arguments(call, cuda))
    take_step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(WARM_UP):
            take_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("call", NEVER_WAITING)
def test_a_captured_step_follows_its_inputs(call, cuda):
    tensors, stream = calls.arguments(call, cuda), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        take_step = warmed_up(call, tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        captured = take_step()
    before = calls.step(call, tensors)
    for _ in range(2):
        change(tensors)
        graph.replay()
        calls.assert_same(captured, calls.step(call, tensors))
    assert not all(map(torch.equal, captured[0], before[0]))


@pytest.mark.parametrize("call", NEVER_WAITING)
def test_a_side_stream(call, cuda):
    """Its inputs change late, so a kernel that went to another stream would read the old ones."""
    tensors, stream = calls.arguments(call, cuda), torch.cuda.Stream()
    take_step = warmed_up(call, tensors)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        take_step()  # a stream's first allocations may wait for the device
        torch.cuda._sleep(10**8)
        change(tensors)
        found = take_step()
    torch.cuda.synchronize()
    calls.assert_same(found, calls.step(call, tensors))


@pytest.mark.parametrize("call", [calls.scene, calls.grid_sample, calls.sparse_conv])
def test_kernels_run_on_the_tensors_device(call, cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    tensors = calls.sample_tensors()
    outputs, grads = warmed_up(call, calls.arguments(call, "cuda:1", tensors))()
    assert torch.cuda.current_device() == 0
    found = [o.to("cuda:0") for o in outputs], {n: g.to("cuda:0") for n, g in grads.items()}
    calls.assert_same(found, calls.step(call, calls.arguments(call, "cuda:0", tensors)))


@pytest.mark.parametrize("schedule", ["kernels", "portable"])
@pytest.mark.parametrize("call", calls.CALLS)
def test_results_repeat_to_the_bit(call, schedule, cuda, crowded):
    tensors = calls.leaves_of(calls.arguments(call, cuda, crowded))
    with ops.use_schedule(schedule):
        first, second = (calls.listed(call(**tensors)) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_voxels_repeat_to_the_bit(mode, cuda):
    positions, features = torch.rand(2, 100_000, 3, device=cuda)
    first, second = (ops.voxelize(positions, features, 0.1, mode=mode).voxels for _ in range(2))
    assert torch.equal(first.features, second.features)


@pytest.mark.parametrize("call", calls.RENDERERS)
def test_deterministic_gradients_repeat_to_the_bit(call, cuda, crowded, deterministic):
    take_step = calls.stepper(call, calls.arguments(call, cuda, crowded))
    _, first = take_step()
    for _ in range(WARM_UP):
        torch.testing.assert_close(take_step()[1], first, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("call", "steps"),
    [(calls.texture_renderer, 10_000), (calls.point_renderer, 2_000), (calls.scene, 500)],
)
def test_steps_leak_nothing(call, steps, cuda, monkeypatch):
    take_step = warmed_up(call, calls.arguments(call, cuda))
    # Addresses that the allocator seldom gives would get their graphs late, up to a tape's limit.
    monkeypatch.setattr(tape, "PLAYS_BEFORE_GRAPH", math.inf)
    gc.collect()
    on_device, on_host = torch.cuda.memory_allocated(), sys.getallocatedblocks()
    objects = len(gc.get_objects())
    gc.disable()  # a tensor in a cycle would wait for a collection, and so is a leak too
    try:
        for _ in range(steps):
            take_step()
        time.sleep(0.2)  # autograd's thread holds the last gradients for a moment
        assert torch.cuda.memory_allocated() == on_device
    finally:
        gc.enable()
    gc.collect()
    assert len(gc.get_objects()) - objects < 100
    # Python's own free lists fill up, which takes some blocks.
    assert sys.getallocatedblocks() - on_host < 5_000
