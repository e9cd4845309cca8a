import math

import pytest
import torch

import rastergrad as rg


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
