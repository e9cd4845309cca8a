import pytest
import torch
from model_files import FRONT, QUAD, QUAD_FACES, QUAD_UV, assert_near, mesh_of

import rastergrad as rg

SMALL = FRONT.resized((4, 4))


def card(*materials):
    owners = torch.arange(2) % len(materials)
    return mesh_of(QUAD, QUAD_FACES, uv=QUAD_UV, materials=materials, face_materials=owners)


def premultiplied(color, opacity):
    """The product, filtered as any texture is."""
    with rg.ops.use_schedule("portable"):
        return rg.TextureRenderer()(card(rg.Material(color * opacity)), SMALL).color.detach()


@pytest.mark.parametrize("coarser", [1, 2])
def test_colour_is_filtered_with_its_opacity(device, coarser):
    color, opacity = torch.rand(16, 16, 3), torch.rand(16 // coarser, 16 // coarser, 1).round()
    mesh = card(rg.Material(color, opacity=opacity))
    expected = premultiplied(
        color, opacity.repeat_interleave(coarser, 0).repeat_interleave(coarser, 1)
    )
    assert_near(rg.TextureRenderer()(mesh.to(device), SMALL).color.cpu(), expected, 1e-4)


def test_a_cutout_beside_a_plain_texture():
    color, opacity = torch.rand(16, 16, 3), torch.rand(16, 16, 1)
    image = rg.TextureRenderer()(
        card(rg.Material(color, opacity=opacity), rg.Material(color)), SMALL
    )
    assert_near(image.color[0, 3, 3], premultiplied(color, opacity)[0, 3, 3], 1e-4)
    assert_near(image.color[0, 0, 0], premultiplied(color, 1)[0, 0, 0], 1e-6)


def test_a_clear_card_knows_the_colour_that_it_would_show():
    mesh = card(rg.Material(torch.full((4, 4, 1), 0.7), opacity=torch.zeros(4, 4, 1)))
    rg.TextureRenderer()(mesh, SMALL).color.sum().backward()
    assert_near(mesh.materials[0].opacity.image.grad, torch.full((4, 4, 1), 0.7), 1e-4)


def test_a_frozen_opacity_does_not_hang_on_its_colour():
    mesh = card(rg.Material(torch.rand(4, 4, 3), opacity=torch.rand(4, 4, 1)))
    mesh.materials[0].opacity.requires_grad_(False)
    image = rg.TextureRenderer()(mesh, SMALL)
    assert (image.color.requires_grad, image.alpha.requires_grad) == (True, False)
