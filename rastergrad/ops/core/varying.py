"""Formulas for quantities that carry their screen derivatives."""

from typing import NamedTuple

from torch import Tensor


class Varying(NamedTuple):
    """A quantity at a pixel, and its change per pixel to the right and per pixel down."""

    value: Tensor
    dx: Tensor
    dy: Tensor


def add(a: Varying, b: Varying) -> Varying:
    return Varying(a.value + b.value, a.dx + b.dx, a.dy + b.dy)


def scale(a: Varying, factor: Tensor) -> Varying:
    return Varying(a.value * factor, a.dx * factor, a.dy * factor)


def dot(a: Varying, b: Varying) -> Tensor:
    return a.value * b.value + a.dx * b.dx + a.dy * b.dy
