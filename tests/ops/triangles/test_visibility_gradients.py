import pytest
import torch
import torch.nn.functional as F
from harness import assert_schedules_agree, outputs_and_gradients, quad, relative_error, soup

import rastergrad
from rastergrad import ops
from rastergrad.ops.runtime.schedules import schedule


def flat_shaded(clip, faces, colors, size):
    fragments = ops.rasterize(clip, faces, size)
    return ops.interpolate(colors, faces, fragments), fragments


def by_edge_gradients(clip, faces, colors, size):
    image, fragments = flat_shaded(clip, faces, colors, size)
    return ops.with_silhouette_gradients([image], clip, faces, fragments.face)[0]


def by_motion_gradients(clip, faces, colors, size):
    image, fragments = flat_shaded(clip.detach(), faces, colors, size)
    return ops.with_motion_gradients([image], clip, faces, fragments.face)[0]


def by_antialiasing(clip, faces, colors, size):
    image, fragments = flat_shaded(clip, faces, colors, size)
    return ops.antialias(image, clip, faces, fragments)


def assert_matches_finite_differences(render, clip, faces, colors, motion, size, device):
    """The derivative of a smooth loss along `motion`, against a supersampled render's."""
    y, x = torch.meshgrid(*(torch.linspace(0, 1, side) for side in size), indexing="ij")
    weight = torch.stack([1 + x, 2 - y, 1 + x * y], -1)

    def supersampled_loss(clip):
        with ops.use_schedule("portable"):
            image, _ = flat_shaded(clip, faces, colors, (12 * size[0], 12 * size[1]))
        return (F.avg_pool2d(image.permute(0, 3, 1, 2), 12).permute(0, 2, 3, 1) * weight).sum()

    expected = (
        supersampled_loss(clip + 0.02 * motion) - supersampled_loss(clip - 0.02 * motion)
    ) / 0.04
    leaf = clip.detach().to(device).requires_grad_()
    (render(leaf, faces.to(device), colors.to(device), size) * weight.to(device)).sum().backward()
    assert float((leaf.grad.cpu() * motion).sum()) == pytest.approx(float(expected), rel=0.06)


def two_triangles(back_depths):
    front = [[-0.7, -0.6, 0.0], [0.6, -0.3, 0.0], [-0.1, 0.7, 0.0]]
    back = [
        [*xy, z] for xy, z in zip([(-0.9, 0.1), (0.8, -0.8), (0.7, 0.8)], back_depths, strict=True)
    ]
    clip = F.pad(torch.tensor([front + back]), (0, 1), value=1.0)
    colors = torch.tensor([[1.0, 0.2, 0.1]] * 3 + [[0.0, 0.1, 0.4]] * 3)
    return clip * torch.tensor([1, 2, 1.5, 1, 1.2, 3])[:, None], torch.arange(6).view(2, 3), colors


@pytest.mark.parametrize("render", [by_motion_gradients, by_edge_gradients, by_antialiasing])
@pytest.mark.parametrize("component", [0, 3])
def test_an_occluding_triangle_matches_finite_differences(device, render, component):
    clip, faces, colors = two_triangles([0.5, 0.6, 0.7])
    motion = torch.zeros_like(clip)
    motion[0, 1, component] = 2.0
    assert_matches_finite_differences(render, clip, faces, colors, motion, (64, 64), device)


def test_surfaces_that_cut_each_other_match_finite_differences(device):
    clip, faces, colors = two_triangles([-0.6, 0.7, 0.3])
    motion = torch.zeros_like(clip)
    motion[0, :3, 2] = clip[0, :3, 3]
    assert_matches_finite_differences(
        by_edge_gradients, clip, faces, colors, motion, (64, 64), device
    )


def test_split_vertices_and_triangles_under_a_pixel_match_finite_differences():
    ball = rastergrad.sphere(5)
    near = ball.vertices.detach() * torch.tensor([0.4, 0.4, 0.05]) + torch.tensor([0.1, 0, -0.8])
    far = ball.vertices.detach() * torch.tensor([0.9, 0.9, 0.05]) + torch.tensor([0, 0, 0.8])
    corners = torch.cat([near[ball.faces], far[ball.faces]]).view(1, -1, 3)
    clip, half = F.pad(corners, (0, 1), value=1.0), corners.shape[1] // 2
    colors = torch.tensor([[1.0, 0.9, 0.8], [0.1, 0.2, 0.1]]).repeat_interleave(half, 0)
    motion = torch.zeros_like(clip)
    motion[0, :half, :2] = clip[0, :half, :2]
    faces = torch.arange(2 * half).view(-1, 3)
    assert_matches_finite_differences(
        by_edge_gradients, clip, faces, colors, motion, (96, 96), "cpu"
    )


@pytest.mark.parametrize("render", [by_motion_gradients, by_edge_gradients])
def test_neither_way_counts_a_smooth_colour_twice(render):
    ball = rastergrad.sphere(2)
    vertices = ball.vertices.detach()
    clip, motion = F.pad(0.8 * vertices, (0, 1), value=1.0)[None], torch.zeros(1, len(vertices), 4)
    motion[0, :, 0], motion[0, :, 1] = 1 + vertices[:, 2], vertices[:, 1]
    colors = 0.5 + 0.5 * vertices * torch.tensor([1, -1, 0])
    assert_matches_finite_differences(render, clip, ball.faces, colors, motion, (48, 48), "cpu")


