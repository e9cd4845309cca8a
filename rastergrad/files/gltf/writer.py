"""Writing a mesh as binary glTF."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rastergrad.files import export
from rastergrad.files.gltf import looks
from rastergrad.files.gltf.document import COMPONENT_TYPES, WIDTHS, Json, pack_glb
from rastergrad.files.images import encode_image
from rastergrad.render.mesh import Mesh
from rastergrad.render.texture import Material

_VERTEX_DATA, _INDEX_DATA = 34962, 34963
_LINEAR, _TRILINEAR = 9729, 9987
_KEPT = "tangents", "one-sided materials", "highlights", "nearest filtering", "a wrap for each axis"


class _Builder:
    def __init__(self) -> None:
        self.lists: dict[str, list[Json]] = defaultdict(list)
        self.blob = bytearray()
        self.textures: dict[object, int] = {}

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
    export.warn_of_losses(path, mesh, _KEPT, looks.WRAPS.values())
    attributes = export.present(mesh, "uv", "colors", "opacities")
    if mesh.smooth:  # faces without normals are flat
        attributes |= {"normals": export.shading_normals(mesh), **export.present(mesh, "tangents")}
    rows, faces = export.with_one_index(mesh, attributes)
    # glTF stores float32 vertices, but a node's translation can carry map coordinates.
    origin = export.as_array(mesh.bounds.mean(0)) * (mesh.vertices.dtype == torch.float64)
    rows["vertices"] = rows["vertices"] - origin
    if not all(np.isfinite(values[faces]).all() for values in rows.values()):
        raise ValueError("glTF cannot hold vertices or attributes that are not finite")
    builder = _Builder()
    primitives = [
        {**_geometry(builder, rows, faces[own]), "material": _material(builder, material, mesh)}
        for material, own in zip(mesh.materials, export.faces_by_material(mesh), strict=True)
        if len(own)
    ]
    is_unlit = any("extensions" in material for material in builder.lists["materials"])
    root = {
        "asset": {"version": "2.0", "generator": "rastergrad glTF writer"},
        **({"extensionsUsed": [looks.UNLIT]} if is_unlit else {}),
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0, **({"translation": origin.tolist()} if origin.any() else {})}],
        "meshes": [{"primitives": primitives}],
        "buffers": [{"byteLength": len(builder.blob)}],
        **builder.lists,
    }
    return {path: pack_glb(root, bytes(builder.blob))}


def _geometry(builder: _Builder, rows: dict[str, np.ndarray], faces: np.ndarray) -> Json:
    used, indices = np.unique(faces, return_inverse=True)
    rows = {name: values[used] for name, values in rows.items()}
    columns = {
        "POSITION": rows["vertices"],
        "NORMAL": rows.get("normals"),
        "TEXCOORD_0": rows.get("uv"),
    }
    if "tangents" in rows and rows["tangents"][:, :3].any(1).all():
        along, side = np.split(rows["tangents"], [3], 1)
        along = along / np.linalg.norm(along, axis=1, keepdims=True)
        columns["TANGENT"] = np.hstack([along, np.where(side < 0, -1, 1)])
    if rows.keys() & {"colors", "opacities"}:
        colors = rows.get("colors", np.ones((len(used), 3)))
        columns["COLOR_0"] = np.hstack([colors, rows.get("opacities", colors[:, :0])]).clip(0, 1)
    return {
        "attributes": {n: builder.accessor(v) for n, v in columns.items() if v is not None},
        "indices": builder.accessor(indices.reshape(-1, 1), "<u4", _INDEX_DATA),
    }


def _material(builder: _Builder, material: Material, mesh: Mesh) -> int:
    model: Json = {"baseColorFactor": [1.0] * 4, "metallicFactor": 0.0, "roughnessFactor": 1.0}
    parts = [part for part in (material.texture, material.opacity) if part is not None]
    if all(map(export.is_constant, parts)):
        model["baseColorFactor"] = [*_with_opacity(material)[0, 0].clamp(0, 1).tolist(), 1.0][:4]
    else:
        if (key := tuple(parts)) not in builder.textures:
            builder.textures[key] = _texture(builder, material)
        model["baseColorTexture"] = {"index": builder.textures[key]}
    description = {
        "name": material.name,
        "pbrMetallicRoughness": model,
        "alphaMode": "OPAQUE" if material.opacity is None and mesh.opacities is None else "BLEND",
        "doubleSided": bool(material.double_sided),
    }
    if material.specular != 0:
        specular, shininess = material.specular.item(), material.shininess.item()
        description["extras"] = {looks.HIGHLIGHTS: [specular, shininess]}
        model["roughnessFactor"] = (2 / (max(shininess, 0) + 2)) ** 0.25  # of a highlight as wide
    elif mesh.colors is not None or not export.is_constant(material.texture):
        # Fitted colours hold their lighting already. A plain one needs light to show any shape.
        description["extensions"] = {looks.UNLIT: {}}
    return builder.add("materials", description)


def _texture(builder: _Builder, material: Material) -> int:
    varying = material.texture
    if material.opacity is not None and export.is_constant(varying):
        varying = material.opacity
    codes = {name: code for code, name in looks.WRAPS.items()}
    sampler = {
        "magFilter": looks.NEAREST if varying.filter == "nearest" else _LINEAR,
        "minFilter": _TRILINEAR,
        "wrapS": codes.get(varying.wrap[0], codes["border"]),
        "wrapT": codes.get(varying.wrap[1], codes["border"]),
    }
    png = encode_image(_with_opacity(material), ".png")
    image = builder.add("images", {"bufferView": builder.view(png), "mimeType": "image/png"})
    return builder.add("textures", {"source": image, "sampler": builder.add("samplers", sampler)})


def _with_opacity(material: Material) -> Tensor:  # [H, W, 3 or 4]
    if material.opacity is None:
        return material.texture.image.detach()
    images = [
        t.image.detach().float().permute(2, 0, 1) for t in (material.texture, material.opacity)
    ]
    size = [max(image.shape[dim] for image in images) for dim in (1, 2)]
    resized = [F.interpolate(image[None], size, mode="bilinear")[0] for image in images]
    return torch.cat(resized).permute(1, 2, 0)
