"""Reading a glTF scene as one mesh."""

import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from rastergrad.files import assembly
from rastergrad.files.gltf_data import Document, Json
from rastergrad.files.images import split_alpha
from rastergrad.files.references import References
from rastergrad.ops.sampling.sampler import Wrap
from rastergrad.render.mesh import Mesh
from rastergrad.render.texture import Material

# Instances multiply a small file into a large mesh.
MAX_INSTANCES, MAX_ELEMENTS = 2**17, 2**26
REPEAT, NEAREST = 10497, 9728
WRAPS: dict[int, Wrap] = {REPEAT: "repeat", 33071: "border", 33648: "reflection"}
_TRIANGLES, _STRIP, _FAN = 4, 5, 6
_UNDERSTOOD = (
    "KHR_materials_",
    "KHR_lights_",
    "KHR_texture_transform",
    "KHR_mesh_quantization",
    "EXT_texture_webp",
)


class _Part(NamedTuple):
    vertices: np.ndarray  # [V, 3]
    faces: np.ndarray  # [F, 3]
    uv: np.ndarray | None  # [V, 2]
    colors: np.ndarray | None  # [V, 3]
    material: int | None


def read(path: Path, references: References) -> Mesh:
    """The default scene at rest: node transforms are applied, and animation is not."""
    document = Document(path, references)
    for extension in document.root.get("extensionsRequired", []):
        if not extension.startswith(_UNDERSTOOD):
            raise ValueError(f"needs the extension {extension}; export it without")
    instances = list(islice(_instances(document), MAX_INSTANCES + 1))
    if len(instances) > MAX_INSTANCES:
        raise ValueError(f"its scene is past the limit of {MAX_INSTANCES} primitives")
    total = sum(
        document.item("accessors", index)["count"]
        for primitive, _ in instances
        for index in (primitive["attributes"]["POSITION"], primitive.get("indices"))
        if index is not None
    )
    if total > MAX_ELEMENTS:
        raise ValueError(
            f"its count of vertices and indices, {total}, is past the limit of {MAX_ELEMENTS}"
        )
    if not instances:
        raise ValueError("its scene holds no triangles")
    parts = [_read_part(document, *instance) for instance in instances]

    def joined(arrays: list[np.ndarray | None], filler: list[float]) -> np.ndarray | None:
        if all(array is None for array in arrays):
            return None
        filled = zip(arrays, parts, strict=True)
        return np.concatenate(
            [np.tile(filler, (len(p.vertices), 1)) if a is None else a for a, p in filled]
        )

    uv = joined([part.uv for part in parts], [0, 0])
    colors = joined([part.colors for part in parts], [1, 1, 1])
    starts = np.cumsum([0] + [len(part.vertices) for part in parts])
    slots = {index: slot for slot, index in enumerate(dict.fromkeys(p.material for p in parts))}
    plain = assembly.make_material("", assembly.plain_color(colors is not None))
    return assembly.make_mesh(
        np.concatenate([part.vertices for part in parts]),
        np.concatenate([part.faces + start for part, start in zip(parts, starts, strict=False)]),
        [plain if i is None else _read_material(document, i, uv is not None) for i in slots],
        np.concatenate([np.full(len(part.faces), slots[part.material]) for part in parts]),
        uv,
        colors=None if colors is None else torch.from_numpy(colors).float(),
    )


def quaternion_matrix(w: float, x: float, y: float, z: float) -> np.ndarray:  # [3, 3]
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]], float)
    rotation: np.ndarray = np.eye(3) + 2 / (w * w + x * x + y * y + z * z) * (
        w * cross + cross @ cross
    )
    return rotation


def _instances(document: Document) -> Iterator[tuple[Json, np.ndarray]]:
    """Each primitive of triangles, with its matrix to the world."""
    scene = document.item("scenes", document.root.get("scene", 0))
    pending, visited = [(index, np.eye(4)) for index in reversed(scene.get("nodes", []))], set()
    while pending:
        index, world_from_parent = pending.pop()
        if index in visited:
            raise ValueError(f"node {index} has two parents, or is its own ancestor")
        visited.add(index)
        node = document.item("nodes", index)
        world_from_node = world_from_parent @ _parent_from_node(node)
        pending += [(child, world_from_node) for child in reversed(node.get("children", []))]
        if "mesh" in node:
            for primitive in document.item("meshes", node["mesh"])["primitives"]:
                if primitive.get("mode", _TRIANGLES) >= _TRIANGLES:
                    yield primitive, world_from_node


