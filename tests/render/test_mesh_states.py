"""The first release stored loaded models with their seams split, and without normals."""

from pathlib import Path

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


@pytest.mark.parametrize("name", ["instances.gltf", "tints.gltf", "hashes.obj"])
def test_a_state_opens_though_its_file_now_gives_other_faces_colours_or_materials(name):
    """Release 0.1.0 loaded each file, and stored its changed state and its picture of that."""
    folder = Path(__file__).parents[1] / "released"
    state, picture = torch.load(folder / "states.pt")[name]
    for _ in "released", "stored again":
        mesh = rg.load_mesh(folder / name)
        rg.smooth_steps(mesh)
        mesh.load_state_dict(state)
        torch.testing.assert_close({key: mesh.state_dict()[key] for key in state}, dict(state))
        assert_near(colors_seen(mesh, OBLIQUE), picture, 1e-5)
        state = mesh.state_dict()


def test_parametrized_colours_stay():
    old, new = (mesh_of(QUAD, QUAD_FACES, colors=torch.rand(4, 3)) for _ in "12")
    for mesh in old, new:
        torch.nn.utils.parametrize.register_parametrization(mesh, "colors", torch.nn.Sigmoid())
    state = old.state_dict()
    state._metadata[""]["version"] = 1
    new.load_state_dict(state)
    assert torch.equal(new.colors, old.colors)


def test_colours_that_are_left_out_of_a_state_stay():
    mesh = mesh_of(QUAD, QUAD_FACES, colors=abs(QUAD))
    state = {key: value for key, value in mesh.state_dict().items() if key != "colors"}
    assert mesh.load_state_dict(state, strict=False).missing_keys == ["colors"]
    assert_near(mesh.colors, abs(QUAD), 0)
