"""Damaged files load or raise `FileError`, and nothing else. `-m slow` tries many more."""

import json
import random
import re
import struct
import warnings

import numpy as np
import pytest
import torch
from model_files import QUAD, QUAD_FACES, QUAD_UV, Gltf, lines, mesh_of, text_ply, write

import rastergrad as rg

WORDS = (
    b"",
    b"-1",
    b"0",
    b"nan",
    b"inf",
    b"1e99",
    b"4294967296",
    b"9" * 30,
    b"0.5",
    b"x",
    b"#",
    b"\0",
)
VALUES = (
    None,
    -1,
    0,
    1,
    2**40,
    1e308,
    0.5,
    True,
    "",
    "x",
    [],
    [0],
    [[]],
    [1e308] * 3,
    {},
    float("nan"),
)


def rich_gltf():
    gltf = Gltf()
    rig = {"JOINTS_0": np.zeros((4, 4)), "WEIGHTS_0": np.ones((4, 4)) / 4}
    frames = {
        "NORMAL": QUAD + 2,
        "TANGENT": np.ones((4, 4)),
        "COLOR_0": np.ones((4, 4)) / 2,
    }
    first = gltf.primitive(QUAD, QUAD_FACES, 0, TEXCOORD_0=QUAD_UV, **rig, **frames)
    first["targets"] = [{"POSITION": gltf.data(QUAD)}]
    strip, points = (gltf.primitive(QUAD, [0, 1, 3, 2], 1) | {"mode": mode} for mode in (5, 0))
    sparse = {
        "count": 1,
        "indices": {"bufferView": 7, "componentType": 5125},
        "values": {"bufferView": 0},
    }
    gltf.root["accessors"][0]["sparse"] = sparse
    texture = gltf.texture(np.full((2, 2, 4), 99, "u1"))
    texture["extensions"] = {
        "KHR_texture_transform": {"scale": [1, 2], "rotation": 1, "offset": [0, 1]}
    }
    older = {"diffuseTexture": texture, "specularFactor": [1, 1, 1]}
    instances = {"EXT_mesh_gpu_instancing": {"attributes": {"TRANSLATION": gltf.data(QUAD)}}}
    return gltf.text(
        [first, strip, points],
        [
            {"mesh": 0, "skin": 0, "weights": [0.5], "children": [1], "rotation": [0, 0, 0, 1]},
            {"mesh": 0, "matrix": np.eye(4).ravel().tolist(), "extensions": instances},
        ],
        skins=[{"joints": [1], "inverseBindMatrices": gltf.data([np.eye(4)])}],
        materials=[
            {
                "pbrMetallicRoughness": {"baseColorTexture": texture},
                "alphaMode": "MASK",
                "alphaCutoff": 0.2,
            },
            {"extensions": {"KHR_materials_pbrSpecularGlossiness": older}, "name": "old"},
        ],
    )


