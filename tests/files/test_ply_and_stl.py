import struct

import numpy as np
import pytest
from model_files import (
    CUBE,
    CUBE_FACES,
    QUAD,
    QUAD_FACES,
    assert_is_a_hard_cube,
    assert_near,
    colors_seen,
    lines,
    split_cube,
    text_ply,
    write,
)

import rastergrad as rg

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_ply_normals(tmp_path):
    points, faces, normals = split_cube()
    text = text_ply("x y z nx ny nz", np.c_[points, normals], faces)
    assert_is_a_hard_cube(rg.load_mesh(write(tmp_path / "a.ply", text)))


def test_normals_of_zero_are_none(tmp_path):
    text = text_ply("x y z nx ny nz", np.c_[QUAD, 0 * QUAD], QUAD_FACES)
    assert rg.load_mesh(write(tmp_path / "a.ply", text)).normals is None


@pytest.mark.parametrize("at_vertices", ["", "red green blue"])
def test_face_colours(tmp_path, at_vertices):
    vertices = np.c_[QUAD, np.ones((4, len(at_vertices.split())))]
    faces = np.c_[QUAD_FACES, [[255, 0, 0, 255], [0, 255, 0, 51]]]
    text = text_ply(f"x y z {at_vertices}", vertices, faces, "red green blue alpha")
    seen = colors_seen(rg.load_mesh(write(tmp_path / "a.ply", text)))
    assert_near(seen[[28, 3], [28, 3]], [[1, 0, 0], [0, 0.2, 0]], 1e-5)


@pytest.mark.parametrize(("odd", "white"), [(1.0001, 1), (7.5, 1), (255.5, 255), (0, 65535)])
def test_one_stray_colour_does_not_change_the_scale(tmp_path, odd, white):
    rows = np.c_[np.arange(60).reshape(20, 3), np.full((20, 3), float(white))]
    rows[0, 3] = odd
    cloud = rg.load_points(write(tmp_path / "a.ply", text_ply("x y z red green blue", rows)))
    assert_near(cloud.features[1:], np.ones((19, 3)), 1e-5)


def test_strips_of_triangles(tmp_path):
    head = text_ply("x y z", QUAD).replace("face 0", "tristrips 1")
    mesh = rg.load_mesh(write(tmp_path / "a.ply", head + "8 0 1 3 2 -1 0 1 2\n"))
    assert mesh.faces.tolist() == [[0, 1, 3], [2, 3, 1], [0, 1, 2]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (text_ply("x y z", np.c_[QUAD, QUAD[:, 0]]), "vertex row has 4 columns"),
        (text_ply("x y z", QUAD, np.c_[QUAD_FACES, [7, 7]]), "face row has 5 columns"),
        (
            text_ply("x y z", [])
            .replace("ascii", "binary_little_endian")
            .replace("x 0", "x 4")
            .encode()
            + np.ones(16, "<f4").tobytes(),
            "more than its header declares",
        ),
    ],
)
def test_an_undeclared_column_is_named(tmp_path, content, message):
    with pytest.raises(rg.FileError, match=message):
        rg.load_points(write(tmp_path / "a.ply", content))


def binary_stl(header=b"", word=0):
    faces = (struct.pack("<12x9fH", *corners.ravel(), word) for corners in CUBE[CUBE_FACES])
    return header.ljust(80) + struct.pack("<I", 12) + b"".join(faces)


def text_stl():
    facet = "facet normal 0 0 0\nouter loop\n{}endloop\nendfacet\n"
    facets = (facet.format(lines("  vertex", corners)) for corners in CUBE[CUBE_FACES])
    return f"solid vertex cube\n{''.join(facets)}endsolid\n".encode()


@pytest.mark.parametrize(
    "content",
    [text_stl(), text_stl().upper().replace(b"\n", b"\r\n"), binary_stl(), binary_stl(b"solid x")],
    ids=["text", "capitals", "binary", "binary that says solid"],
)
def test_stl(tmp_path, content):
    assert_is_a_hard_cube(rg.load_mesh(write(tmp_path / "a.stl", content)))
    with pytest.raises(rg.FileError, match="truncated"):
        rg.load_mesh(write(tmp_path / "a.stl", content[:-60]))


@pytest.mark.parametrize(
    ("header", "word"),
    [(b"", 0x8000 | 31 << 10), (b"COLOR=\0\0\0\xff", 31), (b"COLOR=\xff\0\0\xff", 0x8000)],
)
def test_stl_colours(tmp_path, header, word):
    mesh = rg.load_mesh(write(tmp_path / "a.stl", binary_stl(header, word)))
    assert_near(colors_seen(mesh)[16, 16], [1, 0, 0], 1e-5)


@pytest.mark.parametrize(("count", "padding"), [(0, 0), (5, 0), (12, 100)])
def test_an_stl_has_the_faces_that_it_stores(tmp_path, count, padding):
    content = bytes(80) + struct.pack("<I", count) + binary_stl()[84:] + bytes(padding)
    assert len(rg.load_mesh(write(tmp_path / "a.stl", content)).faces) == 12
