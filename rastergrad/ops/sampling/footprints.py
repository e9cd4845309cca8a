"""Formulas from UV derivatives to a footprint: a mip level, and a line of taps on it."""

from typing import NamedTuple

from torch import Tensor

from rastergrad.ops.formulas import xp
from rastergrad.ops.formulas.varying import Varying
from rastergrad.ops.sampling.sampler import Sampler

# Coordinates and derivatives are cut off here, where float32 has no fraction left.
LIMIT = 2.0**23
# Keeps roots and logarithms of a footprint with no size or no direction differentiable.
TINY = 1e-16
LOG2_E = 1.4426950408889634


class Extent(NamedTuple):
    """The finest level's size in texels, and the index of the last level."""

    height: Tensor
    width: Tensor
    last_level: Tensor


class Footprint(NamedTuple):
    level: Tensor
    taps: Tensor  # at least 1; a fraction fades the last tap in
    step_u: Tensor  # from one tap to the next
    step_v: Tensor


class Ellipse(NamedTuple):
    """A pixel in texel space. Its squared axes are `mean` ± `spread`."""

    mean: Tensor
    spread: Tensor
    stretch: Tensor  # spread × the cosine of twice the major axis's angle
    shear: Tensor  # spread × the sine of that


def extent_of(height: Tensor, width: Tensor, last_level: Tensor, sampler: Sampler) -> Extent:
    if sampler.apron:
        height, width = height - 2, width - 2
    return Extent(height, width, last_level)


def finite(value: Tensor) -> Tensor:
    """NaN becomes 0, and huge values stop at a limit."""
    return xp.where(value == value, xp.clamp(value, -LIMIT, LIMIT), 0.0)


def finite_vjp(value: Tensor, grad: Tensor) -> Tensor:
    return xp.where(xp.abs(value) <= LIMIT, grad, 0.0)


def _in_texels(a: Varying, size: Tensor) -> Varying:
    return Varying(a.value, finite(a.dx * size), finite(a.dy * size))


def _in_texels_vjp(a: Varying, size: Tensor, grad: Varying) -> Varying:
    dx, dy = finite_vjp(a.dx * size, grad.dx), finite_vjp(a.dy * size, grad.dy)
    return Varying(grad.value, dx * size, dy * size)


def _ellipse(s: Varying, t: Varying) -> Ellipse:
    along_s, along_t = s.dx * s.dx + s.dy * s.dy, t.dx * t.dx + t.dy * t.dy
    stretch, shear = (along_s - along_t) * 0.5, s.dx * t.dx + s.dy * t.dy
    spread = xp.sqrt(stretch * stretch + shear * shear + TINY)
    return Ellipse((along_s + along_t) * 0.5, spread, stretch, shear)


def _ellipse_vjp(s: Varying, t: Varying, grad: Ellipse) -> tuple[Varying, Varying]:
    shape = _ellipse(s, t)
    grad_stretch = grad.stretch + grad.spread * shape.stretch / shape.spread
    grad_shear = grad.shear + grad.spread * shape.shear / shape.spread
    grad_s, grad_t = grad.mean + grad_stretch, grad.mean - grad_stretch
    zero = xp.zeros_like(grad_s)
    return (
        Varying(zero, s.dx * grad_s + t.dx * grad_shear, s.dy * grad_s + t.dy * grad_shear),
        Varying(zero, t.dx * grad_t + s.dx * grad_shear, t.dy * grad_t + s.dy * grad_shear),
    )


def _one_tap(level: Tensor) -> Footprint:
    return Footprint(level, xp.ones_like(level), xp.zeros_like(level), xp.zeros_like(level))


def _trilinear(shape: Ellipse) -> Footprint:
    """One tap as wide as the major axis."""
    return _one_tap(0.5 * xp.log2(shape.mean + shape.spread))


def _trilinear_vjp(shape: Ellipse, grad: Footprint) -> Ellipse:
    grad_major = grad.level * (0.5 * LOG2_E) / (shape.mean + shape.spread)
    return Ellipse(grad_major, grad_major, xp.zeros_like(grad_major), xp.zeros_like(grad_major))


def _squared_sizes(shape: Ellipse, most_taps: int) -> tuple[Tensor, Tensor, Tensor]:
    """The squares of the major axis, of a tap's width, and of the spacing of taps."""
    major = shape.mean + shape.spread
    tap = xp.maximum(shape.mean - shape.spread, major * (1 / (most_taps * most_taps)))
    return major, tap, xp.maximum(tap, 1.0)


def _elliptical(shape: Ellipse, most_taps: int) -> Footprint:
    """Taps as wide as the minor axis, side by side along the major one. Steps are in texels."""
    major, tap, spacing = _squared_sizes(shape, most_taps)
    # Of two expressions for the major axis's direction, the one that cannot vanish.
    sturdy = xp.abs(shape.stretch) + shape.spread
    s = xp.where(shape.stretch >= 0, sturdy, shape.shear)
    t = xp.where(shape.stretch >= 0, shape.shear, sturdy)
    to_step = xp.sqrt(spacing) / xp.sqrt(s * s + t * t)
    taps = xp.clamp(xp.sqrt(major / spacing), 1.0, most_taps * 1.0)
    return Footprint(0.5 * xp.log2(tap), taps, s * to_step, t * to_step)


