import copy
import math
import sys
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from harness import quad, relative_error
from model_files import CUBE, CUBE_FACES, mesh_of

import rastergrad as rg
from rastergrad import Camera, Material, Mesh, PointCloud, Pose, Scene, Texture
from rastergrad.ops.runtime.tape import recording

FRONT = Camera.look_at((0, 0, 5), size=(8, 8), extent=2.0)


def wall(z, color, opacity=None, half=2.0, **material):
    """Its front faces the camera `FRONT`."""
    clip, faces, _ = quad(z, half)
    opacity = None if opacity is None else Texture.constant([opacity])
    paint = Material(Texture.constant(color), opacity=opacity, **material)
    return Mesh(clip[0, :, :3], faces.flip(1), materials=[paint])


def dot(z, color, opacity=1.0):
    """A point so large that it is flat across the view."""
    return PointCloud(
        torch.tensor([[0.0, 0, z]]), torch.tensor([color]), radii=1e3, opacities=opacity
    )


def middle(image):
    return image[0, 4, 4].tolist()


def everything():
    """Every kind of thing, each seen by `ORBIT`."""
    ball = rg.sphere(1, 0.6)
    uv = ball.vertices[:, :2].detach() + 0.5
    glass = Material(
        Texture(torch.rand(4, 4, 3)), opacity=Texture(torch.rand(2, 2, 1)), specular=0.5
    )
    scene = Scene(
        ball=Mesh(ball.vertices.detach(), ball.faces, uv=uv, materials=[glass]),
        rock=Mesh(0.7 * ball.vertices.detach(), ball.faces, colors=torch.rand(42, 3), smooth=False),
        dust=PointCloud(torch.randn(12, 3) / 2, torch.rand(12, 3), radii=0.25, opacities=0.7),
        lights=[
            rg.AmbientLight(),
            rg.DirectionalLight((1, 2, 3)),
            rg.PointLight((0, 2, 2), (3, 2, 1)),
            rg.SphericalHarmonicLight(0.2 * torch.rand(9, 3)),
        ],
        background=rg.Environment(torch.rand(6, 2, 2, 3)),
    )
    scene.poses.rock = Pose.from_axis_angle((1, 1, 0), 30, (0.5, 0.1, 0))
    return scene


ORBIT = Camera.look_at((0.4, 0.5, 3), size=(12, 14))


def test_meshes_and_points_hide_and_show_each_other(device):
    scene = Scene(
        far_dot=dot(-2, [0.0, 0, 9]),
        back=wall(-1, (0, 0, 1)),
        mid_dot=dot(0, [0.0, 1, 0], 0.5),
        glass=wall(1, (1, 0, 0), opacity=0.25),
        near_dot=dot(2, [1.0, 1, 1], 0.2),
    ).to(device)
    image = scene.render(FRONT, object_ids=True)
    shares = torch.tensor([0.2, 0.8 * 0.25, 0.6 * 0.5, 0.3])
    assert middle(image.color) == pytest.approx((shares[0] + shares[1:]).tolist(), abs=1e-5)
    assert middle(image.alpha) == pytest.approx([1])
    assert middle(image.depth) == pytest.approx(
        float(shares @ torch.tensor([3.0, 4, 5, 6])), rel=1e-5
    )
    assert scene.names[middle(image.object_id)] == "near_dot"


def test_every_layer_is_peeled_unless_told_otherwise():
    scene = Scene(**{f"pane{i}": wall(i / 10, (1,), opacity=0.1) for i in range(12)})
    assert middle(scene.render(FRONT).alpha) == pytest.approx([1 - 0.9**12])
    assert middle(scene.render(FRONT, layers=2).alpha) == pytest.approx([1 - 0.9**2])


def test_an_opacity_of_one_still_feels_what_is_behind():
    scene = Scene(front=wall(1, (0.2,), opacity=1.0), back=wall(0, (0.9,)))
    scene.render(FRONT).color.mean().backward()
    assert float(scene.front.materials[0].opacity.image.grad) == pytest.approx(0.2 - 0.9)


