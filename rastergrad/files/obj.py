"""Wavefront OBJ geometry.

The libraries with wheels for every supported Python merge the position and UV indices or round
to float32, and each misreads some real files, so the statements are read here.
"""

import io
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from rastergrad.files import assembly, mtl
from rastergrad.files.polygons import triangulate
from rastergrad.files.references import References
from rastergrad.render.mesh import Mesh
from rastergrad.render.srgb import linear_to_srgb, srgb_to_linear


@dataclass
class _Contents:
    positions: list[str] = field(default_factory=list)
    uvs: list[str] = field(default_factory=list)
    corners: list[str] = field(default_factory=list)  # as written: v, v/vt, v//vn or v/vt/vn
    # Each polygon's size and material, and the numbers of positions and UVs before it.
    polygons: list[tuple[int, int, int, int]] = field(default_factory=list)
    materials: dict[str, int] = field(default_factory=dict)
    libraries: list[str] = field(default_factory=list)


def read(path: Path, references: References) -> Mesh:
    contents = _read_contents(path)
    if not contents.polygons:
        raise ValueError("holds no faces; is it truncated, or not an OBJ file?")
    sizes, polygon_materials, positions_before, uvs_before = np.array(contents.polygons).T
    vertices = _numbers(contents.positions, 3, "v")
    indices = _indices(contents.corners, 0, positions_before.repeat(sizes))
    assembly.check_indices("vertex", indices, len(vertices), first=1)
    corners, owners = triangulate(vertices[indices], sizes)
    face_materials = polygon_materials[owners]

    colors = None
    if all(len(line.split()) >= 6 for line in contents.positions):
        stored = torch.from_numpy(_numbers(contents.positions, 6, "v")[:, 3:]).float()
        colors = srgb_to_linear(stored / 255 if stored.max() > 2 else stored)

    library = mtl.read_libraries(contents.libraries, references)
    definitions = [library.get(name, {}) for name in contents.materials]
    uv = uv_faces = None
    if contents.uvs:
        uv = _numbers([f"{line} 0" for line in contents.uvs], 2, "vt")
        uv_indices = _indices(contents.corners, 1, uvs_before.repeat(sizes))
        absent = uv_indices == _ABSENT
        assembly.check_indices("UV", uv_indices[~absent], len(uv), first=1)
        uv_faces = np.where(absent, len(uv), uv_indices)[corners]
        uv = np.concatenate([uv, np.zeros((int(absent.any()), 2))])
        uv, uv_faces = _transformed(uv, uv_faces, face_materials, definitions)
        uv, uv_faces = (None, None) if absent.all() else (assembly.flip_v(uv), uv_faces)
    plain = assembly.plain_color(colors is not None)
    materials = [
        mtl.make_material(name, definition, plain, None if uv is None else references)
        for name, definition in zip(contents.materials, definitions, strict=True)
    ]
    return assembly.make_mesh(
        vertices, indices[corners], materials, face_materials, uv, uv_faces, colors
    )


def encode(mesh: Mesh, path: Path) -> dict[Path, bytes]:
    """The OBJ file, its MTL file and their textures."""
    text = io.StringIO()
    text.write(f"mtllib {mtl.companion(path, '.mtl').name}\n")
    columns = assembly.as_array(mesh.vertices)
    if mesh.colors is not None:
        columns = np.hstack([columns, assembly.as_array(linear_to_srgb(mesh.colors.float()))])
    number = " %.17g" if columns.dtype == np.float64 else " %.9g"
    np.savetxt(text, columns, "v" + number * columns.shape[1])
    corners, corner = assembly.as_array(mesh.faces)[..., None], " %d"
    if mesh.uv is not None and mesh.uv_faces is not None:
        np.savetxt(text, assembly.flip_v(assembly.as_array(mesh.uv.double())), "vt %.9g %.9g")
        corners, corner = np.dstack([corners, assembly.as_array(mesh.uv_faces)]), " %d/%d"
    for name, faces in zip(mtl.names(mesh), assembly.faces_by_material(mesh), strict=True):
        text.write(f"usemtl {name}\n")
        np.savetxt(text, corners[faces].reshape(-1, corners[0].size) + 1, "f" + corner * 3)
    return {**mtl.encode(mesh, path), path: text.getvalue().encode(errors="surrogateescape")}


_ABSENT = np.iinfo(np.int64).min


def _read_contents(path: Path) -> _Contents:
    contents, material = _Contents(), ""
    for keyword, rest in mtl.statements(path):
        if keyword == "v":
            contents.positions.append(rest)
        elif keyword == "vt":
            contents.uvs.append(rest)
        elif keyword == "f":
            corners = rest.split()
            contents.corners += corners
            index = contents.materials.setdefault(material, len(contents.materials))
            contents.polygons.append(
                (len(corners), index, len(contents.positions), len(contents.uvs))
            )
        elif keyword == "usemtl":
            material = rest
        elif keyword == "mtllib":
            contents.libraries.append(rest)
    return contents


def _numbers(lines: list[str], count: int, keyword: str) -> np.ndarray:  # [len(lines), count]
    if not all(lines):  # NumPy would pass over it, and shift every later index
        raise ValueError(f"a {keyword!r} line holds no numbers")
    try:
        return np.loadtxt(lines, usecols=range(count), ndmin=2) if lines else np.empty((0, count))
    except ValueError as error:
        raise ValueError(f"a {keyword!r} line is malformed: {error}") from None


def _indices(corners: list[str], slot: int, before: np.ndarray) -> np.ndarray:
    """Indices from 0. The file counts from 1, or backwards from the latest entry."""
    words = (f"{corner}/".split("/")[slot] for corner in corners)
    written = np.fromiter((int(word) if word else _ABSENT for word in words), np.int64)
    return np.where(written == _ABSENT, written, written + np.where(written < 0, before, -1))


def _transformed(
    uv: np.ndarray,
    uv_faces: np.ndarray,
    face_materials: np.ndarray,
    definitions: list[mtl.Definition],
) -> tuple[np.ndarray, np.ndarray]:
    """Gives each material whose texture is scaled or offset its own moved UVs."""
    for index, definition in enumerate(definitions):
        _, scale, offset, _ = mtl.texture_map(definition.get("map_kd", ""))
        if scale != [1, 1] or offset != [0, 0]:
            faces = face_materials == index
            used, inverse = np.unique(uv_faces[faces], return_inverse=True)
            uv_faces[faces] = len(uv) + inverse.reshape(-1, 3)
            uv = np.concatenate([uv, uv[used] * scale + offset])
    return uv, uv_faces
