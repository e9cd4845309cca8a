"""The fit against known textures, under each fault that real captures have."""

import warnings
from dataclasses import replace

import pytest
import torch
from model_files import assert_near, normals_seen
from synthetic import RED, TRUTH, cameras, pattern, photograph, psnr, sphere, write_capture

import rastergrad as rg
from rastergrad.fitting.ranks import Ranks
from rastergrad.fitting.texture import batches, detail
from rastergrad.render.camera import rigid_transform

pytestmark = [
    pytest.mark.filterwarnings("error:.*poorly"),
    pytest.mark.usefixtures("either_cameras"),
]


def fit(mesh, views, photos, **options):
    return rg.fit_texture(mesh, rg.Capture.from_tensors(views, photos), **{"size": 128, **options})


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Real devices only: a whole fit takes minutes in Triton's interpreter."""
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


@pytest.mark.parametrize("projection", ["perspective", "orthographic"])
def test_recovers_a_texture_at_the_size_that_the_photos_support(projection):
    views = cameras(projection=projection)
    result = fit(sphere(), views, photograph(TRUTH, views), size=None, hold_out=5)
    assert psnr(result.mesh, TRUTH) > 33
    assert len(result.mesh.texture.image) in (128, 256)
    assert [k for k, photo in enumerate(result.photos) if photo.held_out] == [4, 9]
    assert result.psnr(held_out=True) > 33


def test_held_out_photos_do_not_enter_the_fit(shoot):
    views, photos = shoot
    spoiled = photos.clone()
    spoiled[4::5, ..., :3] = spoiled[4::5, ..., :3].flip(-1)
    clean, other = (fit(sphere(), views, p, hold_out=5, device="cpu") for p in (photos, spoiled))
    assert torch.equal(clean.mesh.texture.image, other.mesh.texture.image)
    assert other.psnr(held_out=True) < clean.psnr(held_out=True) - 10


def test_exposure_and_white_balance(shoot):
    views, photos = shoot
    log_gains = 0.4 * torch.randn(10, 1).sign() + 0.2 * torch.randn(10, 3)
    gains = (log_gains - log_gains.quantile(0.5, 0)).exp()
    result = fit(sphere(), views, photos[..., :3] * gains[:, None, None])
    assert psnr(result.mesh, TRUTH) > 33
    torch.testing.assert_close(
        torch.tensor([p.gain for p in result.photos]), gains, rtol=0.05, atol=0
    )


def test_a_passer_by_does_not_end_up_on_the_object():
    views = cameras(16)
    photos = photograph(TRUTH, views)
    photos[[0, 5, 11], 10:54, 24:40, :3] = torch.tensor([1.0, 0.0, 1.0])
    assert psnr(fit(sphere(), views, photos).mesh, TRUTH) > 33


def test_more_photos_do_not_soften_what_a_near_one_shows():
    """The far ones are a pixel or two off."""
    corners = torch.tensor([[-0.5, -0.5, 0], [0.5, -0.5, 0], [0.5, 0.5, 0], [-0.5, 0.5, 0]])
    faces, uv = torch.tensor([[0, 1, 2], [0, 2, 3]]), corners[:, :2] + 0.5
    wall = rg.Mesh(corners, faces, uv=uv, texture=0.1 + 0.4 * (pattern(32)[:, :256] > 0.2))
    eyes = [[0.0, 0.0, distance] for distance in (1.5, 1.4, *torch.linspace(2.2, 2.6, 12).tolist())]
    views = rg.Camera.look_at(eyes, size=(192, 192))
    off = torch.randn(14, 2) * (torch.arange(14) > 1)[:, None]
    photos = photograph(wall, replace(views, center=views.center + off))
    one, many = (fit(wall, views[:n], photos[:n], size=192).mesh.texture.image for n in (1, 14))
    energies = [image[8:-8, 8:-8].diff(dim=1).square().mean() for image in (one, many)]
    assert energies[1] > 0.85 * energies[0]


