from itertools import pairwise

import pytest
import torch
from harness import assert_schedules_agree

from rastergrad import ops


def area_average(image, size):
    """By cutting every texel into equal parts, so that both sizes divide them evenly."""
    for dim, coarse in zip((1, 2), size, strict=True):
        parts = image.repeat_interleave(coarse, dim)
        image = parts.unflatten(dim, (coarse, -1)).mean(dim + 1)
    return image


@pytest.mark.parametrize("size", [(1, 1), (8, 8), (7, 12), (1, 67)])
def test_each_level_averages_the_last_by_area(device, size):
    texture = torch.rand(2, *size, 3, device=device)
    levels = ops.mip_pyramid(texture).levels
    assert torch.equal(levels[0], texture)
    assert levels[-1].shape == (2, 1, 1, 3)
    for fine, coarse in pairwise(levels):
        assert coarse.shape[1:3] == tuple(max(side // 2, 1) for side in fine.shape[1:3])
        torch.testing.assert_close(coarse, area_average(fine, coarse.shape[1:3]))


@pytest.mark.parametrize(
    ("shape", "levels"),
    [
        ((2, 256, 1), None),
        ((2, 5, 131, 2), None),
        ((140, 6, 3), None),
        ((6, 520, 1), 4),
        ((3, 65, 5), 2),
        ((3, 65, 1), 1),
    ],
)
def test_schedules_agree(shape, levels):
    assert_schedules_agree(lambda image: ops.mip_pyramid(image, levels)[:2], torch.rand(shape))


def test_given_levels_keep_their_values_and_their_own_gradients(device):
    shapes = (9, 70, 3), (5, 3, 3), (6, 1, 3)
    given = [torch.rand(shape, device=device, requires_grad=shape[0] != 5) for shape in shapes]
    levels = ops.mip_pyramid(given).levels
    assert all(torch.equal(a[0], b) for a, b in zip(levels, given, strict=True))
    sum(weight * level.sum() for weight, level in enumerate(levels, 1)).backward()
    assert (given[0].grad == 1).all()
    assert (given[2].grad == 3).all()


def test_gradcheck():
    texture = torch.rand(5, 12, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda t: ops.mip_pyramid(t).texels, texture, fast_mode=True)


def test_16k(cuda):
    texture = torch.rand(16384, 16383, 3, device=cuda, dtype=torch.float16, requires_grad=True)
    top = ops.mip_pyramid(texture).levels[-1]
    torch.testing.assert_close(top[0, 0, 0], texture.mean((0, 1), dtype=torch.float32))
    (top.sum() * 16384 * 16383).backward()
    assert (texture.grad == 1).all()
