"""The built-in models, and the cameras that frame them."""

import pytest
import torch

import rastergrad as rg


@pytest.mark.parametrize("make", [rg.fish, rg.knot])
def test_a_sample_is_closed_and_faces_outwards(make):
    mesh = make(16)
    cameras = rg.cameras_around(mesh.vertices, 6, 48)
    both_sides = rg.TextureRenderer()(mesh, cameras).depth
    mesh.materials[0].double_sided = False
    torch.testing.assert_close(rg.TextureRenderer()(mesh, cameras).depth, both_sides)


def test_the_scan_is_the_same_every_time_and_lies_on_the_fish():
    cloud = rg.fish_scan(600)
    assert torch.equal(cloud.positions, rg.fish_scan(600).positions)
    distances = torch.cdist(cloud.positions, rg.fish().vertices).amin(1)
    assert 0.005 < (distances > 0.06).float().mean() <= 1 / 30


def test_cameras_around_frame_the_points_from_above_and_below():
    points = torch.rand(200, 3) * torch.tensor([5, 1, 2]) + 40
    cameras = rg.cameras_around(torch.cat([points, torch.full((1, 3), torch.nan)]), 9, 32, fill=0.8)
    clip = cameras.project(points)
    assert (clip[..., :2] / clip[..., 3:]).abs().max().item() == pytest.approx(0.8, abs=1e-3)
    assert cameras.position[:, 1].min() < 38 < 43 < cameras.position[:, 1].max()
