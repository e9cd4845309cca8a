import math

import pytest
import torch
from harness import assert_schedules_agree, quad, soup

from rastergrad import ops
from rastergrad.ops.triangles import visibility


def ray_cast(clip, faces, size):
    """Face, three weights and depth by solving for each pixel's ray, and which pixels are clear."""
    height, width = size
    corners = clip.double()[:, faces.long()]  # [B, F, 3, 4]
    y, x = torch.meshgrid(
        (2 * torch.arange(height).double() + 1) / height - 1,
        (2 * torch.arange(width).double() + 1) / width - 1,
        indexing="ij",
    )
    rays = torch.stack([x, y, torch.ones_like(x)], -1)
    shares = torch.einsum("hwi,bfik->bhwfk", rays, corners[..., [0, 1, 3]].inverse())
    depth = torch.einsum("bhwfk,bfk->bhwf", shares, corners[..., 2])
    weights = shares / shares.sum(-1, keepdim=True)
    depth = depth.where((shares > 0).all(-1) & (depth.abs() <= 1), math.inf)
    nearest, face = depth.min(-1)
    clear = (weights.abs() > 1e-5).all(-1).all(-1)
    weights = weights.take_along_dim(face[..., None, None], -2)[..., 0, :]
    hit = nearest.isfinite()
    return face.where(hit, -1), weights * hit[..., None], nearest, clear


