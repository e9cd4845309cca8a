"""Round trips, files as people save them, and bad files. None needs the sample data."""

import base64
import json
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import torch
from model_files import write
from PIL import Image

import rastergrad as rg

TRIANGLE = "v 0 0 0\nv 1 0 0\nv 0 1 0\nvt 0 0\nvt 1 0\nvt 0 1\n"
PLY_HEADER = (
    "ply\nformat ascii 1.0\nelement vertex 3\nproperty float x\nproperty float y\n"
    "property float z\nelement face 1\nproperty list uchar int vertex_indices\nend_header\n"
)
PLY = PLY_HEADER + "0 0 0\n1 0 0\n0 1 0\n3 0 1 2\n"


def quad(**surface):
    vertices = torch.tensor([[0.0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]])
    faces = torch.tensor([[0, 1, 2], [0, 2, 3]])
    return rg.Mesh(
        vertices, faces, uv=torch.rand(6, 2), uv_faces=torch.arange(6).view(2, 3), **surface
    )


def eight_bit_texture(*shape):
    return rg.srgb_to_linear(torch.randint(256, shape) / 255)


def gltf(**changes):
    """A triangle whose UVs are its x and y."""
    data = struct.pack("<15f", 0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 1)
    accessor = {"bufferView": 0, "componentType": 5126, "count": 3}
    root = {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [
            {"primitives": [{"attributes": {"POSITION": 0, "TEXCOORD_0": 1}, "material": 0}]}
        ],
        "materials": [{}],
        "accessors": [{**accessor, "type": "VEC3"}, {**accessor, "type": "VEC2", "byteOffset": 36}],
        "bufferViews": [{"buffer": 0, "byteLength": 60}],
        "buffers": [{"uri": "data:;base64," + base64.b64encode(data).decode()}],
    }
    return json.dumps(root | changes)


def test_importing_loads_no_file_library():
    libraries = {"DracoPy", "PIL", "imageio", "OpenImageIO", "mapbox_earcut"}
    code = f"import sys, rastergrad; print({libraries} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_srgb_curve():
    encoded = torch.linspace(0, 2, 99, dtype=torch.float64, requires_grad=True)
    assert float(rg.srgb_to_linear(torch.tensor(0.5))) == pytest.approx(0.21404, abs=1e-5)
    back = rg.linear_to_srgb(rg.srgb_to_linear(encoded))
    torch.testing.assert_close(back, encoded)
    torch.testing.assert_close(torch.autograd.grad(back.sum(), encoded)[0], torch.ones_like(back))


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_png_round_trip_encodes_colour_but_not_alpha(tmp_path, channels):
    stored = torch.randint(256, (5, 7, channels)) / 255
    rg.write_image(tmp_path / "a.PNG", stored, linear=False)
    torch.testing.assert_close(rg.read_image(tmp_path / "a.PNG"), stored)
    linear = rg.read_image(tmp_path / "a.PNG", linear=True)
    torch.testing.assert_close(linear[..., 0], rg.srgb_to_linear(stored[..., 0]))
    assert torch.allclose(linear[..., -1], stored[..., -1]) == (channels % 2 == 0)
    rg.write_image(tmp_path / "b.png", linear)
    torch.testing.assert_close(rg.read_image(tmp_path / "b.png"), stored)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_exr_keeps_any_value(tmp_path, channels):
    image = torch.randn(5, 7, channels) * 100
    rg.write_image(tmp_path / "a.exr", image)
    assert torch.equal(rg.read_image(tmp_path / "a.exr", linear=True), image)