def test_detail_near_the_size_of_a_pixel_survives():
    truth, views = sphere(pattern(96)), cameras(6, 256)
    result = fit(sphere(), views, photograph(truth, views), size=None)
    assert psnr(result.mesh, truth, 256) > 36.8  # a plain mean of the photos gives 35.8


@pytest.mark.parametrize("disagreement", [0.0, 0.1])
def test_grain_is_kept_as_far_as_photos_bear_it_out(disagreement):
    truth, band = 0.1 * torch.randn(4000), torch.zeros(4, 4000)
    wiener = detail.WienerFilter(4000, band.device)
    for count in 4000, *[2000] * 7:  # half of the texels are in one photo only
        grain = truth[:count] + disagreement * torch.randn(count)
        shares = torch.stack([grain, grain, grain, torch.ones(count)])
        wiener.add(torch.arange(count), shares, grain)
        band[:, :count] += shares
    mean = band[0] / band[3]
    kept = mean - wiener.excess(band, torch.zeros(4000), Ranks())
    errors = [(values - truth)[2000:].square().mean() for values in (kept, mean)]
    assert errors[0] <= 0.8 * errors[1] + 1e-10
    torch.testing.assert_close(kept[:2000], mean[:2000], atol=1e-6, rtol=0.05)


def test_background_bleed(device):
    views = cameras(6)
    photos = photograph(sphere(rg.Texture.constant(RED)), views)
    capture = rg.Capture.from_tensors(views, photos[..., :3], masks=photos[..., 3] > 0)
    image = rg.fit_texture(sphere(radius=1.03), capture, device=device).mesh.texture.image
    torch.testing.assert_close(image, torch.tensor(RED).expand_as(image), atol=2e-3, rtol=0)


def test_the_sky_stays_off_an_oversized_mesh_without_masks():
    views = cameras(3, 256, elevation=0.0)[:2]
    photos = photograph(sphere(rg.Texture.constant(RED)), views)
    with warnings.catch_warnings(action="ignore"):  # the sky within the outline lowers the PSNR
        mesh = fit(sphere(radius=1.03), views, photos[..., :3] + 0.7 * (1 - photos[..., 3:])).mesh
    assert mesh.texture.image[..., 1:].max() < 0.01


def test_a_top_that_cameras_only_graze_gets_no_dark_blotch():
    views = cameras(5, 160, elevation=0.0)
    photos = photograph(sphere(rg.Texture.constant((0.2, 0.2, 0.2))), views)[..., :3] + 0.05
    assert fit(sphere(radius=1.02), views, photos).mesh.texture.image.min() > 0.22


def test_a_branch_against_a_clipped_sky_does_not_darken_the_rim():
    square = torch.tensor([[-0.6, -0.6, 0], [0.6, -0.6, 0], [0.6, 0.6, 0], [-0.6, 0.6, 0]])
    faces = torch.tensor([[0, 1, 2], [0, 2, 3]])
    views = rg.Camera.look_at([[0.15 * k, 0, 3] for k in range(-3, 4)], size=(256, 256))
    wall = photograph(rg.Mesh(square, faces, texture=rg.Texture.constant((0.3, 0.2, 0.1))), views)
    photos = wall[..., :3] + 1 - wall[..., 3:]
    photos[0, :, :128] = 0.01
    result = fit(rg.Mesh(1.06 * square, faces), views, photos, size=256)
    front = photograph(result.mesh, views[3])[0]
    assert front[front[..., 3] == 1][:, 0].min() > 0.15


def test_overexposed_photos_do_not_dull_bright_colours():
    truth, views = sphere(1.7 * pattern()), cameras(16)
    photos = photograph(truth, views)[..., :3]
    photos[::3] = (2.5 * photos[::3]).clamp(max=1)
    assert psnr(fit(sphere(), views, photos).mesh, truth) > 36  # 33 if clipping is not heeded


