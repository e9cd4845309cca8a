import pytest
import torch
from harness import assert_schedules_agree, quad, soup

from rastergrad import ops


def test_screen_position_interpolates_to_pixel_centres(device):
    clip, faces, uv = (tensor.to(device) for tensor in quad())
    fragments = ops.rasterize(clip, faces, (4, 8), derivatives=True)
    # The attribute has its own index buffer: one row for each corner of each face.
    image, derivatives = ops.interpolate_with_derivatives(
        uv[faces.flatten()], torch.arange(6, device=device).view(2, 3), fragments
    )
    rows, columns = torch.meshgrid(torch.arange(4), torch.arange(8), indexing="ij")
    expected = torch.stack([(columns + 0.5) / 8, (rows + 0.5) / 4], -1)
    torch.testing.assert_close(image[0].cpu(), expected)
    slopes = torch.tensor([[1 / 8, 0], [0, 1 / 4]]).expand(4, 8, 2, 2)
    torch.testing.assert_close(derivatives[0].cpu(), slopes)


def test_background_is_zero_and_half_precision_accumulates_in_float32(device):
    clip, faces, _ = (tensor.to(device) for tensor in quad(half=0.5))
    fragments = ops.rasterize(clip, faces, (8, 8))
    values = torch.ones(4, 2, dtype=torch.float16, device=device, requires_grad=True)
    image = ops.interpolate(values, faces, fragments)
    assert image.dtype == torch.float32
    assert torch.equal(image[..., 0], fragments.mask.float())
    image.sum().backward()
    assert values.grad.dtype == torch.float16
    assert float(values.grad.sum()) == pytest.approx(32, rel=1e-3)


def interpolation(faces, face):
    def function(values, weights, slopes):
        fragments = ops.Fragments(face.to(values.device), weights, None, slopes)
        return ops.interpolate_with_derivatives(values, faces.to(values.device), fragments)

    return function


@pytest.mark.parametrize("shape", [(7, 1), (1, 7, 2), (2, 7, 3), (7, 19)])
def test_schedules_agree(shape):
    fragments = ops.rasterize(*soup(5, batch=2, size=1.2), (11, 18), derivatives=True)
    function = interpolation(torch.randint(7, (5, 3)), fragments.face)
    assert_schedules_agree(
        function, torch.randn(shape), fragments.barycentrics, fragments.derivatives
    )


def test_gradcheck():
    function = interpolation(torch.randint(7, (5, 3)), torch.randint(-1, 5, (2, 3, 4)))
    shapes = (2, 7, 3), (2, 3, 4, 2), (2, 3, 4, 2, 2)
    inputs = [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)


def test_bad_arguments_are_named():
    clip, faces, uv = quad()
    fragments = ops.rasterize(clip, faces, (4, 4))
    with pytest.raises(ValueError, match=r"faces must lie in \[0, 3\), got 3"):
        ops.interpolate(uv[:3], faces, fragments)
    with pytest.raises(ValueError, match=r"fragments.face must lie in \[-1, 1\), got 1"):
        ops.interpolate(uv, faces[:1], fragments)
    with pytest.raises(ValueError, match="derivatives=True"):
        ops.interpolate_with_derivatives(uv, faces, fragments)