@pytest.mark.parametrize("name", ["glass", "behind", "between"])
def test_outlines_in_and_behind_glass_match_finite_differences(name):
    scene = Scene(
        glass=wall(1, (1.0,), opacity=0.4, half=0.5),
        between=wall(0.5, (0.7,), opacity=0.5, half=0.3),
        behind=wall(0, (0.3,), half=0.45),
    )
    scene.poses.glass = Pose.from_axis_angle((0, 0, 1), 17, (0.3, 0.1, 0))
    scene.poses.between = Pose.from_axis_angle((0, 0, 1), 40, (-0.1, 0.2, 0))
    scene.poses.behind = Pose.from_axis_angle((0, 0, 1), -11, (-0.1, -0.2, 0))
    # The gradient acts half a pixel inside an outline, so outlines must be many pixels wide.
    cameras, scale = FRONT.resized((192, 192)), scene.poses[name].scale.requires_grad_()
    scene.render(cameras).color.sum().backward()
    with torch.no_grad():
        losses = []
        for value in 0.97, 1.03:
            scale.fill_(value)
            losses.append(float(scene.render(cameras, supersample=2).color.sum()))
    assert float(scale.grad) == pytest.approx((losses[1] - losses[0]) / 0.06, rel=0.06)


@pytest.mark.parametrize("smooth", [True, False])
def test_highlights_follow_the_shape_and_the_camera(smooth):
    def color(vertices, eye):
        glossy = Material(Texture.constant([0.5]), specular=1.0, shininess=4.0)
        mesh = Mesh(vertices.clone(), torch.tensor([[0, 1, 2]]), materials=[glossy], smooth=smooth)
        scene = Scene(mesh=mesh, lights=[rg.DirectionalLight((1, 2, 3))]).double()
        return scene.render(Camera.look_at(eye, size=(48, 48))).color[:, 1:-1, 1:-1]

    inputs = torch.tensor([[-9, -9, 0.3], [9, -9, -0.5], [0, 9, 1]]), torch.tensor([0.0, 0, 3])
    inputs = [tensor.double() for tensor in inputs]
    motions = [torch.randn_like(tensor) for tensor in inputs]
    _, found = torch.autograd.functional.jvp(color, tuple(inputs), tuple(motions))
    ahead, behind = (
        color(*(t + h * m for t, m in zip(inputs, motions, strict=True))) for h in (1e-6, -1e-6)
    )
    assert (found - (ahead - behind) / 2e-6).norm() < 0.01 * found.norm()


def test_poses_scale_then_turn_then_move():
    pose = Pose.from_axis_angle((0, 0, 1), 90, (1, 2, 3), scale=2.0)
    assert (pose.matrix @ torch.tensor([1.0, 0, 0, 1])).tolist() == pytest.approx(
        [1, 4, 3, 1], abs=1e-6
    )
    scene = Scene()
    scene.add("ball", rg.sphere(2), pose)
    torch.testing.assert_close(scene.bounds, torch.tensor([[-1.0, 0, 1], [3, 4, 5]]))


def test_a_cloud_alone_is_what_its_renderer_draws():
    for options in {"radii": 0.2}, {"radii": 2.0, "radius_unit": "pixels"}:
        cloud = PointCloud(torch.randn(30, 3) / 2, torch.rand(30, 3), **options)
        found, expected = Scene(cloud=cloud).render(ORBIT), rg.PointRenderer()(cloud, ORBIT)
        torch.testing.assert_close(found[:3], expected[:3], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("light", "expected"),
    [
        (rg.AmbientLight(0.3), 0.15),
        (rg.DirectionalLight((0, 0, 9)), 0.5 + 0.25),
        (rg.DirectionalLight((3**0.5, 0, 1)), 0.5 * (0.5 + 0.25 * math.cos(math.pi / 6) ** 2)),
        (rg.DirectionalLight((0, 0, -1)), 0),
        (rg.PointLight((0.125, -0.125, 2), 2.0), 0.75 / 2),
    ],
)
def test_lights(light, expected):
    mesh = wall(0, (0.5,), specular=0.25, shininess=2.0)
    assert middle(Scene(wall=mesh, lights=[light]).render(FRONT).color) == pytest.approx([expected])


