"""Meshes in PLY files, with MeshLab's and Blender's conventions for UVs and textures."""

from pathlib import Path

import numpy as np

from rastergrad.files import assembly, ply
from rastergrad.files.polygons import triangulate
from rastergrad.files.references import References
from rastergrad.render.mesh import Mesh

_UV_NAMES = ("s", "t"), ("u", "v"), ("texture_u", "texture_v")


def read(path: Path, references: References) -> Mesh:
    elements, comments = ply.read_ply(path)
    vertices, vertex = ply.vertex_positions(elements), elements["vertex"]
    face = elements.get("face", ply.Element({}, {}))
    polygons = face.lists.get("vertex_indices") or face.lists.get("vertex_index")
    if polygons is None:
        raise ValueError("holds no faces; is it a point cloud?")
    indices = polygons.values.astype(np.int64)
    assembly.check_indices("vertex", indices, len(vertices))
    corners, owners = triangulate(vertices[indices], polygons.sizes)

    uv_faces = None
    if "texcoord" in face.lists and (face.lists["texcoord"].sizes == 2 * polygons.sizes).all():
        pairs = face.lists["texcoord"].values.astype(np.float32).view(np.complex64)
        distinct, inverse = np.unique(pairs, return_inverse=True)
        uv: np.ndarray | None = distinct.view(np.float32).reshape(-1, 2)
        uv_faces = inverse[corners]
    else:
        uv = next((c for n in _UV_NAMES if (c := vertex.columns(*n)) is not None), None)

    names = [line[11:].strip() for line in comments if line.lower().startswith("texturefile")]
    images = [references.image(name) for name in names] if uv is not None else []
    # Files with a texture repeat its colours at the vertices.
    colors = None if any(image is not None for image in images) else ply.vertex_colors(vertex)
    plain = assembly.plain_color(colors is not None)
    materials = [
        assembly.make_material("", plain if image is None else assembly.WHITE, image)
        for image in images or [None]
    ]
    face_materials = np.zeros_like(owners)
    if len(materials) > 1 and "texnumber" in face.numbers:
        face_materials = face.numbers["texnumber"][owners].clip(0)
        assembly.check_indices("texture", face_materials, len(materials))
    uv = None if uv is None else assembly.flip_v(uv)
    return assembly.make_mesh(
        vertices, indices[corners], materials, face_materials, uv, uv_faces, colors
    )


def encode(mesh: Mesh, path: Path) -> dict[Path, bytes]:
    if len(mesh.materials) > 1 or not assembly.is_constant(mesh.texture):
        raise ValueError("PLY would lose the mesh's textures; write .glb or .obj")
    vertex = dict(zip("xyz", assembly.as_array(mesh.vertices).T, strict=True))
    if mesh.colors is not None:
        vertex |= ply.color_columns(mesh.colors * mesh.texture.image[0])
    face = {"vertex_indices": assembly.as_array(mesh.faces)}
    if mesh.uv is not None and mesh.uv_faces is not None:
        uv = assembly.flip_v(assembly.as_array(mesh.uv.float()))
        face["texcoord"] = uv[assembly.as_array(mesh.uv_faces)].reshape(-1, 6)
    return {path: ply.encode_ply({"vertex": vertex, "face": face})}
