"""Meshes and cameras that do not belong together, and ones that only seem not to."""

import json
from dataclasses import replace

import pytest
import torch
from synthetic import (
    RED,
    TRUTH,
    cameras,
    pattern,
    photograph,
    psnr,
    sphere,
    vignetted,
    write_capture,
)

import rastergrad as rg
from rastergrad.fitting.normalized_mesh import NormalizedMesh
from rastergrad.fitting.texture.agreement import check_agreement, lines_up
from rastergrad.render.camera import rigid_transform


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda pose: pose.inverse(), "inverted"),
        (lambda pose: pose @ torch.tensor([1.0, -1, -1, 1]).diag(), "axes seem flipped"),
        (
            lambda pose: torch.eye(4)[[0, 2, 1, 3]] * torch.tensor([[1], [-1], [1], [1]]) @ pose,
            "y up",
        ),
        (lambda pose: pose + 50 * torch.outer(torch.eye(4)[1], torch.eye(4)[3]), "frame"),
    ],
)
def test_disagreement_is_named_before_the_fit(shoot, tmp_path, spoil, cause):
    # Off the origin, about which a sphere could be turned unnoticed.
    (views, photos), offset, mesh = shoot, torch.tensor([[0.3, 0.8, 0.2]]), sphere()
    poses = views.camera_from_world @ rigid_transform(torch.eye(3)[None], -offset)
    write_capture(tmp_path, replace(views, camera_from_world=poses), photos)
    mesh, path = rg.Mesh(mesh.vertices + offset, mesh.faces), tmp_path / "transforms.json"
    root, steps = json.loads(path.read_text()), set()
    for frame in root["frames"]:
        frame["transform_matrix"] = spoil(torch.tensor(frame["transform_matrix"])).tolist()
    path.write_text(json.dumps(root))
    with pytest.raises(rg.FileError, match=rf"transforms\.json: .*{cause}"):
        rg.fit_texture(mesh, tmp_path, progress=lambda step, *_: steps.add(step))
    assert "Fitting" not in steps


def test_turned_walls_are_noticed_from_inside():
    """Sky above and ground below line up on any walls."""
    sky = torch.linspace(15, -15, 768).sigmoid()[:, None, None] * 0.8
    yard = sphere(0.3 * pattern(96) + sky)
    yard.vertices.data *= torch.tensor([4.0, 9.0, 3.0])
    eyes = torch.tensor([[0.4 * k - 1.0, 0.0, 0.0] for k in range(6)])
    views = rg.Camera.look_at(eyes, [0.0, 0.0, -3.0], size=(256, 256))
    turned = rg.Mesh(yard.vertices[:, [0, 2, 1]] * torch.tensor([1, 1, -1]), yard.faces)
    with pytest.raises(ValueError, match="seems turned"):
        rg.fit_texture(turned, rg.Capture.from_tensors(views, photograph(yard, views)))


@pytest.mark.parametrize("cells", [2, 12])
def test_a_mesh_that_is_a_little_too_large_is_not_refused(cells):
    views = cameras(10, 256)
    capture = rg.Capture.from_tensors(views, photograph(sphere(pattern(cells)), views)[..., :3])
    assert check_agreement(NormalizedMesh(sphere(radius=1.03), "cpu"), capture)[:2] == (None, "")


@pytest.mark.parametrize("mesh_is_turned", [False, True])
def test_mesh_in_either_of_nerfstudios_worlds(shoot, mesh_is_turned):
    views, photos = shoot
    # With a shift, since a sphere could be turned unnoticed.
    turn = torch.tensor([[0.0, 1, 0, 0.4], [1, 0, 0, 0], [0, 0, -1, 0.3], [0, 0, 0, 1]])
    if not mesh_is_turned:
        views = replace(views, camera_from_world=views.camera_from_world @ turn.inverse())
    capture = replace(
        rg.Capture.from_tensors(views.to(torch.float64), photos), world_from_original=turn.double()
    )
    assert psnr(rg.fit_texture(sphere(), capture, size=128).mesh, TRUTH) > 33


@pytest.mark.parametrize("seed", range(6))
def test_a_plain_object_is_not_refused(seed):
    torch.manual_seed(seed)
    mesh, views = sphere(rg.Texture.constant(RED), radius=0.3), cameras(12, 128)
    mesh.vertices.data += 0.3 * torch.randn(3)
    photos = photograph(mesh, views)
    capture = rg.Capture.from_tensors(views, photos[..., :3] + 1 - photos[..., 3:])
    assert check_agreement(NormalizedMesh(mesh, "cpu"), capture)[:2] == (None, "")


@pytest.mark.parametrize("falloff", [0.3, 0.6])
def test_vignetting_is_not_taken_for_a_pattern_that_fails_to_line_up(falloff):
    faint, views = sphere(0.3 + 0.1 * pattern(3)), cameras(12, 96)
    capture = rg.Capture.from_tensors(views, vignetted(photograph(faint, views), falloff))
    geometry = NormalizedMesh(faint, "cpu")
    assert not check_agreement(geometry, capture).fault
    assert lines_up(geometry, capture.views)


def test_a_shift_is_noticed_among_many_near_views():
    views, mesh = cameras(150, elevation=20.0), sphere()
    mesh.vertices.data[:, 0] += 0.7
    capture = rg.Capture.from_tensors(views, photograph(TRUTH, views))
    assert not lines_up(NormalizedMesh(mesh, "cpu"), capture.views)
    assert lines_up(NormalizedMesh(TRUTH, "cpu"), capture.views)


def test_soft_shades_line_up_though_they_have_no_detail():
    views = cameras(10, 256)
    capture = rg.Capture.from_tensors(views, photograph(sphere(pattern(3)), views))
    assert lines_up(NormalizedMesh(sphere(), "cpu"), capture.views)
    assert not lines_up(NormalizedMesh(sphere(radius=0.8), "cpu"), capture.views)


def test_a_fit_that_explains_little_is_warned_of(shoot):
    views, photos = shoot
    with pytest.warns(UserWarning, match="renders match the photos poorly"):
        rg.fit_texture(
            sphere(radius=2.0), rg.Capture.from_tensors(views, photos[..., :3]), size=128
        )
