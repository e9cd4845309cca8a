"""Writing a mesh as binary glTF."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rastergrad.files import assembly, gltf
from rastergrad.files.gltf_data import COMPONENT_TYPES, WIDTHS, Json, pack_glb
from rastergrad.files.images import encode_image
from rastergrad.render.mesh import Mesh
from rastergrad.render.texture import Material

_VERTEX_DATA, _INDEX_DATA = 34962, 34963
_LINEAR, _TRILINEAR = 9729, 9987
# Our colours hold their lighting already. Viewers without this extension show a matte surface.
_UNLIT = "KHR_materials_unlit"


class _Builder:
    def __init__(self) -> None:
        self.lists: dict[str, list[Json]] = defaultdict(list)
        self.blob = bytearray()

    def add(self, kind: str, item: Json) -> int:
        self.lists[kind].append(item)
        return len(self.lists[kind]) - 1

    def view(self, data: bytes, **fields: int) -> int:
        view = {"buffer": 0, "byteOffset": len(self.blob), "byteLength": len(data), **fields}
        self.blob += data + bytes(-len(data) % 4)
        return self.add("bufferViews", view)

    def accessor(self, values: np.ndarray, dtype: str = "<f4", target: int = _VERTEX_DATA) -> int:
        values = values.astype(dtype)
        accessor = {
            "bufferView": self.view(values.tobytes(), target=target),
            "componentType": next(key for key, name in COMPONENT_TYPES.items() if name == dtype),
            "type": next(key for key, width in WIDTHS.items() if width == values.shape[1]),
            "count": len(values),
            "min": values.min(0).tolist(),
            "max": values.max(0).tolist(),
        }
        return self.add("accessors", accessor)


def encode(mesh: Mesh, path: Path) -> dict[Path, bytes]:
    builder = _Builder()
    # glTF stores float32 vertices, but a node's translation can carry map coordinates.
    origin = assembly.as_array(mesh.bounds.mean(0)) * (mesh.vertices.dtype == torch.float64)
    primitives = [
        {**_geometry(builder, mesh, faces, origin), "material": _material(builder, material)}
        for material, faces in zip(mesh.materials, assembly.faces_by_material(mesh), strict=True)
        if len(faces)
    ]
    root = {
        "asset": {"version": "2.0", "generator": "rastergrad"},
        "extensionsUsed": [_UNLIT],
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0, **({"translation": origin.tolist()} if origin.any() else {})}],
        "meshes": [{"primitives": primitives}],
        "buffers": [{"byteLength": len(builder.blob)}],
        **builder.lists,
    }
    return {path: pack_glb(root, bytes(builder.blob))}


def _geometry(builder: _Builder, mesh: Mesh, faces: np.ndarray, origin: np.ndarray) -> Json:
    """glTF has one index for all attributes, so a vertex is repeated for each of its UVs."""
    corners = assembly.as_array(mesh.faces)[faces].astype(np.int64) << 32
    if mesh.uv_faces is not None:
        corners |= assembly.as_array(mesh.uv_faces)[faces]
    distinct, indices = np.unique(corners, return_inverse=True)
    vertex, uv = np.divmod(distinct, 2**32)
    attributes = {"POSITION": builder.accessor(assembly.as_array(mesh.vertices)[vertex] - origin)}
    if mesh.uv is not None:
        attributes["TEXCOORD_0"] = builder.accessor(assembly.as_array(mesh.uv)[uv])
    if mesh.colors is not None:
        colors = assembly.as_array(mesh.colors.float().clamp(0, 1))
        attributes["COLOR_0"] = builder.accessor(colors[vertex])
    return {
        "attributes": attributes,
        "indices": builder.accessor(indices.reshape(-1, 1), "<u4", _INDEX_DATA),
    }


def _material(builder: _Builder, material: Material) -> int:
    image, sampler = _with_opacity(material), material.texture.sampler
    model: Json = {"baseColorFactor": [1.0] * 4, "metallicFactor": 0.0, "roughnessFactor": 1.0}
    if image.shape[:2] == (1, 1):
        model["baseColorFactor"] = [*image[0, 0].clamp(0, 1).tolist(), 1.0][:4]
    else:
        wraps = {name: code for code, name in gltf.WRAPS.items()}
        filtering = {
            "magFilter": gltf.NEAREST if sampler.filter == "nearest" else _LINEAR,
            "minFilter": _TRILINEAR,
            "wrapS": wraps.get(sampler.wrap_u, wraps["border"]),
            "wrapT": wraps.get(sampler.wrap_v, wraps["border"]),
        }
        png = {"bufferView": builder.view(encode_image(image, ".png")), "mimeType": "image/png"}
        texture = {
            "source": builder.add("images", png),
            "sampler": builder.add("samplers", filtering),
        }
        model["baseColorTexture"] = {"index": builder.add("textures", texture)}
    description = {
        "name": material.name,
        "pbrMetallicRoughness": model,
        "alphaMode": "OPAQUE" if material.opacity is None else "BLEND",
        "doubleSided": material.double_sided,
        "extensions": {_UNLIT: {}},
    }
    return builder.add("materials", description)


def _with_opacity(material: Material) -> Tensor:  # [H, W, 3 or 4]
    if material.opacity is None:
        return material.texture.image.detach()
    images = [
        t.image.detach().float().permute(2, 0, 1) for t in (material.texture, material.opacity)
    ]
    size = [max(image.shape[dim] for image in images) for dim in (1, 2)]
    resized = [F.interpolate(image[None], size, mode="bilinear")[0] for image in images]
    return torch.cat(resized).permute(1, 2, 0)
