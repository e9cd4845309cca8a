"""The drop-in for PyTorch3D; against the library itself where that is installed."""

from types import SimpleNamespace

import pytest
import torch
from harness import outputs_and_gradients, relative_error

from rastergrad import PointRenderer, TextureRenderer
from rastergrad.compat import pytorch3d as ours

SIZE = 18, 26
PIXELS = {"focal_length": ((20.0, 20.0),), "principal_point": ((12.0, 10.5),), "in_ndc": False}
CAMERAS = [
    ("FoVPerspectiveCameras", {"fov": [50.0, 70.0], "aspect_ratio": 1.2, "znear": 0.5}),
    ("FoVOrthographicCameras", {"min_x": -0.7, "max_y": 1.3, "scale_xyz": ((1.1, 0.9, 2.0),)}),
    ("PerspectiveCameras", {"focal_length": 2.0, "principal_point": ((0.1, -0.2),)}),
    ("OrthographicCameras", {"focal_length": ((1.0, 1.3),), "principal_point": ((0.1, -0.2),)}),
    ("PerspectiveCameras", {**PIXELS, "image_size": (SIZE,)}),
    ("OrthographicCameras", {**PIXELS, "image_size": (SIZE,)}),
]


@pytest.fixture
def theirs():
    renderer = pytest.importorskip("pytorch3d.renderer")
    structures = pytest.importorskip("pytorch3d.structures")
    return SimpleNamespace(**vars(structures) | vars(renderer))


@pytest.fixture(params=CAMERAS, ids=lambda case: case[0])
def make_cameras(request):
    def make(library):
        R, T = library.look_at_view_transform([2.5, 3.0], 20, [30, -100], at=((0.1, 0.0, 0.2),))
        return getattr(library, request.param[0])(R=R, T=T, **request.param[1])

    return make


def make_renderer(library, cameras, compositor="AlphaCompositor", radius=0.3):
    settings = library.PointsRasterizationSettings(SIZE, radius, 5, bin_size=0)
    rasterizer = library.PointsRasterizer(cameras, settings)
    return library.PointsRenderer(rasterizer, getattr(library, compositor)((0.1, 0.2)))


def two_clouds():
    return [torch.rand(30, 3) - 0.5, torch.rand(17, 3) - 0.5, torch.rand(30, 3), torch.rand(17, 3)]


def assert_close(found, expected, tolerance=1e-4):
    assert found.shape == expected.shape
    assert relative_error(found, expected) < tolerance


