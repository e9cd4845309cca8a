"""What these ops share: their checks, and portable clip positions."""

from collections.abc import Callable

import torch
from torch import Tensor

from rastergrad.ops import checks
from rastergrad.ops.formulas.vectors import Vector
from rastergrad.ops.triangles.coverage import Corner
from rastergrad.ops.triangles.interpolation import checked_attribute


def checked_with_faces(
    where: str, name: str, values: Tensor, faces: Tensor, face: Tensor
) -> tuple[Tensor, Tensor]:
    """`values` [1 or B, V, C] and `faces` [1 or B, F, 3], for the rasterized `face` [B, H, W]."""
    checks.integer(where, "index_img", face, ("N", "H", "W"))
    values, faces = checked_attribute(where, (name, "vi"), values, faces, face.shape[0])
    checks.index_range_on_cpu(where, "index_img", face, faces.shape[1], lowest=-1)
    return values, faces


def to_clip(
    formula: Callable[[Vector, int, int], Corner], vertices: Tensor, height: int, width: int
) -> Tensor:  # [B, V, 3] -> [B, V, 4]
    return torch.stack(formula(Vector(*vertices.unbind(-1)), height, width), -1)
