"""What real clients do, beyond the recorded calls."""

import numpy as np
import pytest
import torch
from harness import outputs_and_gradients, quad, soup

import rastergrad.compat.nvdiffrast as dr


def test_a_client_that_edits_ids_and_changes_index_buffers(device):
    clip, faces, uv = (tensor.to(device) for tensor in quad())
    clip.requires_grad_()
    rast, _ = dr.rasterize(dr.RasterizeGLContext(), clip, faces, np.array([4, 6]))
    assert type(rast) is torch.Tensor
    second = rast[..., 3] == 2
    rast[..., 3] = second.float()  # hide the first face, and renumber the second
    values, derivatives = dr.interpolate(uv[faces[1]], rast, faces.new_tensor([[0, 1, 2]]))
    assert derivatives.shape == (1, 4, 6, 0)
    assert (values[~second] == 0).all()
    assert values[0, 0, 5].tolist() == pytest.approx([5.5 / 6, 0.5 / 4])
    values.sum().backward()
    assert clip.grad.abs().sum() > 0


def test_options_that_switch_derivatives_off():
    clip, faces = soup(3)
    clip.requires_grad_()
    assert dr.rasterize(dr.RasterizeGLContext(False), clip, faces, (4, 4))[1].shape == (1, 4, 4, 0)
    assert not dr.rasterize(dr.RasterizeCudaContext(), clip, faces, (4, 4), grad_db=False)[
        1
    ].requires_grad


def test_range_mode_through_antialias_equals_separate_calls(device):
    clip, faces = soup(6)
    faces, context = faces.to(device), dr.RasterizeCudaContext()

    def shade(rast, pos, colors, tri):
        return dr.antialias(
            dr.interpolate(colors, rast, tri)[0], rast, pos, tri, pos_gradient_boost=2
        )

    def ranged(pos, colors):
        ranges = torch.tensor([[0, 2], [2, 4]], dtype=torch.int32)
        return shade(dr.rasterize(context, pos, faces, (12, 12), ranges)[0], pos, colors, faces)

    def separate(pos, colors):
        rasts = [
            (dr.rasterize(context, pos[None], tri, (12, 12))[0], tri) for tri in faces.split([2, 4])
        ]
        return torch.cat([shade(rast, pos[None], colors, tri) for rast, tri in rasts])

    inputs = clip[0], torch.rand(18, 3)
    found, expected = (outputs_and_gradients(f, inputs, device) for f in (ranged, separate))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_the_boost_scales_only_the_silhouette_gradient():
    clip, faces = soup(3)
    rast, color = (
        dr.rasterize(dr.RasterizeCudaContext(), clip, faces, (16, 16))[0],
        torch.rand(1, 16, 16, 2),
    )

    def results(boost):
        return outputs_and_gradients(
            lambda color, pos: dr.antialias(color, rast, pos, faces, None, boost), (color, clip)
        )

    (image, grad_color, grad_pos), boosted = results(1.0), results(3.0)
    assert grad_pos.abs().sum() > 0
    torch.testing.assert_close(boosted, [image, grad_color, 3 * grad_pos])


def test_prebuilt_mips_change_nothing():
    tex, uv, uv_da = torch.rand(1, 8, 8, 3), torch.rand(1, 4, 4, 2), torch.randn(1, 4, 4, 4)
    mip = dr.texture_construct_mip(tex, max_mip_level=2)
    assert torch.equal(
        dr.texture(tex, uv, uv_da, mip=mip), dr.texture(tex, uv, uv_da, max_mip_level=2)
    )
    found = outputs_and_gradients(lambda tex: dr.texture(tex, uv, uv_da, mip=mip), [tex])
    expected = outputs_and_gradients(lambda tex: dr.texture(tex, uv, uv_da, max_mip_level=2), [tex])
    torch.testing.assert_close(found, expected)


def test_log_level():
    assert dr.get_log_level() == 1
    dr.set_log_level(2)
    assert dr.get_log_level() == 2
    dr.set_log_level(1)


def test_uv_space_at_4096_and_500_views(cuda):
    clip, faces, uv = (tensor.cuda() for tensor in quad())
    for pos, side in (clip, 4096), (clip.expand(500, -1, -1), 160):
        rast, _ = dr.rasterize(dr.RasterizeGLContext(), pos, faces, [side, side])
        steps = (torch.arange(side, device=cuda) + 0.5) / side
        expected = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)
        assert (dr.interpolate(uv, rast, faces)[0] - expected).abs().max() < 1e-5


def test_bad_arguments_are_named():
    clip, faces, _ = quad()
    context = dr.RasterizeCudaContext()
    with pytest.raises(ValueError, match="needs ranges"):
        dr.rasterize(context, clip[0], faces, (4, 4))
    with pytest.raises(ValueError, match=r"the ends of ranges must lie in \[0, 3\), got 3"):
        dr.rasterize(context, clip[0], faces, (4, 4), torch.tensor([[1, 2]]))
    with pytest.raises(ValueError, match="needs uv_da or mip_level_bias"):
        dr.texture(
            torch.rand(1, 2, 2, 1), torch.rand(1, 1, 1, 2), filter_mode="linear-mipmap-linear"
        )