def test_an_image_is_known_by_its_content(tmp_path):
    rg.write_image(tmp_path / "a.png", torch.full((4, 4, 3), 0.2), linear=False)
    renamed = (tmp_path / "a.png").rename(tmp_path / "a.jpg")
    torch.testing.assert_close(rg.read_image(renamed), torch.full((4, 4, 3), 0.2))


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".exr"])
def test_truncated_image(tmp_path, suffix):
    path = tmp_path / f"photo{suffix}"
    rg.write_image(path, torch.rand(64, 64, 3))
    write(path, path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(rg.FileError, match=f"photo{suffix}: .*truncated"):
        rg.read_image(path)


def test_oversized_image_is_refused_by_its_header(tmp_path):
    rg.write_image(tmp_path / "a.png", torch.rand(4, 4, 3))
    data = bytearray((tmp_path / "a.png").read_bytes())
    data[16:24] = struct.pack(">II", 20000, 20000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(rg.FileError, match=r"huge\.png: .*(limit|oversized)"):
        rg.read_image(write(tmp_path / "huge.png", bytes(data)))


@pytest.mark.parametrize("name", ["a.glb", "my model #1.OBJ"])
def test_mesh_round_trip(tmp_path, name):
    cutout = rg.Texture(torch.randint(2, (4, 8, 1)).float())
    materials = [
        rg.Material(rg.Texture(eight_bit_texture(4, 8, 3), wrap="border"), opacity=cutout),
        rg.Material(rg.Texture.constant([0.1, 0.2, 0.3]), opacity=rg.Texture.constant([0.5])),
    ]
    mesh = quad(materials=materials, face_materials=torch.arange(2), colors=torch.rand(4, 3))
    rg.save_mesh(tmp_path / name, mesh)
    loaded = rg.load_mesh(tmp_path / name)
    for values, index in ("vertices", "faces"), ("uv", "uv_faces"), ("colors", "faces"):
        torch.testing.assert_close(*(getattr(m, values)[getattr(m, index)] for m in (loaded, mesh)))
    assert loaded.face_materials.tolist() == [0, 1]
    for got, wanted in zip(loaded.materials, materials, strict=True):
        torch.testing.assert_close(got.state_dict(), wanted.state_dict())
        assert got.texture.sampler == wanted.texture.sampler


@pytest.mark.parametrize("suffix", [".glb", ".obj", ".ply"])
def test_map_coordinates_survive(tmp_path, suffix):
    mesh = rg.Mesh(torch.rand(3, 3).double() + 4.1e6, torch.tensor([[0, 1, 2]]))
    rg.save_mesh(tmp_path / f"a{suffix}", mesh)
    torch.testing.assert_close(
        rg.load_mesh(tmp_path / f"a{suffix}").vertices, mesh.vertices, atol=1e-6, rtol=0
    )


def test_exported_material(tmp_path):
    rg.save_mesh(
        tmp_path / "a.glb", quad(texture=rg.srgb_to_linear(torch.full((8, 8, 3), 200 / 255)))
    )
    data = (tmp_path / "a.glb").read_bytes()
    (material,) = json.loads(data[20 : 20 + struct.unpack_from("<I", data, 12)[0]])["materials"]
    assert material["pbrMetallicRoughness"]["baseColorFactor"] == [1, 1, 1, 1]
    assert material["pbrMetallicRoughness"]["metallicFactor"] == 0
    assert material["alphaMode"] == "OPAQUE"
    png = write(tmp_path / "a.png", data[data.index(b"\x89PNG") :])
    assert (np.array(Image.open(png)) == 200).all()


def test_ply_does_not_drop_a_texture(tmp_path):
    with pytest.raises(rg.FileError, match="would lose"):
        rg.save_mesh(tmp_path / "a.ply", quad(texture=torch.rand(2, 2, 3)))
    assert not list(tmp_path.iterdir())


def test_points_round_trip(tmp_path):
    cloud = rg.PointCloud(
        torch.rand(9, 3), eight_bit_texture(9, 3), radii=torch.rand(9), opacities=torch.rand(9)
    )
    rg.save_points(tmp_path / "a.ply", cloud)
    torch.testing.assert_close(rg.load_points(tmp_path / "a.ply").state_dict(), cloud.state_dict())


@pytest.mark.parametrize(
    ("name", "text"), [("a.obj", TRIANGLE + "f 1/1 2/2 3/3\n"), ("a.ply", PLY), ("a.gltf", gltf())]
)
@pytest.mark.parametrize("ending", ["\r\n", "\r"])
def test_bom_line_ends_and_letter_case_change_nothing(tmp_path, name, text, ending):
    clean = rg.load_mesh(write(tmp_path / name, text))
    other = rg.load_mesh(
        write(tmp_path / "x" / name.upper(), "\ufeff" + text.replace("\n", ending))
    )
    assert len(clean.faces) == 1
    torch.testing.assert_close(other.state_dict(), clean.state_dict())


def test_obj_texture_options_and_names(tmp_path):
    rg.write_image(tmp_path / "maps" / "my wood.png", torch.rand(2, 2, 3))
    write(
        tmp_path / "a.mtl", "newmtl m\nKd 0 0 0\nmap_Kd -s 2 3 -o 0.1 Maps\\My Wood.PNG -clamp on\n"
    )
    mesh = rg.load_mesh(
        write(tmp_path / "a.obj", f"mtllib a.mtl\n{TRIANGLE}usemtl m\nf 1/1 2/2 3/3")
    )
    torch.testing.assert_close(
        mesh.uv[mesh.uv_faces[0]], torch.tensor([[0.1, 1], [2.1, 1], [0.1, -2]])
    )
    assert torch.equal(
        mesh.texture.image, rg.read_image(tmp_path / "maps/my wood.png", linear=True)
    )
    assert mesh.texture.sampler.wrap_u == "border"


def test_gltf_texture_transform_and_mirrored_node(tmp_path):
    rg.write_image(tmp_path / "t.png", torch.ones(2, 2, 3))
    transform = {"offset": [0, 1], "rotation": np.pi / 2, "scale": [0.5, 0.25]}
    texture = {"index": 0, "extensions": {"KHR_texture_transform": transform}}
    text = gltf(
        materials=[
            {
                "pbrMetallicRoughness": {
                    "baseColorTexture": texture,
                    "baseColorFactor": [1, 0.5, 0, 1],
                }
            }
        ],
        textures=[{"source": 0}],
        images=[{"uri": "t.png"}],
        nodes=[{"mesh": 0, "scale": [-1, 1, 1]}],
    )
    mesh = rg.load_mesh(write(tmp_path / "a.gltf", text))
    torch.testing.assert_close(mesh.uv, torch.tensor([[0, 1], [0, 0.5], [0.25, 1]]))
    assert mesh.texture.image[0, 0].tolist() == pytest.approx([1, 0.5, 0])
    assert mesh.faces.tolist() == [[2, 1, 0]]


def test_gltf_integers_may_have_a_decimal_point(tmp_path):
    texts = gltf(), json.dumps(json.loads(gltf(), parse_int=float))
    meshes = (rg.load_mesh(write(tmp_path / "a.gltf", text)) for text in texts)
    torch.testing.assert_close(*(mesh.state_dict() for mesh in meshes))


BINARY_PLY = PLY_HEADER.replace("ascii", "binary_little_endian").encode() + bytes(36)
BAD_MESHES = {
    "empty.obj": ("", "no faces"),
    "wide.obj": ((TRIANGLE + "f 1 2 3").encode("utf-16"), "UTF-16"),
    "cut.obj": (TRIANGLE + "f 1 2", "2 corners"),
    "short.obj": ("v 0 0\n" + TRIANGLE + "f 1 2 3", "'v' line"),
    "index.obj": (TRIANGLE + "f 1 2 4", "index 4 is out of range"),
    "zero.obj": (TRIANGLE + "f 0 1 2", "index 0 is out of range"),
    "uv.obj": (TRIANGLE + "f 1/1 2/2 3/9", "UV index 9"),
    "nan.obj": ("v nan 0 0\n" + TRIANGLE + "f 1 2 3", "not finite"),
    "cut.ply": (PLY[:-3], "truncated"),
    "header.ply": (PLY[:40], "truncated"),
    "binary.ply": (BINARY_PLY + b"\3\0\0\0\0", "truncated"),
    "index.ply": (PLY.replace("3 0 1 2", "3 0 1 7"), "index 7 is out of range"),
    "count.ply": (BINARY_PLY.replace(b"face 1", b"face 4000000000"), "cannot hold"),
    "other.ply": ("<html>", "not a PLY"),
    "cut.gltf": (gltf()[:99], "truncated"),
    "cut.glb": (b"glTF" + struct.pack("<III", 2, 9000, 100), "truncated"),
    "count.gltf": (gltf().replace('"count": 3', '"count": 3000000'), "cannot hold"),
    "cycle.gltf": (gltf(nodes=[{"children": [0]}]), "own ancestor"),
    "index.gltf": (gltf(nodes=[{"mesh": -1}]), "out of range"),
    "ktx.gltf": (gltf(extensionsRequired=["KHR_texture_basisu"]), "basisu"),
    "web.gltf": (gltf(buffers=[{"uri": "https://example.invalid/a.bin"}]), "model's folder"),
    "a.fbx": ("Kaydara", "models are read from"),
}


@pytest.mark.parametrize("name", BAD_MESHES)
def test_bad_mesh_names_the_file_and_the_cause(tmp_path, name):
    content, cause = BAD_MESHES[name]
    with pytest.raises(rg.FileError, match=f"{name}: .*{cause}"):
        rg.load_mesh(write(tmp_path / name, content))


def test_a_model_reaches_only_images_and_buffers_in_its_folder(tmp_path):
    rg.write_image(tmp_path / "private.png", torch.rand(2, 2, 3))
    write(tmp_path / "model/notes.txt", "a secret " * 9)
    model = write(tmp_path / "model/a.obj", f"mtllib a.mtl\n{TRIANGLE}usemtl m\nf 1/1 2/2 3/3")
    for name in "../private.png", tmp_path / "private.png":
        write(tmp_path / "model/a.mtl", f"newmtl m\nmap_Kd {name}")
        with pytest.warns(UserWarning, match="not in the model's folder"):
            assert rg.load_mesh(model).texture.image.shape == (1, 1, 3)
    write(tmp_path / "model/a.mtl", "newmtl m\nmap_Kd notes.txt")
    with pytest.raises(rg.FileError, match=r"notes\.txt: not an image"):
        rg.load_mesh(model)
    with pytest.raises(rg.FileError, match=r"not a \.bin file"):
        rg.load_mesh(write(tmp_path / "model/a.gltf", gltf(buffers=[{"uri": "notes.txt"}])))


def test_an_interrupted_save_leaves_the_old_files(tmp_path, monkeypatch):
    rg.save_mesh(tmp_path / "a.obj", quad(texture=torch.rand(2, 2, 3)))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    write_bytes = type(tmp_path).write_bytes

    def interrupt_at_the_geometry(path, data):
        write_bytes(path, data)
        if data.startswith(b"mtllib"):
            raise KeyboardInterrupt

    monkeypatch.setattr(type(tmp_path), "write_bytes", interrupt_at_the_geometry)
    with pytest.raises(KeyboardInterrupt):
        rg.save_mesh(tmp_path / "a.obj", quad(texture=torch.rand(2, 2, 3)))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
