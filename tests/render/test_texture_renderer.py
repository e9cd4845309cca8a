import pytest
import torch
from harness import quad

from rastergrad import Camera, Material, Mesh, Texture, TextureRenderer, ops

FRONT = Camera.look_at((0, 0, 3), size=(8, 8), extent=2.0)


def card(**options):
    """A square that fills the view of `FRONT`, with UV (0, 0) at the top left."""
    _, faces, uv = quad()
    vertices = torch.stack([2 * uv[:, 0] - 1, 1 - 2 * uv[:, 1], 0 * uv[:, 0]], 1)
    return Mesh(vertices, faces, uv=uv, **options)


def test_shows_the_texture_upright_through_the_fused_op(device, monkeypatch):
    monkeypatch.delattr(ops, "rasterize")
    mesh = card(texture=torch.rand(8, 8, 3)).to(device)
    image = TextureRenderer()(mesh, FRONT)
    torch.testing.assert_close(image.color[0], mesh.texture.image)
    torch.testing.assert_close(image.depth, torch.full_like(image.depth, 3))


def test_textures_train_and_geometry_is_frozen():
    mesh = card(texture=torch.rand(8, 8, 3))
    trainable = [name for name, value in mesh.named_parameters() if value.requires_grad]
    assert trainable == ["materials.0.texture.image"]


def test_a_tensor_from_a_graph_keeps_its_gradient():
    source = torch.rand(8, 8, 3, requires_grad=True)
    TextureRenderer()(card(texture=2 * source), FRONT).color.sum().backward()
    torch.testing.assert_close(source.grad, torch.full_like(source, 2))


def test_materials_times_vertex_colours(device):
    image = torch.rand(8, 8, 3)
    materials = [Material(Texture(image)), Material(Texture.constant((0.2, 0.4, 0.6)))]
    mesh = card(
        materials=materials, face_materials=torch.tensor([0, 1]), colors=torch.full((4, 3), 0.5)
    )
    color = TextureRenderer()(mesh.to(device), FRONT).color[0].cpu()
    torch.testing.assert_close(color[7, 0], 0.5 * image[7, 0])
    torch.testing.assert_close(color[0, 7], torch.tensor([0.1, 0.2, 0.3]))


def test_one_sided_materials_vanish_from_behind():
    white = Texture.constant([1.0])
    materials = [Material(white, double_sided=False), Material(white)]
    mesh = card(materials=materials, face_materials=torch.tensor([0, 1]))
    both = Camera.look_at([(0, 0, 3), (0, 0, -3)], size=(8, 8), extent=2.0)
    covered = TextureRenderer()(mesh, both).alpha.mean((1, 2, 3))
    assert covered.tolist() == pytest.approx([1, 0.5], abs=0.07)


def test_supersampling_averages():
    cameras = Camera.look_at((0, 0, 3), size=(4, 4), extent=3.0)
    image = TextureRenderer(supersample=3)(card(), cameras)
    assert image.alpha[0, 1, :, 0].tolist() == pytest.approx([1 / 3, 1, 1, 1 / 3])
    torch.testing.assert_close(image.depth, torch.full_like(image.depth, 3))


def test_float64_positions_far_from_the_origin():
    mesh, offset = card(texture=torch.rand(8, 8, 3)), torch.tensor([4.1e6, -4.1e6, 0.0]).double()
    moved = Mesh(mesh.vertices + offset, mesh.faces, uv=mesh.uv, texture=mesh.texture)
    cameras = Camera.look_at(offset + torch.tensor([0, 0, 3]), offset, size=(8, 8), extent=2.0)
    torch.testing.assert_close(TextureRenderer()(moved, cameras).color[0], mesh.texture.image)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"faces": torch.tensor([[0, 1, 4]])}, r"faces must lie in \[0, 4\), got 4"),
        ({"texture": torch.rand(2, 2, 3)}, "needs uv"),
        ({"uv": torch.rand(3, 2)}, r"uv_faces must lie in \[0, 3\), got 3"),
        ({"texture": torch.rand(1, 1, 3), "colors": torch.rand(4, 2)}, "one channel count"),
    ],
)
def test_bad_meshes_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Mesh(**{"vertices": torch.rand(4, 3), "faces": quad()[1], **options})


def test_an_assigned_texture_follows_the_mesh_to_its_device():
    _, faces, uv = quad()
    mesh = Mesh(torch.rand(4, 3), faces, uv=uv).to("meta")
    mesh.texture = Texture.constant((0.3, 0.3, 0.3), size=(4, 4))
    assert mesh.texture.image.is_meta


def test_an_image_put_into_a_mesh_without_uvs_is_refused():
    square = card()
    bare = Mesh(square.vertices, square.faces)
    with pytest.raises(ValueError, match="needs uv"):
        bare.texture.image = torch.rand(4, 4, 3)
