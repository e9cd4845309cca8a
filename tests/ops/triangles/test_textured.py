import pytest
import torch
from harness import assert_schedules_agree, outputs_and_gradients, quad, soup

from rastergrad import ops
from rastergrad.ops import Sampler


def scene(size=(14, 21), **options):
    """A fused render as a function of clip, texture and uv, and values for those."""
    clip, faces = soup(6, batch=2, size=0.9)
    uv_faces = torch.stack([torch.randperm(10)[:3] for _ in faces])

    def render(clip, texture, uv):
        indices = faces.to(clip.device), uv_faces.to(clip.device)
        return ops.rasterize_textured(clip, indices[0], size, texture, uv, indices[1], **options)

    return render, (clip, torch.rand(24, 40, 3), torch.rand(10, 2))


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": Sampler(anisotropy=1), "bias": 0.3},
        {"cull": "back", "tie": "last", "near": -0.5},
        {"sampler": Sampler(footprint="screen", anisotropy=4)},
    ],
)
def test_schedules_agree(options):
    render, inputs = scene(**options)
    assert_schedules_agree(render, *inputs, tolerance=3e-4)


def test_equals_the_plain_ops(device):
    (clip, faces), uv, texture = soup(5), torch.rand(15, 2), torch.rand(16, 16, 2)
    faces = faces.to(device)

    def fused(clip, texture, uv):
        return ops.rasterize_textured(clip, faces, (8, 16), ops.mip_pyramid(texture), uv)[:2]

    def composed(clip, texture, uv):
        fragments = ops.rasterize(clip.detach(), faces, (8, 16), derivatives=True)
        query = ops.interpolate_with_derivatives(uv, faces, fragments)
        color = ops.sample_texture(texture, *query, mask=fragments.mask)
        return ops.with_motion_gradients(
            [color, fragments.mask[..., None].float()], clip, faces, fragments.face
        )

    found, expected = (
        outputs_and_gradients(f, (clip, texture, uv), device) for f in (fused, composed)
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_texel_per_pixel_reproduces_the_texture(device):
    clip, faces, uv = (tensor.to(device) for tensor in quad())
    texture = torch.rand(8, 16, 3, device=device)
    image = ops.rasterize_textured(clip, faces, (8, 16), texture, uv)
    torch.testing.assert_close(image.color[0], texture)
    assert (image.alpha == 1).all()


def test_a_quad_seen_face_on_has_finite_gradients(device):
    clip, faces, uv = quad(half=0.5)

    def render(clip, texture, uv):
        return ops.rasterize_textured(clip, faces.to(device), (8, 8), texture, uv)

    for uv_values in uv, torch.zeros_like(uv):
        found = outputs_and_gradients(render, (clip, torch.rand(16, 16, 3), uv_values), device)
        color, alpha, depth, _, *grads = found
        assert all(tensor.isfinite().all() for tensor in (color, alpha, *grads))
        assert torch.equal(depth.isfinite(), alpha[..., 0] > 0)
        assert len(grads) == 3


def test_gradcheck():
    render, inputs = scene(size=(6, 7), silhouettes=False)
    inputs = [tensor.double().requires_grad_() for tensor in inputs]
    assert torch.autograd.gradcheck(lambda *x: render(*x).color, inputs, eps=1e-7, fast_mode=True)


def test_nothing_to_draw(device):
    texture = torch.rand(4, 4, 3, device=device, requires_grad=True)
    clip, faces, uv = (tensor.to(device) for tensor in quad())
    image = ops.rasterize_textured(clip[:, :0], faces[:0], (4, 4), texture, uv[:0])
    assert (image.color == 0).all()
    image.color.sum().backward()
    assert (texture.grad == 0).all()
