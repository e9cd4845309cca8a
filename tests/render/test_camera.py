import dataclasses
import math

import pytest
import torch
from harness import quad

import rastergrad
from rastergrad import Camera, Mesh, TextureRenderer


def pixels(cameras, points):
    clip = cameras.project(points)
    return (clip[..., :2] / clip[..., 3:] + 1) * torch.tensor(cameras.size[::-1]) / 2


def test_opencv_centres_are_at_integers():
    intrinsics = torch.tensor([[10.0, 2.0, 4.0], [0.0, 12.0, 3.0], [0.0, 0.0, 1.0]])
    rotation, translation = (
        rastergrad.Pose(torch.randn(4)).matrix[:3, :3],
        torch.tensor([0.0, 1, 9]),
    )
    cameras = Camera.from_opencv(intrinsics, rotation, translation, (7, 9))
    points = torch.cat(
        [torch.randn(5, 3), (rotation.T @ (torch.tensor([0, 0, 2.0]) - translation))[None]]
    )
    expected = (points @ rotation.T + translation) @ intrinsics.T
    found = pixels(cameras, points)[0]
    torch.testing.assert_close(found, expected[:, :2] / expected[:, 2:] + 0.5)
    assert found[-1].tolist() == pytest.approx([4.5, 3.5], abs=1e-4)  # column 4, row 3
    torch.testing.assert_close(cameras.position[0], -rotation.T @ translation)


@pytest.mark.parametrize(
    "projection",
    [
        [[1.5, 0, 0.2, 0], [0, 2, -0.1, 0], [0, 0, -21 / 19, -40 / 19], [0, 0, -1, 0]],
        [[0.5, 0, 0, 0.2], [0, 0.7, 0, -0.1], [0, 0, -2 / 19, -21 / 19], [0, 0, 0, 1]],
    ],
)
def test_opengl_images_come_out_upright(projection):
    projection, view = torch.tensor(projection), rastergrad.Pose(torch.randn(4), (0, 0, -6)).matrix
    cameras, points = Camera.from_opengl(view, projection, (30, 40)), torch.randn(6, 3)
    clip = torch.cat([points, torch.ones(6, 1)], 1) @ (projection @ view).T
    x, y = (clip[:, :2] / clip[:, 3:]).T
    torch.testing.assert_close(
        pixels(cameras, points)[0], torch.stack([20 + 20 * x, 15 - 15 * y], 1)
    )
    assert (cameras.near, cameras.far) == pytest.approx((1, 20), rel=1e-5)
    with pytest.raises(ValueError, match="transposed"):
        Camera.from_opengl(view, projection.T, (30, 40))


def test_look_at_puts_up_on_top_and_survives_looking_straight_down():
    cameras = Camera.look_at([(0, 0, 5), (0, 5, 0)], size=(10, 20), fov=90)
    found = pixels(cameras, torch.tensor([[0.0, 0, 0], [5, 0, 0], [0, 4, 0]]))
    assert found[0].flatten().tolist() == pytest.approx([10, 5, 15, 5, 10, 1])
    assert found[1, 0].tolist() == pytest.approx([10, 5])
    torch.testing.assert_close(cameras.camera_from_world.det(), torch.ones(2))


@pytest.mark.parametrize("projection", ["perspective", "orthographic"])
@pytest.mark.parametrize("up", [(0, 1, 0), (0, 0, 1)])
def test_orbit_sees_the_whole_box(projection, up):
    bounds = torch.tensor([[1.0, 2, 3], [4, 5, 5]])
    cameras = Camera.orbit(bounds, 5, size=(40, 20), up=up, projection=projection)
    found = pixels(cameras, torch.cartesian_prod(*bounds.T)) / torch.tensor([20, 40])
    assert len(cameras) == 5
    assert 0.3 < (found - 0.5).abs().max() < 0.5
    heights = (cameras.position - bounds.mean(0)) @ torch.tensor(up).float()
    torch.testing.assert_close(heights, heights[:1].expand(5).abs())


