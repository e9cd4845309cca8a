"""Known values come back from images alone, under default settings."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import rastergrad as rg
from benchmarks.gradients import cube

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def potato():
    """A lumpy ball with smooth colours and no symmetry."""
    ball = rg.sphere(2)
    x, y, z = ball.vertices.detach().T
    vertices = torch.stack(
        [x + 0.3 * y * y, 0.7 * y + 0.2 * (3 * x).sin(), 0.5 * z + 0.2 * x * y], 1
    )
    return rg.Mesh(vertices, ball.faces, colors=0.5 + 0.5 * ball.vertices.detach()).requires_grad_(
        False
    )


def minimise(loss, parameters, steps, lr):
    optimizer = torch.optim.Adam(parameters, lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        schedule.step()


def degrees_between(a, b):
    return float(F.cosine_similarity(a.detach().cpu(), b, 0).clamp(max=1).acos().rad2deg())


def test_pose_from_20_degrees_off():
    scene = rg.Scene(potato=potato()).to(DEVICE)
    cameras = rg.Camera.orbit(scene.bounds, 3, size=(48, 48))
    photos = scene.render(cameras).color
    pose = scene.poses.potato = rg.Pose.from_axis_angle((1, 2, 1), 20, (0.1, -0.1, 0.1)).to(DEVICE)
    parameters = [pose.rotation.requires_grad_(), pose.translation.requires_grad_()]
    minimise(lambda: F.mse_loss(scene.render(cameras).color, photos), parameters, 80, 0.02)
    assert 2 * degrees_between(pose.rotation, torch.tensor([1.0, 0, 0, 0])) < 1
    assert pose.translation.norm() < 0.02


def test_a_painted_cube_that_fills_the_view():
    scene = rg.Scene(cube=cube(1.5, painted=True)).to(DEVICE)
    camera = rg.Camera.look_at((4.6, 4.4, 4.8), size=(48, 48), fov=18)
    photo = scene.render(camera)
    assert photo.alpha.all()
    pose = scene.poses.cube = rg.Pose.from_axis_angle((1, -2, 1), 12).to(DEVICE)
    parameters = [pose.rotation.requires_grad_()]
    minimise(
        lambda: F.mse_loss(scene.render(camera).color, photo.color.detach()), parameters, 60, 0.02
    )
    assert 2 * degrees_between(pose.rotation, torch.tensor([1.0, 0, 0, 0])) < 1


def test_focal_length():
    scene = rg.Scene(potato=potato()).to(DEVICE)
    truth = rg.Camera.orbit(scene.bounds, 2, size=(48, 48))
    photos, zoom = scene.render(truth).color, torch.tensor(0.7, device=DEVICE, requires_grad=True)

    def loss():
        cameras = dataclasses.replace(truth, focal=zoom * truth.focal)
        return F.mse_loss(scene.render(cameras).color, photos)

    minimise(loss, [zoom], 80, 0.03)
    assert float(zoom.detach()) == pytest.approx(1, abs=0.005)


def test_light_direction():
    truth = torch.tensor([1.0, 2.0, 1.5])
    scene = rg.Scene(potato=potato(), lights=[rg.DirectionalLight(truth)]).to(DEVICE)
    cameras = rg.Camera.orbit(scene.bounds, 2, size=(32, 32))
    photos = scene.render(cameras).color
    light = scene.lights[0] = rg.DirectionalLight((-1.0, 0.0, 1.0)).to(DEVICE)
    parameters = [light.direction.requires_grad_()]
    minimise(lambda: F.mse_loss(scene.render(cameras).color, photos), parameters, 100, 0.1)
    assert degrees_between(light.direction, truth) < 1


@pytest.mark.slow
def test_spots_shape_from_a_sphere(data):
    spot = rg.Scene(cow=rg.load_mesh(data / "meshes/spot/spot_triangulated.obj")).to(DEVICE)
    heights = 60 * torch.linspace(-1, 1, 4).repeat(6)
    cameras = rg.Camera.orbit(spot.bounds, 24, size=(128, 128), elevation=heights)
    with torch.no_grad():
        masks = spot.render(cameras).alpha
    scene = rg.Scene(cow=rg.sphere(4, 0.6).requires_grad_(False)).to(DEVICE)
    shape = rg.smooth_steps(scene.cow)

    def loss():
        views = torch.randperm(24)[:6].tolist()
        error = F.mse_loss(scene.render(cameras[views]).alpha, masks[views])
        return error + 0.003 * rg.normal_consistency_loss(scene.cow)

    minimise(loss, [shape], 500, 0.1)
    unseen = rg.Camera.orbit(spot.bounds, 7, size=(256, 256), azimuth=11, elevation=33)
    with torch.no_grad():
        found, truth = scene.render(unseen).alpha > 0, spot.render(unseen).alpha > 0
    overlap = float((found & truth).sum() / (found | truth).sum())
    print(f"IoU on unseen views: {overlap:.4f}")
    assert overlap >= 0.97


@pytest.mark.slow
def test_spots_texture_and_cameras_together(data):
    cow = rg.load_mesh(data / "meshes/spot/spot_triangulated.obj").to(DEVICE)
    truth, photos, masks = rg.photograph(cow, 12, 128).batch(128, like=cow.vertices)
    scene, unseen = rg.Scene(cow=cow), rg.Camera.orbit(cow.bounds, 3, size=(192, 192), azimuth=100)
    wanted = scene.render(unseen)
    centre, extent = cow.bounds.mean(0), float(cow.bounds.diff(dim=0).norm())
    cameras = truth.moved(0.06 * torch.randn(12, 3), 0.02 * extent * torch.randn(12, 3), centre)
    cow.texture = rg.Texture.constant((0.3, 0.3, 0.3), size=(256, 256))
    turn, shift = (torch.zeros(12, 3, device=DEVICE, requires_grad=True) for _ in range(2))

    def loss():
        image = scene.render(cameras.moved(turn, shift, centre))
        return F.mse_loss(image.color, photos * masks) + F.mse_loss(image.alpha, masks)

    def degrees_off():
        rotations = (c.camera_from_world[:, :3, :3] for c in (cameras.moved(turn, shift), truth))
        return 2 * (torch.sub(*rotations).detach().norm(dim=(1, 2)) / 8**0.5).asin().rad2deg()

    assert degrees_off().mean() > 5
    rates = {cow.texture.image: 0.02, turn: 0.005, shift: 0.002 * extent}
    minimise(loss, [{"params": [tensor], "lr": rate} for tensor, rate in rates.items()], 200, 0.02)
    print(f"degrees off: {degrees_off().mean():.2f} on average")
    assert degrees_off().mean() < 0.2
    assert rg.psnr(scene.render(unseen).color, wanted.color, wanted.alpha) > 30