def _parent_from_node(node: Json) -> np.ndarray:  # [4, 4]
    if "matrix" in node:
        return np.array(node["matrix"], float).reshape(4, 4).T
    x, y, z, w = node.get("rotation", (0, 0, 0, 1))
    matrix = np.eye(4)
    matrix[:3, :3] = quaternion_matrix(w, x, y, z) * node.get("scale", 1)
    matrix[:3, 3] = node.get("translation", 0)
    return matrix


def _read_part(document: Document, primitive: Json, world_from_node: np.ndarray) -> _Part:
    attributes, material = primitive["attributes"], primitive.get("material")
    positions = document.accessor(attributes["POSITION"])

    def attribute(name: str) -> np.ndarray | None:
        values = document.accessor(attributes[name]) if name in attributes else None
        if values is not None and len(values) != len(positions):
            raise ValueError(f"{name} has a count of {len(values)} for {len(positions)} vertices")
        return values

    indices = np.arange(len(positions))
    if "indices" in primitive:
        indices = document.accessor(primitive["indices"])[:, 0].astype(np.int64)
    assembly.check_indices("vertex", indices, len(positions))
    faces = indices[_corners(primitive.get("mode", _TRIANGLES), len(indices))]
    if np.linalg.det(world_from_node) < 0:  # a mirror would turn the faces inside out
        faces = faces[:, ::-1]

    texture = {} if material is None else _base_color(document.item("materials", material))[1]
    transform = texture.get("extensions", {}).get("KHR_texture_transform", {})
    uv = attribute(f"TEXCOORD_{transform.get('texCoord', texture.get('texCoord', 0))}")
    if uv is not None:
        cos, sin = math.cos(transform.get("rotation", 0)), math.sin(transform.get("rotation", 0))
        uv = uv * np.array(transform.get("scale", 1.0)) @ [[cos, -sin], [sin, cos]] + transform.get(
            "offset", 0
        )
    colors = attribute("COLOR_0")
    vertices = positions @ world_from_node[:3, :3].T + world_from_node[:3, 3]
    return _Part(vertices, faces, uv, None if colors is None else colors[:, :3], material)


def _corners(mode: int, count: int) -> np.ndarray:  # [F, 3] into a primitive's indices
    k = np.arange(count - 2)
    if mode == _STRIP:
        return np.stack([k, k + 1 + k % 2, k + 2 - k % 2], 1)
    if mode == _FAN:
        return np.stack([k + 1, k + 2, 0 * k], 1)
    if count % 3:
        raise ValueError(f"a count of {count} indices does not make whole triangles")
    return np.arange(count).reshape(-1, 3)


def _base_color(material: Json) -> tuple[list[float], Json]:
    """The RGBA factor, and the reference to a texture, which may be empty."""
    if older := material.get("extensions", {}).get("KHR_materials_pbrSpecularGlossiness"):
        return older.get("diffuseFactor", [1] * 4), older.get("diffuseTexture", {})
    model = material.get("pbrMetallicRoughness", {})
    return model.get("baseColorFactor", [1] * 4), model.get("baseColorTexture", {})


def _read_material(document: Document, index: int, has_uv: bool) -> Material:
    material = document.item("materials", index)
    factor, reference = _base_color(material)
    image, sampler = None, {}
    if reference and has_uv:
        texture = document.item("textures", reference["index"])
        image = document.image(
            texture.get("extensions", {}).get("EXT_texture_webp", texture)["source"]
        )
        sampler = document.item("samplers", texture["sampler"]) if "sampler" in texture else {}
    opacity, mode = None, material.get("alphaMode", "OPAQUE")
    if mode != "OPAQUE":
        alpha = None if image is None else split_alpha(image)[1]
        opacity = factor[3] * (torch.ones(1, 1, 1) if alpha is None else alpha)
        opacity = (
            (opacity >= material.get("alphaCutoff", 0.5)).float() if mode == "MASK" else opacity
        )
    return assembly.make_material(
        material.get("name", ""),
        factor[:3],
        image,
        opacity,
        wrap=(WRAPS[sampler.get("wrapS", REPEAT)], WRAPS[sampler.get("wrapT", REPEAT)]),
        filter="nearest" if sampler.get("magFilter") == NEAREST else "bilinear",
        double_sided=material.get("doubleSided", False),
    )
