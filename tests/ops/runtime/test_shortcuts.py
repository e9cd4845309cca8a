"""Calls that repeat are played from tapes, which must change nothing."""

import gc
import weakref

import pytest
import torch
from exercises import EXERCISES
from harness import assert_close, outputs_and_gradients, soup
from torch.utils.checkpoint import checkpoint

import rastergrad as rg
from rastergrad import ops
from rastergrad.compat import nvdiffrast as dr
from rastergrad.ops.runtime import driver, shortcuts, tape


def assert_tapes_agree(function, inputs, device):
    """The third call plays both tapes, on other values than those that they were made with."""
    for factor in 0.8, 0.9, 1.0:
        found = outputs_and_gradients(function, [factor * tensor for tensor in inputs], device)
    with ops.use_schedule("portable"):
        expected = outputs_and_gradients(function, inputs, device)
    for got, want in zip(found, expected, strict=True):
        assert (got.shape, got.requires_grad) == (want.shape, want.requires_grad)
        assert_close(got, want, 1e-4)


@pytest.mark.parametrize("name", EXERCISES)
def test_each_op(name, taping):
    device, played = taping
    assert_tapes_agree(*EXERCISES[name](device, 1), device)
    assert len(played) >= 2


def test_a_graph_follows_values_and_addresses(cuda, monkeypatch):
    (clip, faces), held, launched, launch = soup(40), [], [], driver.Graph.__call__
    clip, faces = clip.to(cuda), faces.to(cuda)
    monkeypatch.setattr(driver.Graph, "__call__", lambda *given: launched.append(launch(*given)))
    for step in range(60):
        clip[..., 0] += 0.002
        found = ops.rasterize(clip, faces, (30, 40))
        with ops.use_schedule("portable"):
            assert torch.equal(found.face, ops.rasterize(clip, faces, (30, 40)).face)
        if step == 30:
            held.append(found)  # so that later results lie elsewhere
    assert launched


def test_a_tape_keeps_few_graphs_however_many_addresses_it_meets(taping, monkeypatch):
    (device, played), (clip, faces) = taping, soup(2)
    monkeypatch.setattr(tape, "MOST_PLACEMENTS", 3)
    held = [ops.rasterize(clip.to(device), faces.to(device), (4, 4)) for _ in range(8)]
    assert len({found.face.data_ptr() for found in held}) == 8
    assert 0 < len(played[-1].placements) <= 3


def test_tapes_can_be_turned_off(taping, monkeypatch):
    device, played = taping
    monkeypatch.setattr(shortcuts, "ENABLED", False)
    assert_tapes_agree(*EXERCISES["transform_points"](device, 1), device)
    assert not played


def test_a_tape_does_not_outlive_the_tf32_setting(taping):
    device, played = taping
    function, inputs = EXERCISES["sparse_conv"](device, 1)
    for precision in "tf32", "tf32", "ieee", "ieee":
        torch.backends.cuda.matmul.fp32_precision = precision
        found = function(*[tensor.to(device) for tensor in inputs])
    assert len(set(map(id, played))) == 2
    assert_close(found, function(*[t.to(device).double() for t in inputs]), 1e-6)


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
    assert_close(found.color, expected.color, 1e-4)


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


@pytest.mark.parametrize("order", [1, 2])
def test_a_chain_of_ops_is_one_node(taping, order):
    device, played = taping

    @shortcuts.shortcut
    def twice(matrices, points, others):
        moved = ops.transform_points(matrices, points)
        return ops.transform_points(moved.view(1, 4, 4), others)

    def function(matrices, points, others):
        result = twice(matrices, points, others)
        if order == 1:
            return result
        return torch.autograd.grad(result.square().sum(), [matrices, others], create_graph=True)

    assert_tapes_agree(function, [torch.rand(1, 4, 4), torch.rand(4, 3), torch.rand(5, 3)], device)
    assert len(set(map(id, played))) == 2


