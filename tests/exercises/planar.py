import torch
from harness import soup

from rastergrad import ops
from rastergrad.compat import drtk


def _in_pixels(device, scale):
    """Vertices, faces, and what they cover."""
    (clip, faces), (height, width) = soup(3 * scale, batch=2, size=0.8), (7 * scale, 9)
    pixels = (clip[..., :2] / clip[..., 3:] + 1) * torch.tensor([width, height]) / 2
    vertices = torch.cat([pixels, clip[..., 3:]], -1)
    with ops.use_schedule("portable"):
        face = drtk.rasterize(vertices, faces, height, width)
    return vertices, faces.to(device), face.to(device)


def planar_render(device, scale):
    vertices, faces, face = _in_pixels(device, scale)

    def call(vertices):
        return drtk.render(vertices, faces, drtk.rasterize(vertices, faces, *face.shape[1:]))

    return call, [vertices]


def planar_interpolate(device, scale):
    vertices, faces, face = _in_pixels(device, scale)
    return lambda values, weights: drtk.interpolate(values, faces, face, weights), [
        torch.rand(2, vertices.shape[1], 5),
        torch.rand(2, 3, *face.shape[1:]),
    ]


def planar_edge_gradients(device, scale):
    vertices, faces, face = _in_pixels(device, scale)
    weights = torch.rand(2, 3, *face.shape[1:]).to(device)

    def call(vertices, image):
        return drtk.edge_grad_estimator(vertices, faces, weights, image, face)

    return call, [vertices, torch.rand(2, 3, *face.shape[1:])]


def planar_levels(device, scale):
    jacobian = 0.3 * torch.randn(2, 3 * scale, 5, 2, 2).to(device)

    def call(grid, *levels):
        return drtk.mipmap_grid_sample(levels, grid, jacobian, 2)

    levels = [torch.rand(2, 3, side * scale, side) for side in (4, 2)]
    return call, [2 * torch.rand(2, 3 * scale, 5, 2) - 1, *levels]


EXERCISES = [planar_levels, planar_render, planar_interpolate, planar_edge_gradients]