def test_unfitted_texels(device, tmp_path):
    vertices = torch.tensor([[-0.5, -0.5, 0], [0.5, -0.5, 0], [0.5, 0.5, 0], [-0.5, 0.5, 0]])
    grey = rg.srgb_to_linear(torch.full((1, 1, 3), 100 / 255))
    quad = rg.Mesh(
        vertices, torch.tensor([[0, 1, 2], [0, 2, 3]]), uv=vertices[:, :2] + 0.5, texture=grey
    )
    views = rg.Camera.look_at([[0.4, 0, 2], [-0.4, 0.3, 2]], size=(32, 32))
    fit(
        quad,
        views,
        photograph(quad, views)[..., :3],
        output=tmp_path / "a.glb",
        size=256,
        device=device,
    )
    torch.testing.assert_close(
        rg.load_mesh(tmp_path / "a.glb").texture.image, grey.expand(256, 256, 3)
    )


def test_map_coordinates(shoot, tmp_path):
    views, photos = shoot
    results, mesh = [], sphere()
    # On a grid of 2⁻²⁰, so that the move itself is exact.
    vertices = (mesh.vertices.double() * 2**20).round() / 2**20
    for offset in 0.0, 4.1e6:
        move = rigid_transform(torch.eye(3)[None], torch.full((1, 3), -offset)).double()
        moved = replace(
            views.to(torch.float64), camera_from_world=views.camera_from_world.double() @ move
        )
        folder = write_capture(tmp_path / str(offset), moved, photos)
        rg.save_mesh(folder / "mesh.ply", rg.Mesh(vertices + offset, mesh.faces))
        rg.fit_texture(folder / "mesh.ply", folder, folder / "out.glb", size=128, device="cpu")
        results.append(rg.load_mesh(folder / "out.glb"))
        corners = results[-1].vertices[results[-1].faces].double()
        torch.testing.assert_close(corners, vertices[mesh.faces] + offset, atol=1e-6, rtol=0)
    near, far = (rg.linear_to_srgb(result.texture.image) for result in results)
    torch.testing.assert_close(near, far, atol=1.5 / 255, rtol=0)


def test_unseen_parts_and_seams_are_smooth():
    views = cameras(6, elevation=55.0)
    result = fit(sphere(), views, photograph(sphere(pattern(4)), views), size=256)
    assert result.coverage < 0.9
    below = photograph(result.mesh, cameras(1, 200, elevation=-80.0))[0, 45:155, 45:155]
    colors = rg.linear_to_srgb(below[..., :3])
    assert 0.2 < colors.min() < colors.max() < 0.75
    assert max(colors.diff(dim=0).abs().max(), colors.diff(dim=1).abs().max()) < 0.04


def test_a_thin_wall_keeps_its_two_colours():
    square = torch.tensor([[-0.5, -0.5, 0], [0.5, -0.5, 0], [0.5, 0.5, 0], [-0.5, 0.5, 0]])
    faces = torch.tensor([[0, 1, 2], [0, 2, 3], [6, 5, 4], [7, 6, 4]])
    colors = torch.tensor([RED, RED[::-1]]).repeat_interleave(4, 0)
    wall = rg.Mesh(torch.cat([square, square - torch.tensor([0, 0, 1e-3])]), faces, colors=colors)
    views = cameras(6)
    photos = photograph(wall, views)
    error = (photograph(fit(wall, views, photos).mesh, views) - photos).abs()
    inner = -torch.max_pool2d(-photos[..., 3], 7, 1, 3) > 0  # outlines are filled, not seen
    assert error[inner].mean() < 0.005


def test_streamed_photos_give_the_same_texture_as_kept_ones(shoot, monkeypatch):
    kept = fit(sphere(), *shoot, device="cpu").mesh.texture.image
    monkeypatch.setitem(batches.KEPT_BYTES, "cpu", 400_000)
    assert torch.equal(fit(sphere(), *shoot, device="cpu").mesh.texture.image, kept)


