import pytest
import torch
from harness import quad, relative_error

import rastergrad as rg


def test_normal_consistency_measures_the_fold_whatever_the_winding():
    clip, faces, _ = quad()
    vertices = clip[0, :, :3].clone()
    assert float(rg.normal_consistency_loss(rg.Mesh(vertices, faces))) == pytest.approx(0, abs=1e-6)
    vertices[3] = torch.tensor([0.0, 0, 1])  # a right angle about the diagonal
    for second in faces[1], faces[1].flip(0):
        mesh = rg.Mesh(vertices, torch.stack([faces[0], second]))
        assert float(rg.normal_consistency_loss(mesh)) == pytest.approx(1)


def test_laplacian_loss_is_the_squared_offset_from_the_neighbours():
    ball = rg.sphere(0)  # each vertex's five neighbours lie 1/√5 along its direction
    assert float(rg.laplacian_loss(ball)) == pytest.approx((1 - 5**-0.5) ** 2)


def test_smooth_steps_solve_their_system_and_leave_the_start_alone():
    start = rg.sphere(2).vertices.detach()
    mesh = rg.Mesh(start.clone(), rg.sphere(2).faces)
    given, impulses = mesh.vertices, rg.smooth_steps(mesh, strength=10)
    assert torch.equal(mesh.vertices, start)
    assert torch.equal(given, start)
    assert any(impulses is parameter for parameter in mesh.parameters())
    adjacency = torch.zeros(len(start), len(start))
    adjacency[mesh.faces, mesh.faces.roll(1, 1)] = 1
    system = torch.eye(len(start)) + 10 * (adjacency.sum(1).diag() - adjacency)
    with torch.no_grad():
        impulses.normal_()
    assert relative_error(mesh.vertices - start, torch.linalg.solve(system, impulses)) < 0.011


def test_smooth_steps_follow_a_remeshing():
    mesh, coarse = rg.sphere(1), rg.sphere(0)
    impulses = rg.smooth_steps(mesh)
    mesh.update(vertices=coarse.vertices, faces=coarse.faces)
    with torch.no_grad():
        rg.smooth_steps(coarse).copy_(impulses.normal_())
    torch.testing.assert_close(mesh.vertices, coarse.vertices)
