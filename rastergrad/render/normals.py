"""Authored normals, and how they follow a mesh that is posed or deformed.

The corners that share a vertex and a normal form a fan. Its frame is made of the mean normal of its
faces and one of its edges. A vector keeps its coordinates in that frame, so it follows any rigid
motion exactly, and hard edges stay hard.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rastergrad import ops
from rastergrad.render.attributes import distinct_corners
from rastergrad.render.winding import consistently_wound


class Fans(NamedTuple):
    rows: Tensor  # [K, 3] each fan's vertex, the far end of its edge, and its normal
    faces: Tensor  # [F, 3] into `rows`
    wound_faces: Tensor  # the same, consistently wound


def find_fans(faces: Tensor, normal_faces: Tensor) -> Fans:
    fan_faces, corner = distinct_corners(normal_faces, faces)
    following = corner - corner % 3 + (corner + 1) % 3
    vertices, normals = faces.flatten(), normal_faces.flatten()
    rows = torch.stack([vertices[corner], vertices[following], normals[corner]], 1)
    return Fans(rows, fan_faces, consistently_wound(fan_faces, len(rows)))


def carried(
    vectors: Tensor,  # [N, 3] as they are in the shape `rest`
    fans: Fans,
    rest: Tensor,  # [V, 3]
    vertices: Tensor,  # [V, 3] or [B, V, 3]
    owners: Tensor | None = None,  # [N] each vector's fan, if they are not one for each
) -> Tensor:  # [N, 3] or [B, N, 3]
    """The `vectors` as they are in the shape `vertices`. Differentiable."""
    shapes = torch.cat([rest[None], vertices if vertices.dim() == 3 else vertices[None]])
    points = shapes.index_select(1, fans.rows[:, 0])
    edge = shapes.index_select(1, fans.rows[:, 1]) - points
    normal = ops.vertex_normals(points, fans.wound_faces)
    across = ops.unit_vectors(torch.linalg.cross(normal, edge))
    frames = torch.stack([torch.linalg.cross(across, normal), across, normal], 2)
    if owners is not None:
        frames = frames.index_select(1, owners)
    coordinates = (frames[0] * vectors[:, None]).sum(2, keepdim=True)
    moved = (frames[1:] * coordinates).sum(2)
    return moved if vertices.dim() == 3 else moved[0]


def against_their_normals(
    vertices: Tensor,  # [V, 3]
    faces: Tensor,  # [F, 3]
    normals: Tensor,  # [N, 3]
    normal_faces: Tensor,  # [F, 3]
) -> Tensor:  # [F] bool
    """The faces whose normals point well behind them. Those of foliage often lie nearly flat."""
    given = ops.unit_vectors(normals).index_select(0, normal_faces[:, 0])
    return (ops.face_normals(vertices, faces) * given).sum(1) < -0.5
