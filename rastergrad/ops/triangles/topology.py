"""How the faces of a mesh join."""

import torch
from torch import Tensor

from rastergrad.ops import checks
from rastergrad.ops.runtime.definition import NoOptions
from rastergrad.ops.runtime.op import Op

MAX_FACES = 2**28  # the kernels' table has six slots for each


def opposite_vertices(faces: Tensor) -> Tensor:  # [F, 3] -> [F, 3] int32
    """For the edge opposite each corner, the far vertex of another face on it, or -1 if none.

    Faces join where they share two indices. Of more than two on an edge, the first takes the last
    and the others take the first. Nothing is read on the host.
    """
    where = "opposite_vertices"
    checks.integer(where, "faces", faces, ("F", 3))
    if faces.shape[0] > MAX_FACES:
        raise ValueError(f"{where}: faces must be at most {MAX_FACES}, got {faces.shape[0]}")
    return _opposite_vertices(NoOptions(), faces)[0]


def half_edges(faces: Tensor) -> tuple[Tensor, Tensor]:
    """The start and the end [F, 3] int64 of the edge opposite each corner of `faces` [F, 3]."""
    return faces.roll(-1, 1).long(), faces.roll(1, 1).long()


def unique_edges(faces: Tensor) -> tuple[Tensor, Tensor]:
    """Each edge's lower and higher vertex [2, E], sorted; and which is opposite a corner [F, 3]."""
    keys, opposite = _edge_keys(faces).unique(return_inverse=True)
    return torch.stack([keys >> 32, keys & 0xFFFFFFFF]), opposite


def adjacent_faces(faces: Tensor) -> Tensor:
    """The pairs [2, P] of `faces` [F, 3] that share an edge. More than two on one form a chain."""
    keys, corner = _edge_keys(faces).flatten().sort(stable=True)
    shared = keys[1:] == keys[:-1]
    return torch.stack([corner[:-1][shared], corner[1:][shared]]) // 3


def _edge_keys(faces: Tensor) -> Tensor:
    """Numbers [F, 3] that are equal for the `half_edges` of one edge."""
    start, end = half_edges(faces)
    return torch.minimum(start, end) << 32 | torch.maximum(start, end)


def portable(options: NoOptions, faces: Tensor) -> tuple[Tensor]:
    edge = unique_edges(faces)[1].flatten()
    corner = torch.arange(len(edge), dtype=torch.int32, device=edge.device)
    first = corner.scatter_reduce(0, edge, corner, "amin", include_self=False)[edge]
    last = corner.scatter_reduce(0, edge, corner, "amax", include_self=False)[edge]
    far = faces.flatten()[first.where(first != corner, last)]
    return (far.int().where(first != last, -1).view(-1, 3),)


_opposite_vertices = Op("opposite_vertices", NoOptions, portable, f"{__name__}_kernels")
