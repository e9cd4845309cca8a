"""The built-in models, their photos, and the pictures and measures that the examples use."""

import math

import pytest
import torch
from PIL import Image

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


def test_photos_hold_straight_colour_and_the_silhouette():
    ball = rg.sphere(2)
    cameras, photos, masks = rg.photograph(ball, 3, 24).batch(24, like=ball.vertices)
    image = rg.TextureRenderer()(ball, cameras)
    torch.testing.assert_close((photos * masks, masks), image[:2], atol=1e-4, rtol=0)


def test_psnr_is_in_srgb_and_within_the_mask():
    reference = rg.srgb_to_linear(torch.full((2, 2, 3), 0.5))
    image = rg.srgb_to_linear(torch.tensor([0.6, 0.5]).view(2, 1, 1).expand(2, 2, 3))
    assert rg.psnr(image, reference) == pytest.approx(20 + 10 * math.log10(2), abs=1e-3)
    top = torch.tensor([True, False]).view(2, 1, 1).expand(2, 2, 1)
    assert rg.psnr(image, reference, top) == pytest.approx(20, abs=1e-3)
    with pytest.raises(ValueError, match=r"psnr: mask must be \[2, 2, 1\], got \[2, 2\]"):
        rg.psnr(image, reference, top[..., 0])


def test_iou():
    assert rg.iou(torch.tensor([1, 0.9, 0.1, 0]), torch.tensor([0, 1, 1, 0])) == pytest.approx(
        1 / 3
    )


def test_a_solid_mask_drops_the_rim_and_specks():
    alpha, expected = torch.zeros(2, 1, 40, 40, 1)
    alpha[:, 10:30, 10:30], alpha[:, 3:6, 3:6], expected[:, 12:28, 12:28] = 1, 1, 1
    assert torch.equal(rg.solid_mask(alpha), expected > 0)


def test_a_montage_lays_panels_across_and_batches_down():
    colors = torch.rand(2, 1, 1, 3).expand(-1, 10, 30, -1).requires_grad_()
    picture = rg.montage({"Two": colors, "Mask": torch.zeros(10, 30, 1)}, zoom=2)
    heading, (left, right) = picture[:-48], picture[-48:].chunk(2, 1)
    assert heading.min() < 0.2
    assert torch.equal(left[[12, 36], 32], colors[:, 0, 0])
    assert right[[12, 36], 32].tolist() == [[0, 0, 0], [1, 1, 1]]
    assert rg.montage({"A title that is wider than its image": colors}).shape[1] > 200
    with pytest.raises(ValueError, match=r"the panel 'Depth' must be .*, got \[2, 10, 30\]"):
        rg.montage({"Depth": torch.zeros(2, 10, 30)})


def test_a_gif_holds_its_frames_in_srgb(tmp_path):
    frames = [torch.full((4, 6, 3), value) for value in (0.0, 0.5)]
    rg.write_gif(tmp_path / "new/loop.gif", iter(frames), seconds=1)
    with Image.open(tmp_path / "new/loop.gif") as animation:
        animation.seek(1)
        assert (animation.n_frames, animation.info["duration"]) == (2, 500)
        assert animation.convert("RGB").getpixel((5, 3)) == (188, 188, 188)


@pytest.mark.parametrize(
    ("name", "sides", "message"),
    [("a.gif", [], "needs frames"), ("a.png", [2], "as a .gif"), ("a.gif", [2, 3], "each frame")],
)
def test_a_bad_gif_is_not_written(tmp_path, name, sides, message):
    with pytest.raises(ValueError, match=message):
        rg.write_gif(tmp_path / name, [torch.zeros(side, side, 3) for side in sides])
    assert not list(tmp_path.iterdir())
