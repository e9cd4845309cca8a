import torch
import torch.nn.functional as F
from harness import assert_all_close, outputs_and_gradients

from rastergrad import ops


def as_in_the_paper(x, y):
    offsets = torch.arange(-5.0, 6).double()
    window = (-(offsets[:, None] ** 2 + offsets**2) / 4.5).exp()
    window = (window / window.sum()).expand(x.shape[3], 1, 11, 11)

    def mean(image):
        return F.conv2d(image.movedim(3, 1), window, padding=5, groups=len(window)).movedim(1, 3)

    mx, my = mean(x), mean(y)
    vx, vy, covariance = mean(x * x) - mx**2, mean(y * y) - my**2, mean(x * y) - mx * my
    above = (2 * mx * my + 1e-4) * (2 * covariance + 9e-4)
    return above / ((mx**2 + my**2 + 1e-4) * (vx + vy + 9e-4))


def test_values_and_gradients(device):
    images = torch.rand(2, 2, 7, 13, 3)
    expected = outputs_and_gradients(as_in_the_paper, images.double())
    assert_all_close(outputs_and_gradients(ops.ssim, images, device), expected)
