"""Vectors scaled to unit length."""

import torch
from torch import Tensor

from rastergrad.ops import checks
from rastergrad.ops.formulas.vectors import Vector
from rastergrad.ops.runtime.definition import NoOptions
from rastergrad.ops.runtime.op import Op
from rastergrad.ops.shading import formulas


def unit_vectors(vectors: Tensor, facing: tuple[Tensor, Tensor] | None = None) -> Tensor:
    """`vectors` [..., 3] at unit length. Differentiable; zero ones stay so, and get no gradient.

    With `facing`, two more of that shape, each is reversed where their dot product is negative.
    """
    where = "unit_vectors"
    vectors = checks.geometry(where, "vectors", vectors, (*vectors.shape[:-1], 3))
    side = viewer = None
    if facing is not None:
        side, viewer = (checks.geometry(where, "facing", f, vectors.shape).detach() for f in facing)
    return _unit_vectors(NoOptions(), vectors, side, viewer)[0]


def portable(
    options: NoOptions, vectors: Tensor, side: Tensor | None, viewer: Tensor | None
) -> tuple[Tensor]:
    unit = formulas.unit(Vector(*vectors.unbind(-1)))
    if side is not None and viewer is not None:
        unit = formulas.face_forward(unit, Vector(*side.unbind(-1)), Vector(*viewer.unbind(-1)))
    return (torch.stack(unit, -1),)


_unit_vectors = Op("unit_vectors", NoOptions, portable, f"{__name__}_kernels")