def test_cameras_match_the_library(theirs, make_cameras):
    points = torch.rand(2, 9, 3) + 0.2

    def results(cameras):
        return [
            cameras.get_world_to_view_transform().get_matrix(),
            cameras.get_full_projection_transform().get_matrix(),
            cameras.get_camera_center(),
            cameras.transform_points(points[0], eps=3.0),
            cameras[1].transform_points_ndc(points[0]),
            cameras.transform_points_screen(points, image_size=SIZE),
            cameras.transform_points_screen(points, with_xyflip=False, image_size=SIZE),
            cameras.clone().unproject_points(points),
            cameras.unproject_points(points, world_coordinates=False),
            cameras.transform_points(points, T=torch.tensor([[0.0, 0.0, 4.0]] * 2)),
        ]

    for pair in zip(results(make_cameras(ours)), results(make_cameras(theirs)), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("compositor", ["AlphaCompositor", "NormWeightedCompositor"])
def test_renders_match_the_library(theirs, make_cameras, compositor):
    inputs = two_clouds()

    def results(library, objects):
        renderer = make_renderer(library, make_cameras(objects), compositor)

        def render(*tensors):
            clouds = objects.Pointclouds(list(tensors[:2]), features=list(tensors[2:]))
            return renderer(clouds), *renderer.rasterizer(clouds)

        return outputs_and_gradients(render, inputs)

    for objects in (ours, theirs):
        for pair in zip(results(ours, objects), results(theirs, theirs), strict=True):
            assert_close(*pair, 2e-3)


def test_pointclouds_match_the_library(theirs):
    tensors, offsets = two_clouds(), torch.rand(47, 3)

    def results(library):
        clouds = library.Pointclouds(tensors[:2], features=tensors[2:])
        assert clouds.normals_packed() is None
        variants = [clouds, clouds[1], clouds[[1, 0]], clouds.extend(2), clouds[0].extend(3)]
        variants += [clouds.offset(offsets), clouds.scale(2.0), clouds.detach().cpu()]
        variants += [clouds.update_padded(2 * clouds.points_padded())]
        names = "points_padded points_packed features_padded features_packed get_bounding_boxes"
        names += " num_points_per_cloud cloud_to_packed_first_idx packed_to_cloud_idx"
        names += " padded_to_packed_idx"
        return [getattr(variant, name)() for variant in variants for name in names.split()]

    assert all(torch.equal(*pair) for pair in zip(results(ours), results(theirs), strict=True))


@pytest.mark.parametrize("source", ["ours", "theirs"])
def test_converted_cameras_and_clouds_render_alike(request, source, make_cameras):
    library = ours if source == "ours" else request.getfixturevalue("theirs")
    points, _, features, _ = two_clouds()
    clouds, cameras = library.Pointclouds([points], features=[features]), make_cameras(library)
    expected = make_renderer(library, cameras)(clouds.extend(2), background_color=0.0)
    (cloud,) = ours.to_point_clouds(clouds, radii=0.3 * min(SIZE) / 2, radius_unit="pixels")
    assert_close(PointRenderer(5)(cloud, ours.to_camera(cameras, SIZE)).color, expected)


@pytest.mark.parametrize("kind", ["vertex", "aligned", "unaligned", "two maps"])
def test_converted_meshes_render_alike(theirs, kind):
    vertices = torch.tensor(
        [[-1.0, -1.0, 0.0], [1.0, -1.0, 0.0], [1.0, 1.1, 0.3], [-1.0, 1.0, 0.0]]
    )
    faces, uv = (
        torch.tensor([[0, 1, 2], [0, 2, 3]]),
        torch.tensor([[0.0, 0], [1, 0], [1, 1], [0, 1]]),
    )
    if kind == "vertex":
        textures = theirs.TexturesVertex([torch.rand(4, 3)])
    elif kind == "two maps":
        ids = [torch.tensor([1, 0])]
        textures = theirs.TexturesUV([torch.rand(2, 4, 4, 3)], [faces], [uv], maps_ids=ids)
    else:
        aligned = kind == "aligned"
        textures = theirs.TexturesUV([torch.rand(3, 5, 3)], [faces], [uv], align_corners=aligned)
    meshes = theirs.Meshes([vertices], [faces], textures)
    R, T = theirs.look_at_view_transform(3.0, 10, 20)
    cameras = theirs.FoVPerspectiveCameras(R=R, T=T)
    fragments = theirs.MeshRasterizer(cameras, theirs.RasterizationSettings((40, 48)))(meshes)
    expected = meshes.sample_textures(fragments)[..., 0, :] * (fragments.pix_to_face >= 0)
    found = TextureRenderer()(ours.to_meshes(meshes)[0], ours.to_camera(cameras, (40, 48)))
    assert_close(found.color, expected, 1e-3)


def test_the_fused_renderer_equals_its_parts(device):
    class Unfused(ours.AlphaCompositor):
        pass

    radius = 0.2 + 0.2 * torch.rand(2, 30, device=device)
    cameras = ours.FoVPerspectiveCameras(T=torch.tensor([[0.0, 0.0, 2.0]]))
    fused = make_renderer(ours, cameras, radius=radius).to(device)
    unfused, inputs = ours.PointsRenderer(fused.rasterizer, Unfused((0.1, 0.2))), two_clouds()

    def results(renderer):
        def render(*tensors):
            return renderer(ours.Pointclouds(tensors[:2], features=tensors[2:]))

        return outputs_and_gradients(render, inputs, device)

    found = results(fused)
    assert found[0][0, 0, 0].tolist() == pytest.approx([0.1, 0.2, 1.0])
    for pair in zip(found, results(unfused), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("compositor", ["AlphaCompositor", "NormWeightedCompositor"])
def test_one_cloud_serves_many_cameras(compositor):
    points, _, features, _ = two_clouds()
    R, T = ours.look_at_view_transform(2.0, 0, [0, 90, 180])
    cameras, clouds = (
        ours.PerspectiveCameras(R=R, T=T),
        ours.Pointclouds([points], None, [features]),
    )
    render = make_renderer(ours, cameras, compositor)
    assert_close(render(clouds), torch.cat([render(clouds, cameras=one) for one in cameras]))


def test_a_camera_can_be_optimized_and_looks_straight_down():
    R, T = ours.look_at_view_transform(2.0, 90, 0)
    assert_close(R @ R.mT, torch.eye(3)[None])
    cameras = ours.FoVPerspectiveCameras(R=R, T=torch.nn.Parameter(T))
    points = torch.tensor([[[0.1, 0.0, 0.0], [0.0, 2.0, 0.0], [torch.nan, 0.0, 0.0]]])
    renderer = make_renderer(ours, cameras)
    renderer(ours.Pointclouds(points, features=torch.ones(1, 3, 3))).square().sum().backward()
    (translation,) = renderer.parameters()
    assert translation.grad.isfinite().all()
    assert translation.grad.any()


def test_bad_arguments():
    points = torch.rand(1, 5, 3)
    with pytest.raises(ValueError, match=r"features must be \[1, 5, C\], got \[1, 4, 3\]"):
        ours.Pointclouds(points, features=points[:, :4])
    with pytest.raises(ValueError, match=r"R must be \[N, 3, 3\], got \[3, 3\]"):
        ours.PerspectiveCameras(R=torch.eye(3))
    with pytest.raises(ValueError, match="screen space needs image_size"):
        ours.PerspectiveCameras(in_ndc=False).transform_points_ndc(points)
    with pytest.raises(ValueError, match="need features"):
        make_renderer(ours, ours.PerspectiveCameras())(ours.Pointclouds(points))
    with pytest.raises(ValueError, match=r"pt_clds must be \[C, P\], got \[1, 5, 3\]"):
        ours.alpha_composite(torch.zeros(1, 1, 2, 2).long(), torch.ones(1, 1, 2, 2), points)
    with pytest.raises(ValueError, match=r"must lie in \[-1, 5\), got 5"):
        ours.alpha_composite(torch.full((1, 1, 2, 2), 5), torch.ones(1, 1, 2, 2), points[0].T)


def test_a_cameras_fields_take_what_its_constructor_takes():
    R, T = ours.look_at_view_transform(3.0, 0, [0, 90])
    changes = {"focal_length": 2.0, "principal_point": ((0.1, 0.2),), "image_size": (4, 6)}
    cameras, expected = (
        ours.PerspectiveCameras(R=R, T=T),
        ours.PerspectiveCameras(R=R, T=T, **changes),
    )
    for name, value in changes.items():
        setattr(cameras, name, value)
    torch.testing.assert_close(dict(cameras[1].named_buffers()), dict(expected[1].named_buffers()))
    with pytest.raises(ValueError, match=r"T must be \[N, 3\]"):
        cameras.T = torch.zeros(3)


@pytest.mark.parametrize("kind", [ours.PerspectiveCameras, ours.OrthographicCameras])
def test_the_principal_point(kind):
    assert kind(principal_point=((0.25, -0.5),)).get_principal_point().tolist() == [[0.25, -0.5]]


def test_clouds_are_valid_if_they_have_points():
    assert ours.Pointclouds([torch.rand(2, 3), torch.rand(0, 3)]).valid.tolist() == [True, False]


def test_moving_a_renderer_moves_cameras_that_hold_plain_attributes():
    class TheirCameras(torch.nn.Module):
        R = torch.eye(3)

        def to(self, device):
            self.R = self.R.to(device)
            return self

    renderer = ours.PointsRenderer(ours.PointsRasterizer(TheirCameras()), ours.AlphaCompositor())
    assert renderer.to("meta").rasterizer.cameras.R.is_meta