def _elliptical_vjp(shape: Ellipse, most_taps: int, grad: Footprint) -> Ellipse:
    major, tap, spacing = _squared_sizes(shape, most_taps)
    result = _elliptical(shape, most_taps)
    # Gradients of logarithms, in which the products above are sums.
    grad_log_taps = xp.where(major >= spacing, grad.taps * result.taps, 0.0)
    grad_log_step = grad.step_u * result.step_u + grad.step_v * result.step_v
    grad_log_tap = grad.level * LOG2_E + xp.where(tap >= 1, grad_log_step - grad_log_taps, 0.0)
    limited = shape.mean - shape.spread < tap
    grad_major = 0.5 * (grad_log_taps + xp.where(limited, grad_log_tap, 0.0)) / major
    grad_minor = 0.5 * xp.where(limited, 0.0, grad_log_tap) / tap
    grad_angle = grad.step_v * result.step_u - grad.step_u * result.step_v
    turn = 0.5 * grad_angle / (shape.spread * shape.spread)
    return Ellipse(
        grad_major + grad_minor, grad_major - grad_minor, -turn * shape.shear, turn * shape.stretch
    )


def _screen(s: Varying, t: Varying, last_level: Tensor, sampler: Sampler) -> Footprint:
    """DRTK's rule: whole taps along the screen axis that is longer. Steps are in texels."""
    along_x = xp.sqrt(s.dx * s.dx + t.dx * t.dx + 1e-12)
    along_y = xp.sqrt(s.dy * s.dy + t.dy * t.dy + 1e-12)
    longer, shorter = xp.maximum(along_x, along_y), xp.minimum(along_x, along_y)
    taps = xp.clamp(xp.ceil(longer / shorter), 1.0, sampler.anisotropy * 1.0)
    level = xp.log2(longer / taps)
    length = xp.ones_like(level)
    if sampler.shorten_taps:
        length = xp.exp2(xp.minimum(last_level - level, 0.0))
    if sampler.all_taps:
        taps = xp.ones_like(taps) * sampler.anisotropy
    step = length / (taps + 1)
    step_s = xp.where(along_x > along_y, s.dx, s.dy) * step
    return Footprint(level, taps, step_s, xp.where(along_x > along_y, t.dx, t.dy) * step)


def footprint(u: Varying, v: Varying, bias: Tensor, extent: Extent, sampler: Sampler) -> Footprint:
    s, t = _in_texels(u, extent.width), _in_texels(v, extent.height)
    if sampler.footprint == "point":
        found = _one_tap(xp.zeros_like(u.value))
    elif sampler.footprint == "screen":
        found = _screen(s, t, extent.last_level, sampler)
    elif sampler.anisotropy == 1:
        found = _trilinear(_ellipse(s, t))
    else:
        found = _elliptical(_ellipse(s, t), sampler.anisotropy)
    step_u, step_v = found.step_u / extent.width, found.step_v / extent.height
    return Footprint(found.level + finite(bias), found.taps, step_u, step_v)


def footprint_vjp(
    u: Varying, v: Varying, extent: Extent, sampler: Sampler, grad: Footprint
) -> tuple[Varying, Varying]:
    """For the "ellipse" rule; the others have no gradient. The bias's gradient is `grad.level`."""
    s, t = _in_texels(u, extent.width), _in_texels(v, extent.height)
    grad = Footprint(grad.level, grad.taps, grad.step_u / extent.width, grad.step_v / extent.height)
    if sampler.anisotropy == 1:
        grad_shape = _trilinear_vjp(_ellipse(s, t), grad)
    else:
        grad_shape = _elliptical_vjp(_ellipse(s, t), sampler.anisotropy, grad)
    grad_s, grad_t = _ellipse_vjp(s, t, grad_shape)
    return _in_texels_vjp(u, extent.width, grad_s), _in_texels_vjp(v, extent.height, grad_t)


def blend_levels(level: Tensor, last_level: Tensor, sampler: Sampler) -> tuple[Tensor, Tensor]:
    """The finer level's index, and the next level's share."""
    level = xp.clamp(level, 0.0, last_level)
    finer = xp.floor(level)
    if sampler.blend_levels:
        return xp.to_int(finer), level - finer
    else:
        return xp.to_int(finer), xp.zeros_like(level)


def between_levels(level: Tensor, last_level: Tensor) -> Tensor:
    """Where the share of `blend_levels` follows `level`, and so passes its gradient on."""
    return (level >= 0) & (level < last_level)


def _tap_reach(index: Tensor, taps: Tensor) -> tuple[Tensor, Tensor]:
    """Which side of the middle a tap is on (-1, 0 or 1), and how far out its cell ends."""
    from_middle = index - (xp.ceil(taps) - 1) * 0.5
    reach = xp.abs(from_middle) + 0.5 - (xp.ceil(taps) - taps) * 0.5
    return xp.clamp(from_middle * 2, -1.0, 1.0), reach


def tap(index: Tensor, taps: Tensor) -> tuple[Tensor, Tensor]:
    """A tap's distance from the middle, in steps, and its weight.

    A line `taps` long is cut into unit cells from both ends, and the middle gets what is left. So
    a new tap appears with no weight, or by splitting the middle one, and the filter never jumps.
    """
    side, reach = _tap_reach(index, taps)
    cell = xp.where(side == 0, 2 * reach, xp.minimum(reach, 1.0))
    return side * xp.maximum(reach - 0.5, 0.0), cell / taps


def tap_vjp(index: Tensor, taps: Tensor, grad_distance: Tensor, grad_weight: Tensor) -> Tensor:
    side, reach = _tap_reach(index, taps)
    _, weight = tap(index, taps)
    cell_growth = xp.where(side == 0, 1.0, xp.where(reach <= 1, 0.5, 0.0))
    moved = xp.where(reach >= 0.5, 0.5 * side * grad_distance, 0.0)
    return moved + grad_weight * (cell_growth - weight) / taps
