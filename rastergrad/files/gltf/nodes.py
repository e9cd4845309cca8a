"""The scene of a glTF file at rest: where each primitive stands, and how it is posed."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from rastergrad.files.gltf.document import Document, Json, numbers
from rastergrad.files.rotations import quaternion_matrices

# Instances multiply a small file into a large mesh.
MAX_PRIMITIVES, MAX_ELEMENTS = 2**17, 2**26


class Placed(NamedTuple):
    primitive: Json
    node: int
    matrices: np.ndarray  # [I, 4, 4] world from mesh, for each instance
    joints: np.ndarray | None  # [J, 4, 4] world from bind pose, if it has a skin
    weights: list[float]  # of its morph targets


def placed_primitives(document: Document) -> list[Placed]:
    parents = _parents(document)
    worlds = _world_matrices(document, parents)
    joints = cache(partial(_joint_matrices, document, worlds))
    placed: list[Placed] = []
    total = 0
    for index in _shown_nodes(document, parents):
        node = document.item("nodes", index)
        if "mesh" not in node:
            continue
        mesh, instances = document.item("meshes", node["mesh"]), _instances(document, node)
        given: Any = node.get("weights", mesh.get("weights", []))
        weights = numbers("a mesh's weights", given, len(given))
        for primitive in mesh["primitives"]:
            if "POSITION" not in primitive["attributes"]:
                continue
            # The joints place a skinned mesh, and its own node does not count.
            skin = joints(node["skin"]) if "skin" in node and _is_skinned(primitive) else None
            total += _size(document, primitive) * (len(instances) + sum(map(bool, weights)))
            if len(placed) == MAX_PRIMITIVES or total > MAX_ELEMENTS:
                raise ValueError(
                    f"its scene is past the limit of {MAX_PRIMITIVES} primitives, or of "
                    f"{MAX_ELEMENTS} vertices and indices"
                )
            matrices = worlds[index] @ instances if skin is None else instances
            placed.append(Placed(primitive, index, matrices, skin, weights))
    return placed


def _parents(document: Document) -> dict[int, int]:
    parents: dict[int, int] = {}
    for index, node in enumerate(document.root.get("nodes", [])):
        for child in node.get("children", []):
            document.item("nodes", child)
            if child in parents:
                raise ValueError(f"node {child} has two parents")
            parents[child] = index
    return parents


def _roots(document: Document, parents: dict[int, int]) -> list[int]:
    return [index for index in range(len(document.root.get("nodes", []))) if index not in parents]


def _world_matrices(document: Document, parents: dict[int, int]) -> dict[int, np.ndarray]:
    """Of all nodes, since a joint need not be in the scene."""
    worlds: dict[int, np.ndarray] = {}
    pending = _roots(document, parents)
    while pending:
        index = pending.pop()
        node = document.item("nodes", index)
        matrix = _parent_from_node(node)
        worlds[index] = worlds[parents[index]] @ matrix if index in parents else matrix
        pending += node.get("children", [])
    if stranded := parents.keys() - worlds.keys():
        raise ValueError(f"node {min(stranded)} is its own ancestor, or below one that is")
    return worlds


def _shown_nodes(document: Document, parents: dict[int, int]) -> Iterator[int]:
    roots = _roots(document, parents)
    if document.root.get("scenes"):
        roots = document.item("scenes", document.root.get("scene", 0)).get("nodes", [])
    pending, visited = roots[::-1], set()
    while pending:
        node = document.item("nodes", index := pending.pop())
        is_visible = node.get("extensions", {}).get("KHR_node_visibility", {}).get("visible", True)
        if is_visible and index not in visited:
            visited.add(index)
            pending += node.get("children", [])[::-1]
            yield index


def _parent_from_node(node: Json) -> np.ndarray:  # [4, 4]
    if "matrix" in node:
        return np.reshape(numbers("a node's matrix", node["matrix"], 16), (4, 4)).T
    parts = [
        np.array([numbers(f"a node's {name}", node.get(name, usual), len(usual))])
        for name, usual in _AT_REST.items()
    ]
    return np.asarray(_composed(*parts)[0])


_AT_REST = {"translation": [0, 0, 0], "rotation": [0, 0, 0, 1], "scale": [1, 1, 1]}


def _composed(translation: np.ndarray, rotation: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """[I, 4, 4] from parts [I or 1, 3 or 4]."""
    matrices = np.tile(np.eye(4), (max(map(len, (translation, rotation, scale))), 1, 1))
    matrices[:, :3, :3] = quaternion_matrices(np.roll(rotation, 1, 1)) * scale[:, None]
    matrices[:, :3, 3] = translation
    return matrices


def _instances(document: Document, node: Json) -> np.ndarray:  # [I, 4, 4] node from mesh
    given = node.get("extensions", {}).get("EXT_mesh_gpu_instancing", {}).get("attributes")
    if not given:
        return np.eye(4)[None]
    parts = [
        document.accessor(given[name.upper()], len(usual))
        if name.upper() in given
        else np.array([usual])
        for name, usual in _AT_REST.items()
    ]
    return _composed(*parts)


def _is_skinned(primitive: Json) -> bool:
    return bool(primitive["attributes"].keys() >= {"JOINTS_0", "WEIGHTS_0"})


def _joint_matrices(document: Document, worlds: dict[int, np.ndarray], index: int) -> np.ndarray:
    skin = document.item("skins", index)
    for joint in skin["joints"]:
        document.item("nodes", joint)
    matrices = np.reshape([worlds[joint] for joint in skin["joints"]], (-1, 4, 4))
    if "inverseBindMatrices" not in skin:
        return matrices
    inverses = document.accessor(skin["inverseBindMatrices"], 16).reshape(-1, 4, 4)
    if len(inverses) < len(matrices):
        raise ValueError(f"skin {index} has {len(matrices)} joints, and {len(inverses)} matrices")
    return np.asarray(matrices @ inverses[: len(matrices)].transpose(0, 2, 1))


def _size(document: Document, primitive: Json) -> int:
    """Its vertices and indices. Primitives may share a long list of vertices, and use few."""
    vertices = document.item("accessors", primitive["attributes"]["POSITION"])["count"]
    if "indices" not in primitive:
        return max(int(vertices), 1)
    indices = document.item("accessors", primitive["indices"])["count"]
    return max(int(min(vertices, indices) + indices), 1)
