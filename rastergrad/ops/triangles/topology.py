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


def portable(options: NoOptions, faces: Tensor) -> tuple[Tensor]:
    start, end = faces.roll(-1, 1).long(), faces.roll(1, 1).long()
    keys = (torch.minimum(start, end) << 32 | torch.maximum(start, end)).flatten()
    edge, corner = keys.unique(return_inverse=True)[1], torch.arange(len(keys), device=keys.device)
    first, last = (
        corner.scatter_reduce(0, edge, corner, extreme, include_self=False)[edge]
        for extreme in ("amin", "amax")
    )
    far = faces.flatten()[first.where(first != corner, last)]
    return (far.int().where(first != last, -1).view(-1, 3),)


_opposite_vertices = Op("opposite_vertices", NoOptions, portable, f"{__name__}_kernels")
