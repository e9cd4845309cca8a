"""Tensors of more than 2³¹ elements, whose far end must equal the result of a small call."""

import gc

import pytest
import torch
from harness import cloud, soup
from trust import calls

from rastergrad import ops

pytestmark = pytest.mark.huge

# At three values for each pixel, the last view lies past 2³¹.
VIEWS, SIZE = 2740, (512, 512)
SPARSE = 1026, 32, 64  # full grids, their side, and channels


@pytest.fixture
def large_gpu(cuda):
    gc.collect()
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 70e9:
        pytest.skip("needs 70 GB of free GPU memory")
    return cuda


def one_view():
    pixels = 1, *SIZE
    return {
        "clip": soup(6, size=0.9)[0],
        "colors": torch.rand(1, 18, 3),
        "uv": torch.rand(1, 18, 2),
        "texture": torch.rand(1, 4, 6, 3),
        "cube": torch.rand(1, 6, 2, 2, 3),
        "discs": cloud(18),
        "pose": torch.randn(1, 4, 4),
        "image": torch.rand(*pixels, 3),
        "planes": torch.rand(1, 3, *SIZE),
        "places": torch.rand(*pixels, 2),
        "slopes": 0.2 * torch.randn(*pixels, 2, 2),
        "point": torch.randint(-1, 18, (*pixels, 3), dtype=torch.int32),
    }


def faces_of(clip):
    return torch.arange(18, dtype=torch.int32, device=clip.device).view(6, 3)


def transform_points(pose, image):
    return ops.transform_points(pose, image.flatten(1, 2))


def rasterize(clip):
    return ops.rasterize(clip, faces_of(clip), SIZE, derivatives=True)


def interpolate(clip, colors):
    return ops.interpolate(colors, faces_of(clip), ops.rasterize(clip, faces_of(clip), SIZE))


def antialias(clip, image):
    fragments = ops.rasterize(clip.detach(), faces_of(clip), SIZE)
    return ops.antialias(image, clip, faces_of(clip), fragments)


def silhouettes(clip, image):
    face = ops.rasterize(clip.detach(), faces_of(clip), SIZE).face
    return ops.with_silhouette_gradients([image], clip, faces_of(clip), face)


def rasterize_textured(clip, texture, uv):
    sampler = ops.Sampler(anisotropy=2)
    return ops.rasterize_textured(clip, faces_of(clip), SIZE, texture, uv, sampler=sampler).color


def mip_pyramid(image):
    return ops.mip_pyramid(image).texels


def sample_texture(texture, places, slopes):
    return ops.sample_texture(texture, places, slopes, sampler=ops.Sampler(anisotropy=2))


def sample_cube(cube, image):
    return ops.sample_cube(cube, image)


def grid_sample(planes, places):
    return ops.grid_sample(planes, places, padding_mode="reflection")


def rasterize_points(discs):
    return ops.rasterize_points(discs, 60.0, SIZE, 3)


def splat_points(discs, colors):
    return ops.splat_points(discs, 60.0, SIZE, colors, 0.8)


def composite(colors, point, image):
    return ops.composite(colors, point, image)


@pytest.mark.parametrize(
    "call",
    [
        *(transform_points, rasterize, interpolate, antialias, silhouettes, rasterize_textured),
        *(mip_pyramid, sample_texture, sample_cube, grid_sample),
        *(rasterize_points, splat_points, composite),
    ],
)
def test_the_last_of_many_views(call, large_gpu):
    others, last = (calls.arguments(call, large_gpu, one_view()) for _ in range(2))
    views = {n: torch.cat([t.expand(VIEWS - 1, *t.shape[1:]), last[n]]) for n, t in others.items()}

    def last_view(**tensors):
        return [output[-1:].clone() for output in calls.listed(call(**tensors))]

    outputs, grads = calls.step(last_view, views)
    found = outputs, {name: grad[-1:].clone() for name, grad in grads.items()}
    untouched = not any(any(map(bool, grad[:-1].aminmax())) for grad in grads.values())
    del views, grads  # or a failure would keep them from the next test
    # The ripple's terms nearly cancel, so the order of their sum shows.
    calls.assert_same(found, calls.step(call, last), tolerance=1e-2)
    assert untouched


def test_views_of_the_largest_size(large_gpu):
    clip = soup(6, batch=3, size=0.9)[0].to(large_gpu)

    def sampled(clip):
        images = ops.rasterize(clip, faces_of(clip), (32768, 32768))[:3]
        return [image[-1, ::61, ::61].clone() for image in images]

    found = sampled(clip)
    torch.cuda.empty_cache()
    assert (found[0] >= 0).any()
    assert all(map(torch.equal, found, sampled(clip[-1:].clone())))


def test_one_view_past_32_bits(large_gpu):
    point = torch.zeros(1, 65536, 32800, 1, dtype=torch.int32, device=large_gpu)
    point[0, -1] = 1
    features = torch.tensor([[2.0], [4.0]], device=large_gpu)
    image = ops.composite(features, point, torch.full_like(point, 0.5, dtype=torch.float32))
    assert [float(bound) for bound in image[0, :-1].aminmax()] == [1, 1]
    assert image[0, -1].eq(2).all()


def test_the_last_of_many_sparse_grids(large_gpu):
    grids, side, channels = SPARSE
    weight = torch.randn(3, 3, 3, channels, channels, device=large_gpu)
    features = torch.randn(grids * side**3, channels, device=large_gpu)

    def last_grid(features, weight):
        full = features.new_ones(len(features) // side**3, side, side, side, dtype=torch.bool)
        input = ops.SparseConvTensor(features, full.nonzero(), full.shape[1:], len(full))
        neighbours = ops.neighbour_map(input.sites, 3, kind="submanifold")
        return ops.sparse_conv(input, neighbours, weight).features[-(side**3) :].clone()

    outputs, grads = calls.step(last_grid, {"features": features, "weight": weight})
    grads["features"] = grads["features"][-(side**3) :].clone()
    last = {"features": features[-(side**3) :], "weight": weight}
    torch.testing.assert_close((outputs, grads), calls.step(last_grid, last), rtol=1e-3, atol=1e-2)
