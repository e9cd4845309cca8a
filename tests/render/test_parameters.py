"""Assignment acts as the constructor does, or is refused."""

import pytest
import torch
from torch.autograd import forward_ad

import rastergrad as rg

CAMERA = rg.Camera.look_at((0, 0, 4), size=(8, 8))


def posed(values):
    return rg.Pose(values.new_tensor([1, 0, 0, 1]), values).matrix


def viewed(values):
    return rg.Camera.look_at(values, size=(8, 8)).project(torch.ones(1, 3))


def deformed(values):
    mesh = rg.sphere(0)
    mesh.vertices = mesh.vertices * values
    return mesh.vertices.square()


@pytest.mark.parametrize("function", [posed, viewed, deformed])
def test_traced_tensors_are_kept(function):
    values = torch.rand(2, 3) + 1
    expected = torch.stack([function(row) for row in values])
    torch.testing.assert_close(torch.vmap(function)(values), expected)
    jacobian = torch.autograd.functional.jacobian(function, values[0])
    torch.testing.assert_close(torch.func.jacfwd(function)(values[0]), jacobian)
    with forward_ad.dual_level():
        result = function(forward_ad.make_dual(values[0], values[1]))
        torch.testing.assert_close(forward_ad.unpack_dual(result).tangent, jacobian @ values[1])
