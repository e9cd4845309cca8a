"""The normals of faces and vertices."""

from typing import NamedTuple

import torch
from torch import Tensor

from rastergrad.ops import checks
from rastergrad.ops.formulas.vectors import Vector
from rastergrad.ops.portable.rows import add_rows
from rastergrad.ops.runtime.op import Op
from rastergrad.ops.shading.directions import unit_vectors
from rastergrad.ops.triangles.areas import area_vector


class Options(NamedTuple):
    at_vertices: bool


def face_normals(vertices: Tensor, faces: Tensor) -> Tensor:
    """Unit normals [F, 3] or [B, F, 3] of `faces` [F, 3] over `vertices` [V, 3] or [B, V, 3].

    They are on the side where the corners run counter-clockwise, and are differentiable. A face
    with no area, or with a corner that is not finite, has a normal of zero.
    """
    return _normals("face_normals", vertices, faces, at_vertices=False)


def vertex_normals(vertices: Tensor, faces: Tensor) -> Tensor:
    """Unit normals like `vertices`: the area-weighted mean of the `face_normals` around each."""
    return _normals("vertex_normals", vertices, faces, at_vertices=True)


def _normals(where: str, vertices: Tensor, faces: Tensor, at_vertices: bool) -> Tensor:
    vertices = checks.geometry(where, "vertices", vertices, ("V", 3), ("B", "V", 3))
    checks.integer(where, "faces", faces, ("F", 3))
    checks.index_range_on_cpu(where, "faces", faces, vertices.shape[-2])
    return unit_vectors(_area_vectors(Options(at_vertices), vertices, faces)[0])


def portable(options: Options, vertices: Tensor, faces: Tensor) -> tuple[Tensor]:
    corners = (Vector(*vertices.index_select(-2, corner).unbind(-1)) for corner in faces.T)
    areas = torch.stack(area_vector(*corners), -1)
    if not options.at_vertices:
        return (areas,)
    at_corners = areas.repeat_interleave(3, -2).movedim(-2, 0)
    zeros = at_corners.new_zeros(vertices.shape[-2], *at_corners.shape[1:])
    return (add_rows(zeros, faces.flatten(), at_corners).movedim(0, -2).contiguous(),)


_area_vectors = Op("area_vectors", Options, portable, f"{__name__}_kernels")