def balls_through_a_wall():
    """Two views of tiny faces, with cuts, contours and parts beyond the near and far planes."""
    ball, (wall, wall_faces, _) = rastergrad.sphere(2), quad(z=0.1, half=0.7)
    centres = torch.tensor([[-0.3, 0.1, -0.2], [0.4, -0.2, 0.4]])[:, None]
    balls = F.pad((0.55 * ball.vertices.detach() + centres).flatten(0, 1), (0, 1), value=1.0)
    clip = torch.cat([balls, wall[0]]) @ (torch.eye(4) + 0.04 * torch.randn(2, 4, 4))
    count = len(ball.vertices)
    return clip, torch.cat([ball.faces, ball.faces + count, wall_faces + 2 * count])


@pytest.mark.parametrize("faces_per_view", [False, True])
def test_schedules_agree_on_long_walks(faces_per_view):
    clip, faces = balls_through_a_wall()
    faces = torch.stack([faces, faces.flip(0)]) if faces_per_view else faces
    planes = {"near": -0.6, "far": 0.3}
    face = ops.rasterize(clip, faces, (15, 17), **planes).face

    def function(clip, *images):
        return ops.with_motion_gradients(
            images, clip, faces.to(clip.device), face.to(clip.device), **planes
        )

    channels = (6,) if faces_per_view else (1, 1, 1, 2)
    images = [torch.rand(*face.shape, count) for count in channels]
    assert_schedules_agree(function, clip, *images, tolerance=3e-4)


def test_a_soup_has_the_gradient_of_the_welded_mesh():
    clip, faces = balls_through_a_wall()
    colors = torch.rand(clip.shape[1], 3)
    corners, own_faces = faces.flatten(), torch.arange(faces.numel()).view(-1, 3)
    welded, split = (
        outputs_and_gradients(function, [clip])[1]
        for function in (
            lambda clip: by_motion_gradients(clip, faces, colors, (20, 20)),
            lambda clip: by_motion_gradients(
                clip[:, corners], own_faces, colors[corners], (20, 20)
            ),
        )
    )
    assert relative_error(split, welded) < 1e-5


def test_faces_join_across_one_that_has_collapsed(device):
    from rastergrad.ops.triangles import topology, topology_kernels

    clip = F.pad(torch.tensor([[[0.0, 0], [0, 1], [-1, 0], [1, 0], [-0.0, 1]]]), (0, 2), value=1.0)
    faces = torch.tensor([[[0, 4, 1], [2, 0, 1], [3, 4, 0]]])
    module = topology if schedule() == "portable" else topology_kernels
    found = module.partner_corners(clip.to(device), faces.to(device))
    assert found.tolist() == [[[-1, -1, -1], [6, -1, -1], [3, -1, -1]]]


def test_images_pass_unchanged_and_shared_edges_pull_on_nothing(device):
    clip, faces, _ = (tensor.to(device) for tensor in quad())
    clip.requires_grad_()
    face = ops.rasterize(clip, faces, (8, 8)).face
    images = [torch.rand(1, 8, 8, 2, device=device), torch.rand(1, 8, 8, device=device)]
    results = ops.with_silhouette_gradients(images, clip, faces, face)
    assert all(map(torch.equal, results, images))
    sum(result.square().sum() for result in results).backward()
    assert (clip.grad == 0).all()


def test_antialiasing_gives_each_pixel_its_covered_share(device):
    clip, faces, _ = (tensor.to(device) for tensor in quad(half=0.55))
    fragments = ops.rasterize(clip, faces, (8, 8))
    blended = ops.antialias(fragments.mask[..., None].float(), clip, faces, fragments)
    assert blended[0, 4, :, 0].tolist() == pytest.approx([0, 0.2, 1, 1, 1, 1, 0.2, 0], abs=1e-5)


@pytest.mark.parametrize("render", [by_edge_gradients, by_antialiasing])
def test_schedules_agree(render):
    clip, faces = soup(9, batch=2)
    faces[1, :2], faces[2, :2] = faces[0, :2], faces[0, 1:]  # some joined faces

    def function(clip, colors):
        return render(clip, faces.to(clip.device), colors, (17, 22))

    assert_schedules_agree(function, clip, torch.rand(27, 3), tolerance=3e-4)


def test_antialias_gradcheck():
    clip, faces = soup(4)
    inputs = [clip.double().requires_grad_(), torch.rand(12, 2).double().requires_grad_()]
    assert torch.autograd.gradcheck(
        lambda clip, colors: by_antialiasing(clip, faces, colors, (9, 9)), inputs, fast_mode=True
    )


def test_opposite_vertices():
    faces = torch.tensor([[0, 1, 2], [0, 2, 3], [4, 3, 2]])
    assert ops.opposite_vertices(faces).tolist() == [[-1, 3, -1], [4, -1, 1], [0, -1, -1]]


def test_peeling_finds_each_layer_once(device):
    depths = [0.3, -0.5, 0.3, 0.0]
    clip = torch.cat([quad(z)[0] for z in depths], 1).to(device)
    faces = torch.cat([quad()[1] + 4 * i for i in range(4)]).to(device)
    peeled, walls = {}, []
    for _ in range(5):
        fragments = ops.rasterize(clip, faces, (4, 4), **peeled)
        peeled = {"near": fragments.depth, "near_face": fragments.face}
        walls += fragments.face.div(2, rounding_mode="floor").unique().tolist()
    assert walls == [1, 3, 0, 2, -1]


def test_opposite_vertices_by_brute_force(device):
    faces, on_edge = torch.randint(12, (200, 3)), {}
    edges = [frozenset((f[k - 1], f[k - 2])) for f in faces.tolist() for k in range(3)]
    for corner, edge in enumerate(edges):
        on_edge.setdefault(edge, []).append(corner)
    partners = [on_edge[e][-1 if on_edge[e][0] == c else 0] for c, e in enumerate(edges)]
    expected = [-1 if p == c else int(faces.flatten()[p]) for c, p in enumerate(partners)]
    assert ops.opposite_vertices(faces.to(device)).flatten().tolist() == expected
