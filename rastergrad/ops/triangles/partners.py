"""Which faces meet at each edge, going by where their vertices are and not by their indices.

So a surface stays whole where a file splits its vertices, and even as a triangle soup.
"""

import torch
from torch import Tensor

MAX_FACES = 2**28  # the kernels' table has six slots for each


def check_face_count(where: str, faces: Tensor) -> None:
    if faces.shape[-2] > MAX_FACES:
        raise ValueError(f"{where}: faces must be at most {MAX_FACES}, got {faces.shape[-2]}")


def partner_corners(
    clip: Tensor,  # [1 or B, V, 4]
    faces: Tensor,  # [1 or B, F, 3]
) -> Tensor:  # like `faces`
    """For the edge opposite each corner, 3 × face + corner of another face on it, or -1 if none.

    Vertices are one if they coincide in all the views that share the faces. Of more than two faces
    on an edge, the first takes the last and the others take the first.
    """
    names = torch.arange(len(clip), device=clip.device)[:, None]
    for coordinate in (clip.float() + 0.0).view(torch.int32).unbind(2):  # -0 becomes 0
        names = hashed(names, coordinate)
    if len(faces) == 1:
        names = names.sum(0, keepdim=True)
    names = names.expand(len(faces), -1).gather(1, faces.flatten(1).long()).view(faces.shape)
    edges, corner = (names.roll(1, 2) + names.roll(-1, 2)).flatten(1).sort(stable=True)
    first, last = (torch.searchsorted(edges, edges, right=right) for right in (False, True))
    first, last = corner.gather(1, first), corner.gather(1, last - 1)
    partner = first.where(first != corner, last).where(first != last, -1)
    return partner.scatter(1, corner, partner).view(faces.shape)


def hashed(state: Tensor, value: Tensor) -> Tensor:
    """The next `state` of a 64-bit hash, whose collisions are too rare to matter."""
    state = (state * 0x5851F42D4C957F2D + value) * 0x2545F4914F6CDD1D
    return state ^ (state >> 29)