def test_batches_give_the_same_fit_as_single_photos(device, monkeypatch):
    """With two sizes, and a focal length of its own for each photo."""
    views = []
    for size, count in (64, 7), (80, 5):
        shots = cameras(count, size, azimuth=size)
        shots = replace(shots, focal=shots.focal * torch.linspace(0.9, 1.3, count)[:, None])
        photos = photograph(TRUTH, shots)[..., :3] * (0.7 + 0.6 * torch.rand(count, 1, 1, 3))
        views += rg.Capture.from_tensors(shots, photos).views
    results = []
    for items in 1, 1 << 24:
        monkeypatch.setitem(batches.BATCH_PIXELS, torch.device(device).type, items)
        monkeypatch.setitem(batches.BATCH_ITEMS, torch.device(device).type, items)
        results.append(rg.fit_texture(TRUTH, rg.Capture(views), size=128, device=device))
    single, together = ([(p.coverage, p.psnr, *p.gain) for p in r.photos] for r in results)
    torch.testing.assert_close(together, single, atol=0, rtol=2e-3)
    torch.testing.assert_close(*(r.mesh.texture.image for r in results), atol=2e-3, rtol=0)


def test_deterministic_mode(shoot, cuda, deterministic):
    first, second = (fit(sphere(), *shoot, device=cuda).mesh.texture.image for _ in range(2))
    assert torch.equal(first, second)


def test_a_photo_of_something_else_is_skipped(shoot):
    views, photos = shoot
    poses = views.camera_from_world.clone()
    poses[3, 0, 3] = 50
    with pytest.warns(UserWarning, match="view 3 is skipped"):
        result = fit(sphere(), replace(views, camera_from_world=poses), photos)
    assert result.skipped == {"view 3": "the mesh is not in view"}


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"size": 10**6}, "size"),
        ({"pages": 0}, "pages"),
        ({"hold_out": 1}, "hold_out"),
        ({"device": "tpu"}, "device"),
    ],
)
def test_bad_options(shoot, option, message):
    with pytest.raises(ValueError, match=f"fit_texture: {message}"):
        fit(sphere(), *shoot, **option)


def test_each_step_keeps_its_total_and_reaches_it(shoot):
    told = []
    fit(sphere(), *shoot, progress=lambda *step: told.append(step))
    ends = {step: done for step, done, _ in told}
    assert "Aligning photos" in ends
    assert {(step, total) for step, _, total in told} == set(ends.items())


def test_what_cannot_succeed_is_refused_before_the_fit(tmp_path):
    views, steps = cameras(2, projection="orthographic"), []
    options = {"save_cameras": tmp_path, "progress": lambda *step: steps.append(step)}
    with pytest.raises(rg.FileError, match="cannot hold orthographic"):
        fit(sphere(), views, torch.zeros(2, 64, 64, 3), **options)
    assert not steps
    with pytest.raises(ValueError, match="has no photos"):
        rg.fit_texture(sphere(), rg.Capture([]))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "least"), [("banana", 26.4), ("buddha", 23.3)])
def test_real_captures(data, name, least):
    folder = data / "captures" / name
    assert rg.fit_texture(folder / "mesh.ply", folder, hold_out=4).psnr(held_out=True) > least


def test_mixed_winding_changes_nothing(shoot):
    clean = sphere()
    faces = clean.faces.flip(1).where(torch.rand(len(clean.faces), 1) < 1 / 3, clean.faces)
    mixed = rg.Mesh(clean.vertices, faces, normals=clean.vertices)
    first, second = (fit(mesh, *shoot, size=64).mesh for mesh in (clean, mixed))
    assert psnr(second, TRUTH) == pytest.approx(psnr(first, TRUTH), abs=0.3)
    assert_near(normals_seen(second), normals_seen(mixed), 1e-4)