def assert_matches_ray_cast(clip, faces, size, device):
    fragments = ops.rasterize(clip.to(device), faces.to(device), size)
    face, weights, depth, clear = ray_cast(clip, faces, size)
    assert clear.float().mean() > 0.95
    assert (face >= 0).any()
    assert torch.equal(fragments.face.cpu()[clear].long(), face[clear])
    assert (fragments.weights.cpu() - weights)[clear].abs().max() < 1e-3
    torch.testing.assert_close(
        fragments.depth.cpu()[clear].double(), depth[clear], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(("count", "extent"), [(70, 0.1), (6, 0.9)])
def test_matches_ray_casting(device, count, extent):
    assert_matches_ray_cast(*soup(count, batch=2, size=extent), (29, 43), device)


def test_triangles_that_cross_the_camera_plane(device):
    clip = torch.randn(3, 9, 4) * torch.tensor([1, 1, 0.2, 1])
    clip[0, 0, 3] = 0
    assert_matches_ray_cast(clip, torch.arange(9).view(3, 3), (20, 24), device)


def test_all_three_size_classes_in_one_image(device):
    clip = torch.cat([soup(1, size=0.03)[0], soup(1, size=0.3)[0], quad(z=0.99, half=1.1)[0]], 1)
    faces = torch.tensor([[0, 1, 2], [3, 4, 5], [6, 7, 8]])
    assert_matches_ray_cast(clip, faces, (130, 260), device)


def test_chunks_change_nothing(monkeypatch):
    clip, faces = soup(40, batch=2)
    faces = torch.cat([faces, faces])
    whole = [ops.rasterize(clip, faces, (32, 32), tie=tie).face for tie in ("first", "last")]
    monkeypatch.setattr(visibility, "chunk_size", lambda _: 17)
    for tie, expected in zip(("first", "last"), whole, strict=True):
        assert torch.equal(ops.rasterize(clip, faces, (32, 32), tie=tie).face, expected)


@pytest.mark.parametrize("nudge", [0.0, 3e-5])
@pytest.mark.parametrize("flipped", [False, True])
def test_shared_edges_cover_each_pixel_once(device, nudge, flipped):
    side, lines = 30, torch.tensor([0, 1, 2, 4, 7, 8, 13, 14, 21, 29])
    pixel = torch.cartesian_prod(lines, lines).flip(1) + 0.5
    pixel = pixel + nudge * torch.randn(pixel.shape).sign()
    w = 0.3 + 3 * torch.rand(len(pixel), 1)
    clip = torch.cat([(2 * pixel / side - 1) * w, 0 * w, w], 1)[None].to(device)
    grid = torch.arange(len(pixel)).view(len(lines), -1)
    a, b, c, d = grid[:-1, :-1], grid[1:, :-1], grid[1:, 1:], grid[:-1, 1:]
    faces = torch.stack([a, b, c, a, c, d], -1).view(-1, 3).to(device)
    faces = faces.flip(1) if flipped else faces
    # All lie at one depth, so a pixel with two faces would depend on the tie rule.
    first, last = (ops.rasterize(clip, faces, (side, side), tie=t).face for t in ("first", "last"))
    assert (first[0, 1:-1, 1:-1] >= 0).all()
    assert torch.equal(first, last)


def test_centres_on_edges_go_to_the_right_and_below(device):
    clip, faces, _ = quad(half=0.75)
    covered = ops.rasterize(clip.to(device), faces.to(device), (4, 4)).mask[0].cpu()
    assert covered[:3, :3].all()
    assert covered.sum() == 9


def test_slivers_have_valid_barycentrics(device, request):
    start, end = 2 * torch.rand(2, 500, 2) - 1
    xy = torch.stack([start, end, end + torch.rand(500, 2) * 0.07 / 32], 1).view(-1, 2)
    w = 0.5 + torch.rand(1500, 1)
    clip = torch.cat([xy * w, 0 * w, w], 1)[None].to(device)
    # The interpreter would take a minute over them all.
    count = 40 if device == "cpu" and "kernels" in request.node.name else 500
    fragments = ops.rasterize(clip, torch.arange(3 * count, device=device).view(-1, 3), (64, 64))
    weights = fragments.weights[fragments.mask]
    assert len(weights) > count / 5
    assert (weights >= 0).all()
    assert (weights.sum(-1) - 1).abs().max() < 1e-6


def test_signs_cull_by_view_and_by_face(device):
    clip, faces, _ = quad()
    clip, faces = clip.to(device), torch.stack([faces[0], faces[1].flip(0)]).to(device)

    def seen(signs):
        face = ops.rasterize(clip, faces, (8, 8), cull=torch.tensor(signs).to(device)).face
        return [set(view.unique().tolist()) - {-1} for view in face]

    assert seen([[1.0], [-0.5], [0.0]]) == [{0}, {1}, {0, 1}]
    assert seen([[1, -1], [-1, 1]]) == [{0, 1}, set()]


def test_culling(device):
    clip, faces, _ = quad()
    clip, faces = clip.to(device), torch.stack([faces[0], faces[1].flip(0)]).to(device)

    def seen(cull):
        return set(ops.rasterize(clip, faces, (8, 8), cull=cull).face.unique().tolist()) - {-1}

    assert (seen("none"), seen("back"), seen("front")) == ({0, 1}, {0}, {1})
    assert seen(torch.tensor([True, False], device=device)) == {0, 1}
    assert seen(torch.tensor([False, True], device=device)) == {0}


def test_depth_bounds_and_ties(device):
    depths = [0.3, -0.5, 0.3, 1.0, 1.5]
    clip = torch.cat([quad(z)[0] for z in depths], 1).to(device)
    faces = torch.cat([quad()[1] + 4 * i for i in range(len(depths))]).to(device)

    def walls(**options):
        return ops.rasterize(clip, faces, (2, 3), **options).face[0].div(2, rounding_mode="floor")

    assert (walls() == 1).all()
    assert (walls(near=0.0) == 0).all()
    assert (walls(near=0.0, tie="last") == 2).all()
    assert (walls(near=0.5) == 3).all()
    assert (walls(far=-0.6) == -1).all()
    bounds = torch.tensor([[[-1.0, 0.3, 0.31], [1.01, -0.5, -0.4]]], device=device)
    assert walls(near=bounds).tolist() == [[1, 0, 3], [-1, 1, 0]]
    assert walls(near=0.0, far=bounds).tolist() == [[-1, 0, 0], [0, -1, -1]]


def test_each_view_may_have_its_own_faces(device):
    clip, faces = soup(8, batch=2)
    both = ops.rasterize(clip.to(device), faces.view(2, 4, 3).to(device), (16, 16))
    for view in range(2):
        alone = ops.rasterize(
            clip[view, None].to(device), faces.view(2, 4, 3)[view].to(device), (16, 16)
        )
        assert torch.equal(both.face[view], alone.face[0])
        assert torch.equal(both.barycentrics[view], alone.barycentrics[0])


def test_edge_on_and_non_finite_faces_draw_nothing_and_poison_nothing(device):
    edge_on = torch.tensor([[0.25, 0.25, 0.2, 1], [0.25, 0.25, 0.3, 1], [-0.5, 0.1, 0.2, 1]])
    broken = soup(3)[0][0]
    broken[0, 0], broken[3, 3], broken[6, 2] = math.nan, math.inf, -math.inf
    clip = torch.cat([edge_on, broken, torch.zeros(3, 4)])[None].to(device).requires_grad_()
    faces = torch.arange(15, device=device).view(5, 3)
    fragments = ops.rasterize(clip, faces, (20, 20), derivatives=True)
    assert not fragments.mask.any()
    (fragments.barycentrics.sum() + fragments.derivatives.sum()).backward()
    assert (clip.grad == 0).all()


@pytest.mark.parametrize(("batch", "vertices"), [(1, 0), (2, 3), (0, 3)])
def test_nothing_to_draw(device, batch, vertices):
    clip = torch.rand(batch, vertices, 4, device=device, requires_grad=True)
    fragments = ops.rasterize(clip, torch.zeros(0, 3, dtype=torch.int32, device=device), (3, 5))
    assert fragments.face.shape == (batch, 3, 5)
    assert not fragments.mask.any()
    fragments.barycentrics.sum().backward()
    assert (clip.grad == 0).all()


def test_derivatives_are_the_change_from_pixel_to_pixel():
    clip, faces = soup(3, size=1.5)
    clip, step = clip.double(), 1e-6
    centre = ops.rasterize(clip, faces, (12, 20), derivatives=True)
    for axis, pixels in enumerate((20, 12)):
        moved = clip.clone()
        moved[..., axis] -= step * 2 / pixels * clip[..., 3]
        change = (ops.rasterize(moved, faces, (12, 20)).barycentrics - centre.barycentrics) / step
        torch.testing.assert_close(change, centre.derivatives[..., axis], atol=1e-5, rtol=1e-4)


def test_gradcheck():
    clip, faces = soup(3, batch=2, size=1.0)

    def surface(clip):
        fragments = ops.rasterize(clip, faces, (5, 6), derivatives=True)
        return fragments.barycentrics, fragments.derivatives, fragments.depth[fragments.mask]

    assert torch.autograd.gradcheck(surface, clip.double().requires_grad_(), fast_mode=True)
    assert torch.autograd.gradgradcheck(surface, clip.double().requires_grad_(), fast_mode=True)


def test_schedules_agree():
    clip, faces = soup(12, batch=2)
    assert_schedules_agree(
        lambda clip: ops.rasterize(clip, faces.to(clip.device), (19, 35), derivatives=True), clip
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"faces": torch.zeros(12, 4, dtype=torch.int32)},
            r"faces must be \[F, 3\].*got \[12, 4\]",
        ),
        ({"faces": torch.zeros(1, 3)}, "faces must be int32 or int64, got torch.float32"),
        ({"faces": torch.tensor([[0, 1, 4]])}, r"faces must lie in \[0, 4\), got 4"),
        ({"clip": torch.zeros(4, 4)}, r"clip must be \[B, V, 4\], got \[4, 4\]"),
        ({"size": (0, 4)}, "size must be from 1 to 32768, got 0×4"),
        ({"size": 4}, r"size must be \(height, width\), got 4"),
        ({"cull": "left"}, "cull must be one of"),
        ({"near": torch.zeros(1, 5, 4)}, r"near must be \[B, 4, 4\]"),
        ({"faces": torch.zeros(1, 3, dtype=torch.int32, device="meta")}, "on one device"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    clip, faces, _ = quad()
    with pytest.raises(ValueError, match=message):
        ops.rasterize(**{"clip": clip, "faces": faces, "size": (4, 4), **arguments})
