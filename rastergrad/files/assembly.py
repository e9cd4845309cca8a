"""From what a file holds to a checked `Mesh` that is one surface."""

import numpy as np
import torch
from torch import Tensor

from rastergrad import ops
from rastergrad.files.errors import NoFaces
from rastergrad.files.materials import make_materials
from rastergrad.files.model import FLAT, Model, positions_tensor
from rastergrad.render.attributes import distinct_corners
from rastergrad.render.mesh import Mesh
from rastergrad.render.parameters import Fields
from rastergrad.render.welding import first_twins, joined, places
from rastergrad.render.winding import consistently_wound, faces_at, open_vertices

# A file without normals marks a hard edge by splitting it. A UV seam bends less than this cosine.
_HARD_EDGE = 0.8
_FRAMES = "normal", "tangent"


def make_mesh(model: Model) -> Mesh:
    if not len(model.faces):
        raise NoFaces
    if not (finite := np.isfinite(model.vertices)).all():
        raise ValueError(f"vertex {finite.all(1).argmin()} (from 0) is not finite")
    fields: Fields = {"vertices": positions_tensor(model.vertices), "faces": _tensor(model.faces)}
    fields |= {name: _tensor(values) for name, values in model.attributes.items()}
    groups = torch.as_tensor(model.smoothing, dtype=torch.int32)
    is_flat, twins = bool((groups == FLAT).all()), torch.arange(len(model.vertices))
    if "normals" in fields and not _are_directions(fields["normals"]).any():
        fields = {name: value for name, value in fields.items() if not name.startswith(_FRAMES)}
    if model.is_split:
        twins = _twins(fields["vertices"], fields["faces"], model.parts)
        if "normals" not in fields and not is_flat:
            fields |= _hard_edges(fields["vertices"], fields["faces"], twins)
    fields = joined(fields, twins)
    if "normals" in fields or groups.min() != groups.max():
        _complete_normals(fields, groups)
    if model.face_materials is not None:
        fields["face_materials"] = _tensor(model.face_materials)
    fields |= make_materials(model.looks, fields)
    return Mesh(**fields, smooth="normals" in fields or not is_flat)


def _tensor(array: np.ndarray) -> Tensor:
    dtype = np.float32 if array.dtype.kind == "f" else np.int32
    return torch.from_numpy(np.require(array, dtype, ["C", "W"]))


def _twins(vertices: Tensor, faces: Tensor, parts: np.ndarray | None) -> Tensor:
    """For each vertex, the first [V] that is the same point of the surface.

    Only borders join, first within each part, so that closed objects which touch stay apart.
    """
    twins = torch.arange(len(vertices))
    for owners in [None] if parts is None else [torch.from_numpy(parts), None]:
        if owners is None and parts is not None:
            faces = twins[faces].int()
        is_used = torch.zeros_like(twins, dtype=torch.bool).index_fill_(
            0, faces.flatten().long(), True
        )
        is_loose = ~is_used & (twins == torch.arange(len(twins)))
        chosen = (open_vertices(faces, len(vertices)) | is_loose).nonzero()[:, 0]
        keys = places(vertices, faces, chosen)
        keys = keys if owners is None else torch.cat([keys, owners[chosen, None]], 1)
        twins = torch.arange(len(twins)).index_put_((chosen,), chosen[first_twins(keys)])[twins]
    return twins


def _hard_edges(vertices: Tensor, faces: Tensor, twins: Tensor) -> Fields:
    """The normals [V, 3] that split vertices have at a crease, and zero elsewhere."""
    moved = twins != torch.arange(len(twins))
    involved = moved.index_fill(0, twins[moved], True)
    faces = faces_at(faces, involved)
    used, faces = faces.unique(return_inverse=True)
    seams, points = twins[used].unique(return_inverse=True)[1], vertices[used]
    wound = consistently_wound(seams[faces], len(used))
    faces = faces.where((wound == seams[faces]).all(1, keepdim=True), faces.flip(1))
    apart = ops.vertex_normals(points, faces).float()
    together = ops.vertex_normals(points.index_put((seams,), points), wound)[seams]
    bends = ((apart * together).sum(1) < _HARD_EDGE) & apart.any(1) & involved[used]
    hard = torch.isin(seams, seams[bends])
    if not hard.any():
        return {}
    return {"normals": torch.zeros(len(twins), 3).index_put_((used[hard],), apart[hard])}


def _are_directions(normals: Tensor) -> Tensor:  # [N, 3] -> [N] bool
    lengths: Tensor = torch.linalg.vector_norm(normals, dim=1)
    return (lengths > 0) & (lengths < torch.inf)


def _complete_normals(fields: Fields, groups: Tensor) -> None:
    """Corners without a normal get the mean of their smoothing group's faces at that vertex."""
    faces: Tensor = fields["faces"]
    normals: Tensor = fields.get("normals", torch.zeros(1, 3))
    given = _are_directions(normals)
    if given.all():
        return
    indices = fields.get("normal_faces", faces if "normals" in fields else torch.zeros_like(faces))
    fields["normals"] = normals.where(given[:, None], 0.0)
    if (kept := given[indices]).all():
        return
    own = groups.max() + 1 + torch.arange(len(faces), dtype=torch.int32)
    groups = own.where(groups == FLAT, groups)[:, None].expand(-1, 3)
    fans, corners = distinct_corners(faces, groups)
    points = fields["vertices"][faces.flatten()[corners]]
    blended = ops.vertex_normals(points, consistently_wound(fans, len(points))).float()
    indices = indices.where(kept, fans + len(normals))
    fields["normal_faces"], corners = distinct_corners(indices)
    fields["normals"] = torch.cat([normals, blended])[indices.flatten()[corners]]
