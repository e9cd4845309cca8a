"""Cameras and shapes that are wrong by a known amount."""

from dataclasses import replace

import pytest
import torch
from synthetic import cameras, pattern, photograph, psnr, sphere, vignetted

import rastergrad as rg
from rastergrad.fitting.normalized_mesh import NormalizedMesh
from rastergrad.fitting.texture.refinement import refine
from rastergrad.fitting.texture.refinement.lattice import Lattice
from rastergrad.fitting.texture.refinement.placement import Placement
from rastergrad.fitting.texture.refinement.shape import ShapeCorrections
from rastergrad.fitting.texture.refinement.subdivision import Subdivision
from rastergrad.fitting.texture.refinement.verdict import agree_closely, is_spoilt
from rastergrad.fitting.unwrapping.atlas import make_atlas


def lumpy(mesh):
    """So that it cannot turn unnoticed."""
    x, y, z = mesh.vertices.detach().unbind(1)
    mesh.vertices = (
        mesh.vertices.detach() * (0.85 + 0.1 * (3 * x).sin() * (2 * y + z).cos())[:, None]
    )
    return mesh


TRUTH, VIEWS = lumpy(sphere(pattern(24))), cameras(10, 96)


@pytest.fixture(scope="module")
def photos():
    return photograph(TRUTH, VIEWS)[..., :3]


def fit(vertices, views, photos, **options):
    capture = rg.Capture.from_tensors(views, photos)
    return rg.fit_texture(rg.Mesh(vertices, TRUTH.faces), capture, size=256, **options)


def pixel_errors(views):
    """For each camera, over the points that face it."""
    points = TRUTH.vertices.detach()
    got, wanted = (each.project(points) for each in (views.to(torch.float32), VIEWS))
    errors = 48 * (got[..., :2] / got[..., 3:] - wanted[..., :2] / wanted[..., 3:]).norm(dim=2)
    return errors.where(VIEWS.position @ points.T > 1, torch.nan).nanmean(1)


def test_wrong_poses_and_focal_length_are_corrected_and_saved(photos, tmp_path):
    wrong = VIEWS.moved(0.008 * torch.randn(10, 3), 0.02 * torch.randn(10, 3), VIEWS.position)
    wrong = replace(wrong, focal=1.01 * wrong.focal)
    result = fit(TRUTH.vertices, wrong, photos, save_cameras=tmp_path / "sparse")
    before, after = pixel_errors(wrong), pixel_errors(result.capture.cameras)
    assert after.mean() < 0.25 * before.mean()
    assert torch.equal(result.mesh.vertices, TRUTH.vertices)
    torch.testing.assert_close(
        torch.tensor([p.shift for p in result.photos]), before, atol=0.5, rtol=0
    )
    for view, photo in zip(result.capture.views, photos, strict=True):
        rg.write_image(tmp_path / "images/photo.png", photo)
        (tmp_path / "images/photo.png").rename(tmp_path / "images" / view.name)
    torch.testing.assert_close(
        pixel_errors(rg.load_capture(tmp_path).cameras), after, atol=1e-3, rtol=0
    )


def test_a_wrong_shape_is_corrected_and_right_cameras_stay(photos):
    points = TRUTH.vertices.detach()
    dented = points * (1 + 0.04 * (4 * points[:, :1]).cos() * (4 * points[:, 2:]).sin())
    result = fit(dented, VIEWS, photos, refine_shape=True)
    errors = [(each[: len(points)] - points).norm(dim=1) for each in (dented, result.mesh.vertices)]
    before, after = (each[points[:, 1].abs() < 0.6].mean() for each in errors)
    assert after < 0.4 * before
    assert pixel_errors(result.capture.cameras).mean() < 0.15


def test_right_cameras_stay_though_a_smooth_pattern_hardly_pins_them():
    truth, views = sphere(pattern()), cameras(8, 96)
    capture = rg.Capture.from_tensors(views, photograph(truth, views))
    result = rg.fit_texture(sphere(), capture, device="cpu")
    assert torch.equal(result.capture.cameras.focal.float(), views.focal)
    assert psnr(result.mesh, truth) > 48


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("refine_shape", [False, True])
def test_a_good_capture_of_soft_shades_is_left_as_it_is(refine_shape):
    truth, views = sphere(pattern(3)), cameras(6, 64)
    capture = rg.Capture.from_tensors(views, photograph(truth, views))
    # With its UVs, since rounding decides the new charts of so regular a mesh.
    result = rg.fit_texture(sphere(torch.zeros(2, 2, 3)), capture, refine_shape=refine_shape)
    assert max(photo.shift for photo in result.photos) == 0
    torch.testing.assert_close(result.mesh.vertices[: len(truth.vertices)], truth.vertices)
    assert psnr(result.mesh, truth) > 53


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("falloff", "least"), [(0.1, 38), (0.5, 26)])
def test_vignetting_on_soft_shades_does_not_move_the_mesh(falloff, least):
    truth, views = sphere(pattern(2)), cameras(6, 128)
    capture = rg.Capture.from_tensors(views, vignetted(photograph(truth, views), falloff))
    result = rg.fit_texture(sphere(torch.zeros(2, 2, 3)), capture, size=128)
    assert result.misplacement == 0
    assert psnr(result.mesh, truth) > least


def placed(mesh, scale=1, shift=0):
    return NormalizedMesh(rg.Mesh(scale * mesh.vertices.detach() + shift, mesh.faces), "cpu")


def atlas_of(mesh):
    return make_atlas(mesh, placed(mesh), torch.ones(len(mesh.faces)), 256, 1, 256)