def test_rays_pass_through_pixel_centres():
    cameras = Camera.look_at(torch.randn(2, 3), size=(3, 4))
    directions, derivatives = cameras.rays()
    found = pixels(cameras, (cameras.position[:, None, None] + 2 * directions).flatten(1, 2))
    expected = torch.cartesian_prod(torch.arange(3.0), torch.arange(4.0)).flip(1) + 0.5
    torch.testing.assert_close(found, expected.expand(2, -1, -1), atol=1e-4, rtol=0)
    torch.testing.assert_close(directions.diff(dim=2), derivatives[:, :, 1:, :, 0])


def test_every_field_is_differentiable():
    base, points = (
        Camera.look_at((1, 2, 3), size=(8, 6)).to(torch.float64),
        torch.randn(4, 3).double(),
    )

    def project(pose, focal, center):
        return Camera(pose, focal, center, base.size).project(points)

    fields = base.camera_from_world, base.focal, base.center
    assert torch.autograd.gradcheck(project, [field.clone().requires_grad_() for field in fields])


def walls(depths, device):
    """Walls across the z axis, each coloured by its number."""
    clip, faces, _ = quad(half=1000.0)
    vertices = torch.cat([clip[0, :, :3] + torch.tensor([0, 0, z]) for z in depths])
    faces = torch.cat([faces + 4 * i for i in range(len(depths))])
    numbers = torch.arange(1.0, len(depths) + 1).repeat_interleave(4)[:, None]
    return Mesh(vertices, faces, colors=numbers).to(device)


@pytest.mark.parametrize("make", [Camera.perspective, Camera.orthographic])
@pytest.mark.parametrize("depths", [(100.001, 100.0), (100.0, 1.0, 2.0)])
def test_the_nearest_wall_wins(device, make, depths):
    cameras = make(torch.eye(4)[None], (6, 6))
    image = TextureRenderer()(walls(depths, device), cameras)
    assert (image.color == 2).all()
    torch.testing.assert_close(image.depth, torch.full_like(image.depth, min(depths)))
    beyond = TextureRenderer()(walls(depths, device), dataclasses.replace(cameras, far=0.9))
    assert (beyond.alpha == 0).all()
    assert (beyond.depth == 0).all()


def test_a_floor_that_passes_under_the_camera(device):
    vertices = torch.tensor([[-100.0, 1, -5], [100, 1, -5], [100, 1, 50], [-100, 1, 50]])
    cameras = Camera.perspective(torch.eye(4)[None], (32, 32), fov=90, near=0.1)
    image = TextureRenderer()(Mesh(vertices, quad()[1]).to(device), cameras)
    assert (image.alpha[0, 16:] == 1).all()
    assert (image.alpha[0, :16] == 0).all()
    expected = 1 / ((2 * torch.arange(16.0, 32) + 1) / 32 - 1)
    torch.testing.assert_close(
        image.depth[0, 16:].cpu(), expected[:, None].expand(16, 32), rtol=1e-4, atol=0
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"near": 0.0}, "near must be less than far, and positive"),
        ({"far": math.nan}, "near must be less than far"),
        ({"focal": torch.ones(2)}, r"focal must be \[B, 2\], got \[2\]"),
        ({"focal": torch.ones(3, 2)}, "batches must be equal or 1"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(Camera.look_at(torch.randn(2, 3), size=(4, 4)), **changes)


def test_moved_cameras_swing_about_the_pivot_and_then_shift():
    pivot, shift = torch.tensor([1.0, 2, 3]), torch.tensor([[0.0, 0, 0], [0, 0.5, 0]])
    camera = Camera.look_at((1, 2, 7), pivot, size=(4, 4))
    moved = camera.moved(torch.tensor([0, math.pi / 2, 0]), shift, pivot)
    expected = Camera.look_at(torch.tensor([5.0, 2, 3]) + shift, pivot + shift, size=(4, 4))
    torch.testing.assert_close(moved.camera_from_world, expected.camera_from_world)


@pytest.mark.parametrize("reach", [0.0, 1.0])
def test_moved_cameras_have_the_right_gradients(reach):
    camera = Camera.look_at([(1, 2, 7), (3, 0, 1)], size=(4, 4)).to(torch.float64)
    motion = [(reach * torch.randn(2, 3).double()).requires_grad_() for _ in range(3)]
    assert torch.autograd.gradcheck(lambda *m: camera.moved(*m).camera_from_world, motion)
