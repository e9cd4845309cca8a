"""The first release stored loaded models with their seams split, and without normals."""

import pytest
import torch
from model_files import (
    OBLIQUE,
    QUAD,
    QUAD_FACES,
    QUAD_UV,
    Gltf,
    assert_near,
    colors_seen,
    globe,
    mesh_of,
)

import rastergrad as rg


def as_released(mesh):
    """Without the version that `state_dict` records, as in a safetensors file too."""
    return dict(mesh.state_dict())


@pytest.mark.parametrize("smooth_steps", [False, True])
def test_a_fit_of_a_split_model_opens_whole(tmp_path, smooth_steps):
    (points, faces, uv), gltf = globe(8, 4), Gltf()
    primitive = gltf.primitive(points, faces, NORMAL=points, TEXCOORD_0=uv, COLOR_0=abs(points))
    new, old = gltf.load(tmp_path, [primitive]), mesh_of(points, faces, uv=uv, colors=abs(points))
    with torch.no_grad():
        old.colors.uniform_()
        (rg.smooth_steps(old) if smooth_steps else old.vertices).add_(0.1 * torch.randn(45, 3))
    if smooth_steps:
        rg.smooth_steps(new)
    parameters = [*new.parameters()]
    new.load_state_dict(as_released(old))
    assert_near(new.vertices, old.vertices.detach(), 1e-6)
    assert_near(colors_seen(new, OBLIQUE), colors_seen(old, OBLIQUE), 1e-5)
    assert set(new.parameters()) == set(parameters)


def test_textures_that_were_fitted_apart_stay_apart():
    def card(first, second):
        materials = [rg.Material(first), rg.Material(second)]
        return mesh_of(
            QUAD, QUAD_FACES, uv=QUAD_UV, materials=materials, face_materials=torch.arange(2)
        )

    shared, old = rg.Texture(torch.rand(2, 2, 3)), card(torch.rand(2, 2, 3), torch.rand(2, 2, 3))
    new = card(shared, shared)
    new.load_state_dict(as_released(old))
    torch.testing.assert_close(new.state_dict(), old.state_dict())


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_keeps_the_shape_that_its_normals_belong_to(assign):
    first, second = (
        rg.Mesh(torch.rand(12, 3), rg.sphere(0).faces, normals=torch.randn(12, 3)) for _ in "12"
    )
    first.vertices = torch.rand(12, 3)
    second.attribute("normals")
    second.load_state_dict(first.state_dict(), assign=assign)
    torch.testing.assert_close(second.attribute("normals"), first.attribute("normals"))
    assert torch.equal(second.wound_faces, first.wound_faces)
