import math

import pytest
import torch
from exercises.gaussians import cameras, gaussians
from harness import assert_all_close, outputs_and_gradients

from rastergrad import ops

SIZE = 24, 32
PROJECTIONS = ["perspective", "orthographic", "fisheye"]


def covariances_of(rotations, scales):
    w, axis = (rotations / rotations.norm(dim=1, keepdim=True)).split([1, 3], 1)
    turn = 2 * torch.atan2(length := axis.norm(dim=1, keepdim=True), w) * axis / length
    skew = torch.linalg.cross(torch.eye(3).to(turn)[None], turn[:, None])
    axes = skew.matrix_exp() * scales[:, None]
    return axes @ axes.mT


def by_autograd(projection, positions, covariances, opacities, matrices, focal, center):
    """One antialiased view, with the Jacobian that PyTorch finds."""

    def pixel(position):
        x, y, z = matrices[0, :3, :3] @ position + matrices[0, :3, 3]
        r = torch.hypot(x, y)
        scale = {"perspective": 1 / z, "orthographic": 1, "fisheye": torch.atan2(r, z) / r}
        return focal[0] * torch.stack([x, y]) * scale[projection] + center[0]

    jacobians = torch.vmap(torch.func.jacrev(pixel))(positions)
    sharp = jacobians @ covariances @ jacobians.mT
    wide = sharp + 0.3 * torch.eye(2)
    conics = wide.inverse().flatten(1)[:, [0, 1, 3]]
    faded = opacities * (sharp.det() / wide.det()).sqrt()
    depths = positions @ matrices[0, 2, :3] + matrices[0, 2, 3]
    return (
        torch.vmap(pixel)(positions)[None],
        torch.column_stack([conics, faded])[None],
        depths[None],
    )


@pytest.mark.parametrize("covariances", [False, True])
@pytest.mark.parametrize("projection", PROJECTIONS)
def test_against_the_jacobian_of_autograd(device, projection, covariances):
    inputs = [*gaussians(40), *cameras(1, SIZE)]
    inputs[0][:20, :2] *= 0.1  # the fisheye has a series for the middle
    inputs[-2] *= 0.3

    def ours(positions, rotations, scales, *rest):
        shapes = covariances_of(rotations, scales) if covariances else (rotations, scales)
        options = {"projection": projection, "antialiased": True}
        return ops.project_gaussians(positions, shapes, *rest, SIZE, **options)[:3]

    def truth(positions, rotations, scales, *rest):
        return by_autograd(projection, positions, covariances_of(rotations, scales), *rest)

    expected = outputs_and_gradients(truth, [each.double() for each in inputs])
    assert_all_close(outputs_and_gradients(ours, inputs, device), expected)


def test_gradients_follow_the_clamp_outside_the_image(device):
    def project(positions, rotations, scales, *rest):
        return ops.project_gaussians(positions, (rotations, 3 * scales), *rest, SIZE)[:3]

    inputs = [*gaussians(30), *cameras(2, SIZE)]
    inputs[0][:, :2] *= 3
    expected = outputs_and_gradients(project, [each.double() for each in inputs])
    assert (expected[0][..., 0] > 1.15 * SIZE[1]).any()
    assert (expected[0][..., 1] < -5).any()
    assert_all_close(outputs_and_gradients(project, inputs, device), expected)


@pytest.mark.parametrize("projection", PROJECTIONS)
def test_what_is_not_finite_or_has_no_size_poisons_nothing(device, projection):
    positions, rotations, scales, opacities = inputs = gaussians(12)
    positions[0, 0], positions[1, 2], rotations[2, 1] = math.nan, math.inf, math.nan
    scales[3, 0], scales[4], opacities[5] = math.inf, 1e30, math.nan
    scales[6], rotations[7], positions[8, :2], positions[9] = 0, 0, 0, 0
    views = [torch.eye(4)[None], torch.full((1, 2), 8.0), torch.tensor([[16.0, 12.0]])]

    def project(positions, rotations, scales, *rest):
        options = {"projection": projection, "antialiased": True}
        return ops.project_gaussians(positions, (rotations, scales), *rest, SIZE, **options)

    results = outputs_and_gradients(project, [*inputs, *views], device)
    assert all(each.isfinite().all() for each in results)
    assert not any(each[0, :6].any() for each in results[:4])
    assert not any(grad[:6].any() for grad in results[4:8])
    assert results[3][0, [7, 8, 10, 11]].all()


def test_a_needle_keeps_its_width(device):
    """Its covariance's determinant is lost in float32, if that is taken from the covariance."""
    turn = torch.tensor([[math.cos(0.4), 0, 0, math.sin(0.4)]])
    inputs = [torch.tensor([[0, 0, 1.0]]), turn, torch.tensor([[300, 0.01, 0.01]]), torch.ones(1)]
    inputs += [torch.eye(4)[None], torch.full((1, 2), 100.0), torch.ones(1, 2)]
    positions, rotations, scales, *rest = (each.to(device) for each in inputs)
    a, _, c, _ = ops.project_gaussians(positions, (rotations, scales), *rest, SIZE).footprints[0, 0]
    assert float(a + c) == pytest.approx(1 / 1.3, rel=1e-4)


def test_errors_name_the_argument():
    positions, rotations, scales, opacities = gaussians(3)
    rest = opacities, *cameras(1, SIZE), SIZE
    with pytest.raises(ValueError, match=r"scales must be \[3, 3\], got \[3, 4\]"):
        ops.project_gaussians(positions, (rotations, rotations), *rest)
    with pytest.raises(ValueError, match="projection must be one of"):
        ops.project_gaussians(positions, (rotations, scales), *rest, projection="pinhole")