def write_samples(folder):
    mesh = mesh_of(QUAD, QUAD_FACES, uv=QUAD_UV, normals=QUAD + 2, colors=abs(QUAD))
    rg.save_mesh(folder / "binary.ply", mesh)
    mesh.texture = torch.rand(2, 2, 3)
    rg.save_mesh(folder / "a.glb", mesh)
    write(folder / "a.gltf", rich_gltf())
    write(
        folder / "a.mtl", "newmtl m\nKd 1 0 0\nd 0.5\nKs 1 1 1\nNs 9\nmap_Kd -s 2 2 images/a.png\n"
    )
    rows = lines("v", np.c_[QUAD, abs(QUAD)]) + lines("vt", QUAD_UV) + "vn 0 0 1\n"
    write(folder / "a.obj", f"mtllib a.mtl\n{rows}usemtl m\nf 1/1/1 2/2/1 3/3/1\ns 2\nf -1 1 3 2\n")
    vertices, faces = np.c_[QUAD, QUAD, QUAD_UV], np.c_[QUAD_FACES, QUAD_FACES]
    write(folder / "text.ply", text_ply("x y z nx ny nz s t", vertices, faces, "red green blue"))
    write(folder / "text.stl", f"solid\nfacet\n{lines('vertex', QUAD[:3])}endfacet\nendsolid")
    write(folder / "binary.stl", bytes(80) + struct.pack("<I12x9fH", 1, *QUAD[:3].ravel(), 2**15))
    for suffix in ".png", ".jpg", ".exr":
        rg.write_image(folder / f"images/a{suffix}", torch.rand(6, 8, 3))
    frame = {
        "file_path": "images/a",
        "mask_path": "images/a.jpg",
        "transform_matrix": np.eye(4).tolist(),
    }
    root = {"fl_x": 9, "w": 8, "h": 6, "k1": 0.1, "applied_transform": np.eye(4).tolist()}
    write(folder / "a.json", json.dumps(root | {"frames": [frame], "ply_file_path": "text.ply"}))
    write(folder / "text/cameras.txt", "1 OPENCV 8 6 9 9 4 3 0.1 0 0 0\n")
    write(folder / "text/images.txt", "1 1 0 0 0 0 0 4 1 a.png\n1 2 -1\n")
    write(folder / "text/points3D.txt", "1 0 0 0 9 9 9 0.5 1 0\n2 1 0 0 9 9 9 0.5\n")
    write(folder / "binary/cameras.bin", struct.pack("<QIIQQ3d", 1, 1, 0, 8, 6, 9, 4, 3))
    write(
        folder / "binary/images.bin",
        struct.pack("<QI7dI6sQ", 1, 1, 1, 0, 0, 0, 0, 0, 4, 1, b"a.png", 0),
    )
    write(folder / "binary/points3D.bin", struct.pack("<QQ3d3BdQ8x", 1, 1, 0, 0, 0, 9, 9, 9, 0, 1))


def with_a_value_changed(node, chance):
    """A JSON tree, in place."""
    places = []

    def visit(parent):
        for key in parent if isinstance(parent, dict) else range(len(parent)):
            places.append((parent, key))
            if isinstance(parent[key], dict | list):
                visit(parent[key])

    visit(node)
    parent, key = chance.choice(places)
    if chance.random() < 0.2:
        del parent[key]
    else:
        parent[key] = chance.choice(VALUES)
    return node


def mutated(data, chance):
    at, kind = chance.randrange(len(data)), chance.random()
    if data.startswith(b"{") and kind < 0.9:
        return json.dumps(with_a_value_changed(json.loads(data), chance)).encode()
    if kind < 0.5 and (words := list(re.finditer(rb"[\w.-]+", data))):
        word = chance.choice(words)
        return data[: word.start()] + chance.choice(WORDS) + data[word.end() :]
    if kind < 0.8:
        new = chance.choice([chance.randbytes(1), chance.randbytes(4), b"\xff\xff\xff\x7f"])
        return data[:at] + new + data[at + len(new) :]
    return data[:at] + chance.choice([b"", data[chance.randrange(len(data)) :]])


def load(path):
    if path.parent.name == "images":
        rg.read_image(path)
    elif path.suffix in (".json", ".txt", ".bin"):
        capture = rg.load_capture(path)
        assert capture.photos().dim() == 4
        assert capture.points is None or capture.points.positions.dim() == 2
    else:
        path = path.with_suffix(".obj") if path.suffix == ".mtl" else path
        mesh = rg.load_mesh(path)
        assert mesh.wound_faces.shape == mesh.faces.shape
        rg.load_points(path)


MODELS = "a.obj", "a.mtl", "text.ply", "binary.ply", "text.stl", "binary.stl", "a.gltf", "a.glb"
COLMAP = [
    f"{kind}/{name}" for kind in ("text", "binary") for name in ("cameras", "images", "points3D")
]


@pytest.mark.parametrize("rounds", [30, pytest.param(1500, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name", [*MODELS, *COLMAP, "a.json", "images/a.png", "images/a.jpg", "images/a.exr"]
)
def test_only_file_errors(tmp_path, name, rounds):
    write_samples(tmp_path)
    (path,) = tmp_path.glob(f"{name}*")
    clean, chance, refused = path.read_bytes(), random.Random(f"{name} {rounds}"), 0
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        load(path)
        for _ in range(rounds):
            path.write_bytes(mutated(clean, chance))
            try:
                load(path)
            except rg.FileError:
                refused += 1
    assert refused or name == "a.mtl"  # whose faults are warnings
