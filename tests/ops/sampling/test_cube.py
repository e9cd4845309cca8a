import math

import pytest
import torch
import torch.nn.functional as F
from harness import assert_schedules_agree, outputs_and_gradients

from rastergrad import ops


def test_axes_read_their_faces(device):
    cube = torch.arange(6.0, device=device).view(6, 1, 1, 1).expand(6, 2, 2, 1)
    axes = torch.stack([torch.eye(3), -torch.eye(3)], 1).view(1, 1, 6, 3).to(device)
    assert ops.sample_cube(cube, 7 * axes).flatten().tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("level", [0.0, 0.5, 2.0])
def test_no_seams_at_edges_or_corners(level):
    cube = torch.rand(6, 5, 5, 2).double()
    on_edges = F.pad(torch.randint(2, (1, 3, 200, 2)) * 2.0 - 1, (0, 1)).double()
    on_edges[..., 2] = (3 * torch.randn(1, 3, 200)).clamp(-1, 1)
    on_edges = torch.stack([on_edges[:, turn].roll(turn, -1) for turn in range(3)], 1)
    sides = [
        ops.sample_cube(cube, on_edges + 1e-9 * torch.randn_like(on_edges), bias=level)
        for _ in "ab"
    ]
    assert (sides[0] - sides[1]).abs().max() < 1e-6


def test_invalid_directions_give_zero_and_no_gradient(device):
    directions = torch.tensor([[0, 0, 0], [math.nan, 1, 0], [math.inf, 0, 1]]).view(1, 1, 3, 3)
    inputs = torch.rand(6, 2, 2, 3), directions, torch.rand(1, 1, 3, 3, 2)
    assert all(
        (tensor == 0).all() for tensor in outputs_and_gradients(ops.sample_cube, inputs, device)
    )


def queries():
    return torch.rand(2, 6, 4, 4, 3), torch.randn(2, 4, 9, 3), 0.4 * torch.randn(2, 4, 9, 3, 2)


def test_schedules_agree():
    assert_schedules_agree(ops.sample_cube, *queries())


def test_gradcheck():
    inputs = [tensor.double().requires_grad_() for tensor in queries()]
    assert torch.autograd.gradcheck(ops.sample_cube, inputs, eps=1e-7, fast_mode=True)


def test_a_texture_array_equals_its_textures_looked_up_apart(device):
    layer = torch.randint(-1, 2, (1, 6, 7), device=device)

    def together(first, second, *query):
        array = ops.texture_array([ops.mip_pyramid(first), ops.mip_pyramid(second)])
        return ops.sample_texture(array, *query, layer=layer, sampler=ops.Sampler(anisotropy=2))

    def apart(first, second, *query):
        sampler = ops.Sampler(anisotropy=2)
        color = ops.sample_texture(first, *query, mask=layer == 0, sampler=sampler)
        return color + ops.sample_texture(second, *query, mask=layer == 1, sampler=sampler)

    inputs = (
        torch.rand(2, 3, 3),
        torch.rand(16, 8, 3),
        torch.rand(1, 6, 7, 2),
        torch.randn(1, 6, 7, 2, 2) / 4,
    )
    found, expected = (outputs_and_gradients(f, inputs, device) for f in (together, apart))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("sides", "channels"), [((7,), 3), ((1,), 1), ((4, 5, 1), 9)])
def test_schedules_agree_on_the_rings(sides, channels):
    def ringed(*levels):
        return ops.cube_map(levels if len(levels) > 1 else levels[0]).faces[:2]

    assert_schedules_agree(ringed, *(torch.rand(2, 6, side, side, channels) for side in sides))
