"""Reflection of one light."""

from torch import Tensor

from rastergrad.ops import checks
from rastergrad.ops.formulas.vectors import Vector
from rastergrad.ops.runtime.definition import NoOptions
from rastergrad.ops.runtime.op import Op
from rastergrad.ops.shading import formulas
from rastergrad.ops.shading.formulas import Incidence


def blinn_phong(
    color: Tensor,
    normal: Tensor,
    to_camera: Tensor,
    to_light: Tensor,
    specular: Tensor,
    shininess: Tensor,
) -> Tensor:
    """The light [..., C] that reaches the camera from a light of strength 1. Differentiable in all.

    `color` is [..., C]. The three directions are [..., 3] or [3], of unit length. `specular` and
    `shininess` are [..., 1] or [].
    """
    where, pixels = "blinn_phong", color.shape[:-1]
    color = checks.geometry(where, "color", color, (*pixels, "C"))
    directions = [
        checks.geometry(where, name, vectors, (*pixels, 3), (3,)).expand(*pixels, 3)
        for name, vectors in (("normal", normal), ("to_camera", to_camera), ("to_light", to_light))
    ]
    gloss = [
        checks.geometry(where, name, values, (*pixels, 1), ()).expand(*pixels, 1)
        for name, values in (("specular", specular), ("shininess", shininess))
    ]
    return _blinn_phong(NoOptions(), color, *directions, *gloss)[0]


def portable(options: NoOptions, color: Tensor, *others: Tensor) -> tuple[Tensor]:
    normal, to_camera, to_light = (Vector(*vectors.split(1, -1)) for vectors in others[:3])
    gloss, lit = formulas.reflection(Incidence(normal, to_camera, to_light, *others[3:]))
    return ((color + gloss) * lit,)


_blinn_phong = Op("blinn_phong", NoOptions, portable, f"{__name__}_kernels")
