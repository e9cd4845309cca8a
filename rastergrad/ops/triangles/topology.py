"""How the faces of a mesh join."""

import torch
from torch import Tensor

from rastergrad.ops.core import checks


def opposite_vertices(faces: Tensor) -> Tensor:  # [F, 3] -> [F, 3] int32
    """For the edge opposite each corner, the far vertex of another face on it, or -1 if none.

    Faces join where they share two indices. Nothing is read on the host.
    """
    checks.integer("opposite_vertices", "faces", faces, ("F", 3))
    start, end = faces.roll(-1, 1).long(), faces.roll(1, 1).long()
    edge, order = (
        (torch.minimum(start, end) << 32 | torch.maximum(start, end)).flatten().sort(stable=True)
    )
    far = faces.flatten()[order].int()
    found = torch.full_like(far, -1)
    shared = edge[1:] == edge[:-1]
    found[:-1] = far[1:].where(shared, -1)
    found[1:] = far[:-1].where(shared, found[1:])
    return torch.empty_like(found).scatter_(0, order, found).view(-1, 3)