def test_harmonic_light_is_the_integral_of_its_radiance():
    x, y, z = rg.sphere(5).vertices.detach().T
    basis = torch.stack([x * 0 + 1, y, z, x, x * y, y * z, 3 * z * z - 1, x * z, x * x - y * y])
    basis = basis / (4 * math.pi * basis.square().mean(1, keepdim=True)).sqrt()
    coefficients = torch.randn(9, 1)
    scene = Scene(ball=rg.sphere(2), lights=[rg.SphericalHarmonicLight(coefficients)])
    image = scene.render(FRONT, normals=True)
    cosines = (image.normals @ torch.stack([x, y, z])).relu()
    expected = 0.6 * 4 * (cosines * (coefficients * basis).sum(0)).mean(-1)
    assert relative_error(image.color[..., 0], expected) < 0.02


def test_normals_face_the_camera_and_a_shader_is_a_callable():
    scene = Scene(wall=wall(0, (0.5,), half=0.5))
    both = Camera.look_at([(0, 0, 3), (0, 0, -3)], size=(8, 8))
    image = scene.render(both, normals=True, shader=lambda surface: surface.normal + 2)
    assert image.normals[:, 4, 4].tolist() == [[0, 0, 1], [0, 0, -1]]
    assert image.color[:, 4, 4].tolist() == [[2, 2, 3], [2, 2, 1]]
    assert (image.color[:, 0, 0] == 0).all()


def test_backgrounds():
    glass, picture = wall(0, (1, 1, 1), opacity=0.5), torch.rand(8, 8, 3)
    image = Scene(glass=glass, background=(0, 0.5, 1)).render(FRONT)
    assert (middle(image.color), middle(image.alpha)) == ([0.5, 0.75, 1], [0.5])
    torch.testing.assert_close(Scene(background=picture).render(FRONT).color[0], picture)
    with pytest.raises(ValueError, match=r"background must be .* got \[4, 8, 3\]"):
        Scene(glass=glass, background=picture[:4]).render(FRONT)


def test_an_environment_shows_what_lies_along_each_ray():
    latitude = math.pi * (torch.arange(64.0)[:, None] + 0.5) / 64
    longitude = math.tau * ((torch.arange(128.0) + 0.5) / 128 - 0.5)
    x, z = latitude.sin() * longitude.sin(), -latitude.sin() * longitude.cos()
    panorama = torch.stack([x, latitude.cos().expand_as(x), z], -1)
    cameras = Camera.look_at(torch.randn(4, 3), size=(24, 24), fov=100)
    color = Scene(background=rg.Environment.from_panorama(panorama)).render(cameras).color
    assert (color - F.normalize(cameras.rays()[0], dim=-1)).abs().max() < 0.02


def gradients(scene, device):
    scene = copy.deepcopy(scene).to(device).requires_grad_()
    fields = [
        t.clone().requires_grad_() for t in (ORBIT.camera_from_world, ORBIT.focal, ORBIT.center)
    ]
    image = scene.render(Camera(*fields, ORBIT.size), normals=True)
    sum(part.square().sum() for part in image[:4]).backward()
    found = {name: value.grad for name, value in scene.named_parameters()}
    return found | {f"camera{i}": field.grad for i, field in enumerate(fields)}


def test_a_loss_reaches_everything_alike_on_both_schedules(device):
    scene = everything()
    with rg.ops.use_schedule("portable"):
        expected = gradients(scene, "cpu")
    unlit = {"rock.materials.0.shininess"}  # it has no highlight
    assert {name for name, grad in expected.items() if not grad.abs().sum() > 0} == unlit
    for name, grad in gradients(scene, device).items():
        assert relative_error(grad, expected[name]) < 2e-3, name


def test_state_dict_and_dtype():
    scene, other = everything(), everything()
    other.load_state_dict(scene.state_dict())
    expected = scene.render(ORBIT).color
    assert torch.equal(other.render(ORBIT).color, expected)
    in_doubles = other.double().render(ORBIT).color
    assert in_doubles.dtype == torch.float64
    assert relative_error(in_doubles, expected) < 1e-4


def test_objects_come_and_go_as_attributes():
    scene = Scene(dust=dot(0, [1.0]))
    scene.wall = wall(0, (1,))
    assert scene.names == ["wall", "dust"]
    del scene.dust
    assert list(scene.poses) == ["wall"]
    with pytest.raises(ValueError, match="name must be a free attribute, got 'render'"):
        Scene(render=scene.wall)
    with pytest.raises(ValueError, match="wall must be a Mesh, a PointCloud or Gaussians, got str"):
        Scene(wall="wall.obj")


