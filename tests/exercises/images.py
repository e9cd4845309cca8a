import torch

from rastergrad import ops


def ssim(device, scale):
    return ops.ssim, list(torch.rand(2, 1, 2 * scale, 7, 2))


EXERCISES = [ssim]