def test_a_textured_render_is_one_node(taping):
    (device, played), ball = taping, rg.sphere(0)
    cameras, faces = rg.Camera.look_at((1, 2, 3), size=(6, 7)).to(device), ball.faces.to(device)

    def render(vertices, uv, texture):
        mesh = rg.Mesh(vertices, faces, uv=uv, texture=rg.Texture(texture, anisotropy=1))
        return rg.TextureRenderer()(mesh, cameras).color

    inputs = [ball.vertices.detach(), torch.rand(12, 2), torch.rand(2, 2, 3)]
    assert_tapes_agree(render, inputs, device)
    assert len(set(map(id, played))) == 2


@pytest.mark.parametrize("kind", ["colors", "glass"])
def test_an_unlit_lookup_and_its_blending_are_one_node(taping, kind):
    (device, played), ball = taping, rg.sphere(0)
    cameras, faces = rg.Camera.look_at((1, 2, 3), size=(6, 7)).to(device), ball.faces.to(device)
    uv = torch.rand(12, 2).to(device)

    def render(vertices, values):
        mesh = rg.Mesh(vertices, faces, colors=values)
        if kind == "glass":
            color, opacity = (rg.Texture(t, anisotropy=1) for t in values.view(3, 3, 4).split(3, 2))
            mesh = rg.Mesh(vertices, faces, uv=uv, materials=[rg.Material(color, opacity=opacity)])
        return rg.TextureRenderer(layers=2)(mesh, cameras)[:3]

    assert_tapes_agree(render, [ball.vertices.detach(), torch.rand(12, 3)], device)
    assert kind == "glass" or len(set(map(id, played))) <= 5


def test_a_lit_render_is_taped_throughout(taping):
    (device, _), ball = taping, rg.sphere(0)
    cameras, faces = rg.Camera.look_at((1, 2, 3), size=(6, 7)).to(device), ball.faces.to(device)
    vertices, uv = ball.vertices.detach().to(device), torch.rand(12, 2).to(device)

    def render(color, bumps, direction, light):
        maps = [rg.Texture(image, anisotropy=1) for image in (color, bumps)]
        mesh = rg.Mesh(vertices, faces, uv=uv, materials=[rg.Material(maps[0], normal=maps[1])])
        return rg.TextureRenderer(rg.DirectionalLight(direction, light))(mesh, cameras).color

    inputs = [*torch.rand(2, 2, 2, 3), torch.tensor([1.0, 2, 3]), torch.rand(3)]
    assert_tapes_agree(render, inputs, device)
    assert None not in shortcuts._known.values()


def test_gaussians_alone_are_two_nodes(taping):
    device, played = taping
    cameras = rg.Camera.look_at((1, 2, 3), size=(6, 7)).to(device)

    def render(*fields):
        return rg.Scene(splats=rg.Gaussians(*fields)).render(cameras)[:3]

    shapes = torch.randn(5, 4), -torch.rand(5, 3), torch.randn(5)
    assert_tapes_agree(render, [torch.rand(5, 3), *shapes, torch.rand(5, 4, 3)], device)
    assert len(set(map(id, played))) == 4


def test_recording_leaves_no_tensor_for_the_collector(taping):
    device, _ = taping
    points = torch.rand(5, 3, device=device)
    memory = weakref.ref(points.untyped_storage())
    gc.disable()
    try:
        ops.transform_points(torch.eye(4, device=device)[None], points)
        del points
        assert memory() is None
    finally:
        gc.enable()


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
    assert_close(taped, plain, 1e-4)


def test_other_accelerators_need_no_cuda(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: 0)  # as on MPS
    monkeypatch.delattr(torch._C, "_cuda_getDevice", raising=False)
    points = torch.rand(5, 3)
    assert torch.equal(ops.transform_points(torch.eye(4)[None], points)[0, :, :3], points)