def test_empty_objects_draw_nothing(device):
    nothing = torch.zeros(0, 3)
    scene = Scene(
        mesh=Mesh(nothing, nothing.int()), cloud=PointCloud(nothing), lights=[rg.AmbientLight()]
    )
    image = scene.to(device).requires_grad_().render(FRONT, object_ids=True)
    assert (image.alpha == 0).all()
    assert (image.object_id == -1).all()
    image.color.sum().backward()


def test_a_whole_step_reads_nothing_on_the_host(cuda):
    scene, cameras = everything().cuda().requires_grad_(), ORBIT.to(cuda)
    scene.render(cameras, layers=2).color.sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        scene.render(cameras, layers=2).color.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert scene.poses.rock.translation.grad.abs().sum() > 0


def card(half, z=0.0):
    """One opaque texture, which alone takes the fused path."""
    clip, faces, uv = quad(z, half)
    return Mesh(clip[0, :, :3], faces, uv=uv, texture=torch.rand(2, 2, 1))


@pytest.mark.parametrize("supersample", [1, 2])
@pytest.mark.parametrize("thing", [card(0.5), wall(0, (1,), half=0.5), wall(0, (1,), 0.5, 0.5)])
def test_depth_is_not_pulled_by_an_outline_against_nothing(device, thing, supersample):
    scene = Scene(thing=copy.deepcopy(thing)).to(device)
    scale = scene.poses.thing.scale.requires_grad_()
    scene.render(FRONT, supersample=supersample).depth.sum().backward()
    assert float(scale.grad) == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("fused", [True, False])
def test_depth_feels_one_surface_hide_another(device, fused):
    front, back = card(0.5, z=1), card(3.0, z=-3)
    size = torch.ones((), device=device, requires_grad=True)
    mesh = Mesh(
        torch.cat([front.vertices, back.vertices]).detach(),
        torch.cat([front.faces, back.faces + 4]),
        **({"uv": torch.rand(8, 2), "texture": torch.rand(2, 2, 1)} if fused else {}),
    ).to(device)
    grown = torch.zeros(8, 3, device=device)
    grown[:4, :2] = mesh.vertices[:4, :2].detach()
    mesh.vertices = mesh.vertices.detach() + (size - 1) * grown
    cameras = Camera.look_at((0, 0, 5), size=(32, 32), fov=2 * math.degrees(math.atan(0.25)))
    Scene(mesh=mesh).render(cameras).depth.sum().backward()
    # 64 pixels of outline, 8 pixels from the middle, each trade a depth of 8 for one of 4.
    assert float(size.grad) == pytest.approx(64 * 8 * -4, rel=1e-3)


def test_a_wall_shows_through_a_decal_in_its_own_plane(device):
    scene = Scene(decal=wall(0, (1.0,), opacity=0.25), wall=wall(0, (0.2,))).to(device)
    assert middle(scene.render(FRONT).color) == pytest.approx([0.25 + 0.75 * 0.2])


@pytest.mark.parametrize("thing", [card(0.5), wall(0, (1,), half=0.5), dot(0, [1.0])])
def test_alpha_and_depth_do_not_hang_on_colours(device, thing):
    image = Scene(thing=copy.deepcopy(thing)).to(device).render(FRONT)
    assert [part.requires_grad for part in image[:3]] == [True, False, False]


@pytest.mark.parametrize("thing", [card(0.5), wall(0, (0.5,), half=0.5)])
def test_images_may_be_edited_in_place_and_gamma_encoded(device, thing):
    scene = Scene(thing=copy.deepcopy(thing)).to(device)
    scale = scene.poses.thing.scale.requires_grad_()
    scene.render(FRONT).color.mul_(2).pow(1 / 2.2).sum().backward()
    assert 0 < float(scale.grad) < 100