def test_light_that_moves_with_the_camera_does_not_favour_a_small_mesh():
    faint = lumpy(sphere(rg.srgb_to_linear(0.35 + 0.3 * rg.linear_to_srgb(pattern(24)))))
    views, ramp = cameras(10, 128), torch.linspace(-1, 1, 128).exp()[:, None]
    capture = rg.Capture.from_tensors(views, ramp * photograph(faint, views)[..., :3])
    atlas, right, small = atlas_of(faint), placed(faint), placed(faint, scale=0.85)
    assert not is_spoilt(atlas, (small, capture.views), (right, capture.views), moves_mesh=True)


@pytest.mark.parametrize(("shift", "is_kept"), [(0, True), (0.022, False)])
def test_a_move_must_prove_itself_on_a_faint_pattern(shift, is_kept):
    faint, views = sphere(0.3 + 0.3 * pattern()), cameras(10, 96)
    photos = rg.Capture.from_tensors(views, photograph(faint, views)).views
    atlas, given, moved = atlas_of(faint), placed(faint, shift=0.025), placed(faint, shift=shift)
    assert is_spoilt(atlas, (given, photos), (moved, photos), moves_mesh=True) != is_kept


def test_a_small_print_that_does_not_line_up_counts_as_disagreement():
    paper = torch.full((64, 128, 3), 0.6)
    paper[30:33, 0:3] = 0.02
    truth, views = sphere(paper), cameras(10, 96)
    photos = rg.Capture.from_tensors(views, photograph(truth, views)).views
    atlas, right, off = atlas_of(truth), placed(truth), placed(truth, shift=0.025)
    assert agree_closely(atlas, right, photos)
    assert not agree_closely(atlas, off, photos)


def test_a_mesh_that_is_out_of_place_is_mended_with_a_warning(photos):
    shift = torch.tensor([0.03, -0.02, 0.02])
    with_stray = torch.cat([TRUTH.vertices, torch.tensor([[100.0, 0, 0]])])
    with pytest.warns(UserWarning, match=r"stands (1\.9|2\.\d)% of its size"):
        mesh = fit(with_stray + shift, VIEWS, photos).mesh
    mesh.vertices = mesh.vertices - shift
    assert psnr(mesh, TRUTH) > 31


@pytest.mark.slow
@pytest.mark.parametrize(
    "generator", [0.04 * torch.eye(3), torch.tensor([[0, -0.06, 0], [0.06, 0, 0], [0, 0, 0]])]
)
def test_a_scaled_or_rotated_mesh_moves_to_the_cameras(photos, generator):
    points = TRUTH.vertices.detach()
    wrong = points @ generator.matrix_exp()
    with pytest.warns(UserWarning, match="it is moved there"):
        result = fit(wrong, VIEWS, photos, refine_shape=True)
    before, after = ((v[: len(points)] - points).norm(dim=1) for v in (wrong, result.mesh.vertices))
    assert after.mean() < 0.25 * before.mean()
    assert pixel_errors(result.capture.cameras).mean() < 0.15


@pytest.mark.slow
def test_a_misplacement_that_outlasts_the_attempts_is_admitted(photos, monkeypatch):
    monkeypatch.setattr(refine, "_MOST_MOVES", 0)
    with pytest.warns(UserWarning, match="line up poorly"):
        fit(TRUTH.vertices + 0.03, VIEWS, photos)


@pytest.mark.parametrize(
    ("remainders", "attempts", "is_placed"),
    [
        ([(0.001, 0.4), (0.0005, 0.1)], 3, True),  # small, but worth another move
        ([(0.002, 0.15)] * 6, 7, True),  # a rough scan, whose error is no misplacement
        ([(0.002, 0.6)] * 6, 7, False),
    ],
)
def test_when_the_moves_of_a_mesh_end(remainders, attempts, is_placed):
    found, made = [(0.02, 0.9), *remainders], []

    def attempt(world_from_mesh):
        distance, explained = found[len(made)]
        move = torch.eye(4).double()
        move[0, 3] = 2 * distance  # of a ball that is 2 wide
        made.append(Placement(move, move, distance**2, explained))
        return refine._Attempt(None, world_from_mesh, made[-1])

    assert refine._placed(sphere(), attempt)[1] == is_placed
    assert len(made) == attempts


def test_subdivision_leaves_no_cracks_and_changes_no_picture():
    mesh = sphere(pattern(), rings=4)
    geometry = NormalizedMesh(mesh, torch.device("cpu"))
    upper = mesh.vertices[mesh.faces].mean(1)[:, 1] > 0
    subdivision = Subdivision(geometry, upper, 0.2 / geometry.unit)
    fine = subdivision.of_mesh(mesh)
    corners = fine.vertices[fine.faces]
    assert (corners - corners.roll(1, 1)).norm(dim=2)[upper[subdivision.parents]].max() <= 0.2
    assert len(fine.faces) < 0.7 * len(
        Subdivision(geometry, upper | True, 0.2 / geometry.unit).parents
    )
    after = NormalizedMesh(fine, torch.device("cpu"))
    torch.testing.assert_close(after.areas.sum(), geometry.areas.sum())
    mesh.texture.bias = -9.0
    torch.testing.assert_close(
        photograph(fine, VIEWS[:2]), photograph(mesh, VIEWS[:2]), atol=1e-3, rtol=0
    )


def test_no_step_turns_a_face_over():
    rest = NormalizedMesh(sphere(), torch.device("cpu"))
    shape, lattice = ShapeCorrections(rest), Lattice(rest, 0.02)
    steps = 0.006 * torch.randn(len(lattice), 3)

    def turned(geometry):
        return ((geometry.normals * rest.normals).sum(1) < 0).any()

    assert turned(rest.with_vertices(rest.vertices + lattice.at_vertices(steps)))
    shape.move(lattice, steps)
    assert shape.offsets.any()
    assert not turned(shape.geometry())
