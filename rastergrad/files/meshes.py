"""Loading and saving meshes, by the file's extension."""

from pathlib import Path

from rastergrad.files import glb, gltf, obj, ply_mesh
from rastergrad.files.atomic import write_files
from rastergrad.files.errors import PathLike, blaming
from rastergrad.files.references import References
from rastergrad.render.mesh import Mesh
from rastergrad.render.texture import Texture

_READERS = {".obj": obj.read, ".ply": ply_mesh.read, ".gltf": gltf.read, ".glb": gltf.read}
_ENCODERS = {".glb": glb.encode, ".obj": obj.encode, ".ply": ply_mesh.encode}


def load_mesh(path: PathLike) -> Mesh:
    """A whole OBJ, PLY, glTF or GLB file as one mesh, with its materials in linear light.

    Vertices are float32, or float64 where that would lose the shape, as in map coordinates.
    """
    return load_mesh_and_sources(path)[0]


def load_mesh_and_sources(path: PathLike) -> tuple[Mesh, list[Path]]:
    """`load_mesh`, and every file that it read."""
    references = References(Path(path))
    with blaming(path):
        references.model.stat()
        reader = _READERS.get(references.model.suffix.lower())
        if reader is None:
            raise ValueError(f"meshes are read from {', '.join(_READERS)} files")
        return reader(references.model, references), references.found


def save_mesh(path: PathLike, mesh: Mesh) -> None:
    """Write a GLB, an OBJ with its MTL and PNGs, or a PLY, which holds no textures."""
    write_files(encode_mesh(Path(path), mesh))


def encode_mesh(path: Path, mesh: Mesh) -> dict[Path, bytes]:
    """The files that `save_mesh` would write."""
    with blaming(path):
        encoder = _ENCODERS.get(path.suffix.lower())
        if encoder is None:
            raise ValueError(f"meshes are written as {', '.join(_ENCODERS)} files")
        images = [part.image for part in mesh.modules() if isinstance(part, Texture)]
        if mesh.vertices.dim() != 2 or any(image.dim() != 3 for image in images):
            raise ValueError("a file holds one mesh, not a batch")
        if mesh.channels != 3 or not len(mesh.faces):
            raise ValueError(
                f"a file needs faces and 3 channels, got {len(mesh.faces)} and {mesh.channels}"
            )
        return encoder(mesh, path)