def test_one_camera_serves_a_batch_of_anything():
    mesh = card(1.0)
    mesh.texture = torch.rand(2, 2, 2, 1)
    cloud = PointCloud(torch.randn(2, 5, 3), torch.rand(5, 1), radii=0.5)
    for scene in Scene(mesh=mesh), Scene(mesh=card(1.0), cloud=cloud):
        first, second = scene.requires_grad_().render(FRONT).color
        assert not torch.equal(first, second)


def test_lights_and_background_can_be_assigned_and_follow_the_objects():
    scene = Scene(wall=wall(0, (1, 1, 1), half=0.5))
    scene.lights, scene.background = [rg.AmbientLight(0.5)], rg.Environment(torch.rand(6, 1, 1, 3))
    scene.background = (0.25, 0, 0)
    color = scene.render(FRONT).color
    assert (middle(color), color[0, 0, 0].tolist()) == ([0.5] * 3, [0.25, 0, 0])
    elsewhere = Scene(wall=scene.wall.to("meta"), lights=scene.lights, background=0.5)
    assert {parameter.device.type for parameter in elsewhere.parameters()} == {"meta"}


@pytest.mark.parametrize("scale", [1.0, -1.0])
@pytest.mark.parametrize("neighbour", [False, True])
def test_a_mirror_still_shows_the_outside_of_a_one_sided_model(device, scale, neighbour):
    paint = Material(torch.rand(2, 2, 1), double_sided=False)
    cube = mesh_of(CUBE, CUBE_FACES, uv=torch.rand(8, 2), materials=[paint])
    scene = Scene(cube=cube, **({"far": wall(-3, (1,))} if neighbour else {})).to(device)
    scene.poses.cube.scale = torch.tensor(scale)
    views, lenses = torch.eye(4).repeat(2, 4, 1, 1)
    views[:, 2, 3], lenses[:, 2:, 2:] = -5, torch.tensor([[-1.02, -0.202], [-1, 0]])
    views[1::2, 0, 0], lenses[2:, 1, 1] = -1, -1
    depth = scene.render(Camera.from_opengl(views, lenses, (5, 5))).depth
    assert depth[:, 2, 2].tolist() == pytest.approx([4] * 4, abs=1e-4)


def test_map_coordinates_as_python_numbers():
    def picture(x, y, z):
        scene = Scene(lights=[rg.PointLight((x + 1, y + 0.5, z + 2), 3.0)])
        scene.add("ball", rg.sphere(1), Pose(translation=(x, y, z)))
        return scene.render(Camera.look_at((x, y, z + 5), (x, y, z), size=(16, 16))).color

    torch.testing.assert_close(
        picture(431207.37, 5318944.22, 312), picture(0, 0, 0), atol=1e-4, rtol=0
    )
    assert Camera.look_at((0, 0, 9e4), size=(1, 1)).focal.dtype == torch.float32


def loaded_kinds():
    """What files bring: authored normals, a cutout, one-sided faces, and mixed winding."""
    ball = rg.sphere(0, 0.6)
    points, faces = ball.vertices.detach(), torch.cat([ball.faces[:3].flip(1), ball.faces[3:]])
    leaf = Material(torch.rand(4, 4, 3), opacity=torch.rand(4, 4, 1), double_sided=False)
    return Scene(
        leaf=Mesh(points, faces, uv=points[:, :2], normals=points, materials=[leaf]),
        mist=Mesh(points + 0.3, faces, normals=points, opacities=torch.rand(12, 1)),
        rock=Mesh(points - 0.3, faces),
        lights=[rg.DirectionalLight((1, 2, 3))],
    )


def test_what_files_bring_needs_no_values(kernels, monkeypatch):
    with rg.ops.use_schedule("portable"):  # its meshes are prepared on the CPU
        scene = loaded_kinds().to("meta").requires_grad_()
    monkeypatch.setattr(recording, "shapes_only", True)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it refuses meta
    scene.leaf.update(vertices=2 * scene.leaf.vertices, normals=scene.leaf.normals + 1)
    scene.render(ORBIT.to("meta"), layers=2).color.sum().backward()
    assert scene.mist.opacities.grad.shape == (12, 1)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="cached_property takes a lock before 3.12")
def test_what_files_bring_compiles_whole():
    scene = loaded_kinds()
    compiled = torch.compile(scene.render, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(ORBIT, layers=1).color, scene.render(ORBIT, layers=1).color)
