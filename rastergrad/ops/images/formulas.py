"""Formulas for the structural similarity of Wang et al. (2004), for values from 0 to 1."""

from typing import NamedTuple

from torch import Tensor

REACH = 5  # of the window, in pixels from its middle
SIGMA = 1.5
LUMINANCE_FLOOR, CONTRAST_FLOOR = 0.01**2, 0.03**2


class Statistics(NamedTuple):
    """Of two values x and y, or their means over a window."""

    x: Tensor
    y: Tensor
    squares: Tensor  # x² + y²
    product: Tensor


def statistics(x: Tensor, y: Tensor) -> Statistics:
    return Statistics(x, y, x * x + y * y, x * y)


def statistics_vjp(x: Tensor, y: Tensor, grad: Statistics) -> tuple[Tensor, Tensor]:
    grad_x = grad.x + 2 * x * grad.squares + y * grad.product
    return grad_x, grad.y + 2 * y * grad.squares + x * grad.product


def _terms(means: Statistics) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Luminance and contrast-and-structure, each with its divisor."""
    product, squares = means.x * means.y, means.x * means.x + means.y * means.y
    brightness, variance = squares + LUMINANCE_FLOOR, means.squares - squares + CONTRAST_FLOOR
    luminance = (2 * product + LUMINANCE_FLOOR) / brightness
    structure = (2 * (means.product - product) + CONTRAST_FLOOR) / variance
    return luminance, brightness, structure, variance


def similarity(means: Statistics) -> Tensor:
    luminance, _, structure, _ = _terms(means)
    return luminance * structure


def similarity_slopes(means: Statistics) -> Statistics:
    """Its derivative by each of the means."""
    luminance, brightness, structure, variance = _terms(means)
    by_luminance, by_structure = 2 * structure / brightness, 2 * luminance / variance
    x, y = means.x, means.y
    by_x = by_luminance * (y - luminance * x) + by_structure * (structure * x - y)
    by_y = by_luminance * (x - luminance * y) + by_structure * (structure * y - x)
    return Statistics(by_x, by_y, -0.5 * by_structure * structure, by_structure)
