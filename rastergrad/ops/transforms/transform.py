"""Points through 4×4 matrices, at full precision whatever autocast and TF32 say."""

from typing import NamedTuple

import torch
from torch import Tensor

from rastergrad.ops.core import checks
from rastergrad.ops.core.op import Op


class Options(NamedTuple):
    batch: int


def transform_points(
    matrices: Tensor,  # [B, 4, 4], acting on columns
    points: Tensor,  # [V, 3] or [B, V, 3]
) -> Tensor:  # [B, V, 4]
    """`matrices` @ (x, y, z, 1). Differentiable in both.

    A point that is not finite stays so, and adds nothing to the matrices' gradient.
    """
    where = "transform_points"
    matrices = checks.geometry(where, "matrices", matrices, ("B", 4, 4))
    points = checks.geometry(where, "points", points, ("V", 3), ("B", "V", 3))
    points = points if points.dim() == 3 else points[None]
    options = Options(checks.batch(where, matrices=matrices, points=points))
    return _transform_points(options, matrices, points)[0]  # type: ignore[no-any-return]


def portable(options: Options, matrices: Tensor, points: Tensor) -> tuple[Tensor]:
    finite = points.isfinite().all(-1, keepdim=True)
    x, y, z = points.where(finite, 0.0).split(1, -1)
    along_x, along_y, along_z, origin = matrices[:, None].unbind(-1)
    return (torch.where(finite, x * along_x + y * along_y + z * along_z + origin, torch.nan),)


_transform_points = Op("transform_points", Options, portable, f"{__name__}_kernels")
