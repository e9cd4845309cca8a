import torch
import torch.nn.functional as F

from rastergrad import ops


def unit_vectors(device, scale):
    facing = tuple(torch.randn(2, 5 * scale, 3).to(device) for _ in range(2))
    return lambda vectors: ops.unit_vectors(vectors, facing), [torch.randn(2, 5 * scale, 3)]


def blinn_phong(device, scale):
    pixels = 2, 9 * scale
    directions = F.normalize(1 + torch.randn(3, *pixels, 3), dim=-1)
    gloss = torch.rand(*pixels, 1), 2 + 5 * torch.rand(*pixels, 1)
    return ops.blinn_phong, [torch.rand(*pixels, 2), *directions, *gloss]


EXERCISES = [unit_vectors, blinn_phong]
