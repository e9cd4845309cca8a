"""Lights, and the surface that they and other shaders see.

A shader is any callable from a `Surface` to colours [B, H, W, C]. Each light is one, and lights
add up. A white light that falls squarely on a matte surface shows that surface's own colour.
Lights cast no shadows, and are frozen until `light.requires_grad_()`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rastergrad import ops
from rastergrad.ops import checks
from rastergrad.render.parameters import Fields, Holder, as_floats, as_position

Color = Tensor | Sequence[float] | float

_SHAPES: dict[str, list[tuple[int | str, ...]]] = {
    "color": [(), ("C",)],
    "direction": [(3,)],
    "position": [(3,)],
    "coefficients": [(9, "C")],
}


class Surface(NamedTuple):
    """What each pixel sees, in world space. Values outside `mask` mean nothing."""

    color: Tensor  # [B, H, W, C] the texture times the vertex colours
    position: Tensor  # [B, H, W, 3]
    normal: Tensor  # [B, H, W, 3] of unit length, on the side that is seen
    to_camera: Tensor  # [B, H, W, 3] of unit length
    specular: Tensor  # [B, H, W, 1]
    shininess: Tensor  # [B, H, W, 1]
    uv: Tensor  # [B, H, W, 2]
    uv_derivatives: Tensor  # [B, H, W, 2, 2]
    mask: Tensor  # [B, H, W] bool


Shader = Callable[[Surface], Tensor]


def dot(a: Tensor, b: Tensor) -> Tensor:  # [..., 3] -> [..., 1]
    return (a * b).sum(-1, keepdim=True)


def blinn_phong(surface: Surface, to_light: Tensor) -> Tensor:
    """The light reflected to the camera, of a unit light from the unit direction `to_light`."""
    return ops.blinn_phong(
        surface.color,
        surface.normal,
        surface.to_camera,
        to_light,
        surface.specular,
        surface.shininess,
    )


class Light(Holder):
    def _checked(self, fields: Fields) -> Fields:
        for name, given in fields.items():
            values = as_position(given) if name == "position" else as_floats(given)
            values = checks.geometry(type(self).__name__, name, values, *_SHAPES[name])
            fields[name] = self._on_own_device(values)
        return fields


class AmbientLight(Light):
    """The same light from every side. A `color` is a number or [C], here as in all lights."""

    color: Tensor  # [] or [C]

    FIELDS = ("color",)

    def __init__(self, color: Color = 0.2) -> None:
        super().__init__()
        self.update(color=color)

    def forward(self, surface: Surface) -> Tensor:
        return surface.color * self.color


class DirectionalLight(Light):
    """Parallel light. `direction` [3], of any length, points at where it comes from."""

    direction: Tensor  # [3]
    color: Tensor  # [] or [C]

    FIELDS = "direction", "color"

    def __init__(self, direction: Tensor | Sequence[float], color: Color = 1.0) -> None:
        super().__init__()
        self.update(direction=direction, color=color)

    def forward(self, surface: Surface) -> Tensor:
        return blinn_phong(surface, ops.unit_vectors(self.direction)) * self.color


class PointLight(Light):
    """Light from `position` [3]. It has `color` one unit away, and fades with distance squared."""

    position: Tensor  # [3]
    color: Tensor  # [] or [C]

    FIELDS = "position", "color"

    def __init__(self, position: Tensor | Sequence[float], color: Color = 1.0) -> None:
        super().__init__()
        self.update(position=position, color=color)

    def forward(self, surface: Surface) -> Tensor:
        offset = (self.position - surface.position).to(surface.normal.dtype)
        squared = dot(offset, offset).clamp(min=1e-12)
        return blinn_phong(surface, ops.unit_vectors(offset)) * self.color / squared


class SphericalHarmonicLight(Light):
    """Distant light on matte surfaces, as the first nine real spherical harmonics of its radiance.

    The `coefficients` [9, C] are those of 1; y, z, x; xy, yz, 3z² - 1, xz, x² - y², with no
    alternating signs.
    """

    coefficients: Tensor  # [9, C] or [9, 1]

    FIELDS = ("coefficients",)

    def __init__(self, coefficients: Tensor) -> None:
        super().__init__()
        self.update(coefficients=coefficients)

    def forward(self, surface: Surface) -> Tensor:
        x, y, z = surface.normal.split(1, -1)
        # Each harmonic's norm, times the share of its band that a matte surface passes on.
        first, second = 0.4886025 * 2 / 3, 1.0925484 / 4
        basis = [torch.full_like(x, 0.2820948), first * y, first * z, first * x]
        basis += [second * x * y, second * y * z, 0.3153916 / 4 * (3 * z * z - 1)]
        basis += [second * x * z, second / 2 * (x * x - y * y)]
        light = sum(term * weight for term, weight in zip(basis, self.coefficients, strict=True))
        return surface.color * light
