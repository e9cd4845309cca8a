"""Formulas for the boundary between a pixel and its neighbour, which is one `Step` away."""

from typing import NamedTuple

from torch import Tensor

from rastergrad.ops.formulas import xp
from rastergrad.ops.formulas.varying import Varying, add, safe_inverse, scale
from rastergrad.ops.triangles.barycentric import Pixel, barycentrics, edges, edges_vjp, interpolate
from rastergrad.ops.triangles.coverage import Corner

INFINITY = float("inf")
# Antialiasing accepts an edge this far outside the two centres, as rasterizers that snap leave it.
SNAP_MARGIN = 1 / 16


class Step(NamedTuple):
    x: Tensor
    y: Tensor


class Facet(NamedTuple):
    """A triangle as seen from a pixel: edge functions that are positive inside, and z/w."""

    edge_a: Varying
    edge_b: Varying
    edge_c: Varying
    depth: Varying
    orientation: Tensor  # the sign that made the edge functions so


def facet(a: Corner, b: Corner, c: Corner, pixel: Pixel) -> Facet:
    edge_a, edge_b, edge_c = edges(a, b, c, pixel)
    volume = edge_a.value * a.w + edge_b.value * b.w + edge_c.value * c.w
    inverse, sign = safe_inverse(volume), xp.where(volume < 0, -1.0, xp.ones_like(volume))
    z = (edge_a.value * a.z + edge_b.value * b.z + edge_c.value * c.z) * inverse
    change = add(scale(edge_a, a.z - z * a.w), scale(edge_b, b.z - z * b.w))
    change = scale(add(change, scale(edge_c, c.z - z * c.w)), inverse)
    depth = Varying(z, change.dx, change.dy)
    return Facet(scale(edge_a, sign), scale(edge_b, sign), scale(edge_c, sign), depth, sign)


def _rate(a: Varying, step: Step) -> Tensor:
    return a.dx * step.x + a.dy * step.y


def _clears(edge: Varying, step: Step, margin: Tensor) -> Tensor:
    return edge.value + _rate(edge, step) > margin * (xp.abs(edge.dx) + xp.abs(edge.dy))


def _contains(triangle: Facet, step: Step, pixel: Pixel) -> Tensor:
    """Whether the centre one `step` away is inside by more than rounding can explain."""
    margin = 2.0**-12 + (pixel.half_width + pixel.half_height) * 2.0**-23
    inside = _clears(triangle.edge_a, step, margin) & _clears(triangle.edge_b, step, margin)
    return inside & _clears(triangle.edge_c, step, margin)


def _cut_motion(
    own: Varying, other: Varying, step: Step, unit: Tensor, limit: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`boundary_motion` where two planes of depth cut each other.

    Pairs along x and pairs along y both see all of the area that the cut sweeps, so each gets the
    share for which the cut faces it.
    """
    closing = Varying(unit, own.dx - other.dx, own.dy - other.dy)
    steepness = xp.sqrt(closing.dx * closing.dx + closing.dy * closing.dy)
    least = xp.sqrt(own.dx * own.dx + own.dy * own.dy + unit * unit) * (1 / limit)
    facing = _rate(closing, step) * safe_inverse(steepness)
    forward = facing * safe_inverse(xp.maximum(steepness, least))
    return own.dx * forward, own.dy * forward, -forward


def _along(a: Varying, step: Step) -> Varying:
    return Varying(a.value, a.dx * xp.abs(step.x), a.dy * xp.abs(step.y))


def boundary_motion(
    own: Facet, other: Facet, alone: Tensor, step: Step, pixel: Pixel, limit: float, drtk: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """How far the boundary moves along `step` as the pixel's fragment moves in x, y and z/w.

    `other` is the neighbour's triangle, unless the pixel is `alone` beside the background. Where
    two surfaces cut each other at a flat angle, `limit` caps the result.
    """
    covers_other = _contains(own, step, pixel)
    over_other = _contains(other, Step(step.x * 0, step.y * 0), pixel)
    occludes = alone | (over_other & ~covers_other)
    if drtk:
        # DRTK looks along the step alone, and so counts a change of depth in both directions.
        own_plane, other_plane = _along(own.depth, step), _along(other.depth, step)
        x, y, z = _cut_motion(own_plane, other_plane, step, xp.ones_like(own_plane.dx), limit)
    else:
        unit = xp.abs(own.depth.value) * 1e-4
        x, y, z = _cut_motion(own.depth, other.depth, step, unit, limit)
        # Triangles under a pixel wide contain neither centre, but a jump in depth gives them away.
        own_slope, other_slope = _rate(own.depth, step), _rate(other.depth, step)
        gap = other.depth.value + other_slope - own.depth.value
        jumps = gap > 2 * (xp.abs(own_slope) + xp.abs(other_slope)) + 0.1 * unit
        occludes = occludes | (jumps & ~covers_other)
    cuts = over_other & covers_other & ~alone
    return (
        xp.where(cuts, x, xp.where(occludes, step.x, 0.0)),
        xp.where(cuts, y, xp.where(occludes, step.y, 0.0)),
        xp.where(cuts, z, 0.0),
    )


def peeled_at_neighbour(depth: Tensor, in_front: Tensor, in_front_of_neighbour: Tensor) -> Tensor:
    """Whether the fragment's surface goes on, but belongs to an earlier layer at the neighbour."""
    return in_front_of_neighbour > 0.5 * (in_front + depth)


def fragment_position(
    a: Corner, b: Corner, c: Corner, first: Varying, second: Varying, pixel: Pixel
) -> tuple[Tensor, Tensor, Tensor]:
    """Where the surface point with these barycentrics lands: in pixels, and in z/w."""
    inverse = safe_inverse(interpolate(a.w, b.w, c.w, first, second).value)
    return (
        interpolate(a.x, b.x, c.x, first, second).value * inverse * pixel.half_width,
        interpolate(a.y, b.y, c.y, first, second).value * inverse * pixel.half_height,
        interpolate(a.z, b.z, c.z, first, second).value * inverse,
    )


def _weighted(corner: Corner, weight: Tensor) -> Corner:
    return Corner(corner.x * weight, corner.y * weight, corner.z * weight, corner.w * weight)


def fragment_position_vjp(
    a: Corner, b: Corner, c: Corner, pixel: Pixel, grad_x: Tensor, grad_y: Tensor, grad_z: Tensor
) -> tuple[Corner, Corner, Corner]:
    """For the point that the pixel sees, whose barycentrics are held fixed."""
    first, second = barycentrics(a, b, c, pixel)
    x, y, z = fragment_position(a, b, c, first, second, pixel)
    grad_w = -(grad_x * x + grad_y * y + grad_z * z)
    grad = Corner(grad_x * pixel.half_width, grad_y * pixel.half_height, grad_z, grad_w)
    grad = _weighted(grad, safe_inverse(interpolate(a.w, b.w, c.w, first, second).value))
    third = 1 - first.value - second.value
    return _weighted(grad, first.value), _weighted(grad, second.value), _weighted(grad, third)


def _side(p: Corner, q: Corner, r: Corner) -> Tensor:
    """Its sign tells on which side of the edge from p to q the corner r is seen."""
    q_x, q_y = q.x * p.w - p.x * q.w, q.y * p.w - p.y * q.w
    return q_x * (r.y * p.w - p.y * r.w) - q_y * (r.x * p.w - p.x * r.w)


def _folds(p: Corner, q: Corner, own: Corner, far: Corner) -> Tensor:
    """Whether the two triangles on the edge from p to q are seen on one side of it."""
    return (_side(p, q, own) > 0) == (_side(p, q, far) > 0)


def silhouette_bits(
    a: Corner,
    b: Corner,
    c: Corner,
    far_a: Corner,
    far_b: Corner,
    far_c: Corner,
    open_a: Tensor,
    open_b: Tensor,
    open_c: Tensor,
) -> Tensor:
    """Bit k marks a silhouette opposite corner k: an open edge, or a fold to the far vertex."""
    bit_a = xp.to_int(open_a | _folds(b, c, a, far_a))
    bit_b = xp.to_int(open_b | _folds(c, a, b, far_b))
    return bit_a + 2 * bit_b + 4 * xp.to_int(open_c | _folds(a, b, c, far_c))


def is_nearer(face: Tensor, depth: Tensor, other_face: Tensor, other_depth: Tensor) -> Tensor:
    """Of two pixels with different faces exactly one is the nearer. An empty one never is."""
    closer = (depth < other_depth) | ((depth == other_depth) & (face > other_face))
    return (face >= 0) & (closer | (other_face < 0))


def _distance(edge: Varying, step: Step) -> Tensor:
    return -edge.value * safe_inverse(_rate(edge, step))


def _exit_at(edge: Varying, step: Step) -> Tensor:
    return xp.where(_rate(edge, step) < 0, _distance(edge, step), INFINITY)


def _entered_by(edge: Varying, step: Step, distance: Tensor) -> Tensor:
    return (_rate(edge, step) < 0) | (edge.value + _rate(edge, step) * distance >= 0)


def _pick(which: Tensor, a: Varying, b: Varying, c: Varying) -> Varying:
    return Varying(
        xp.where(which == 0, a.value, xp.where(which == 1, b.value, c.value)),
        xp.where(which == 0, a.dx, xp.where(which == 1, b.dx, c.dx)),
        xp.where(which == 0, a.dy, xp.where(which == 1, b.dy, c.dy)),
    )


def _exit_edge(triangle: Facet, step: Step) -> tuple[Tensor, Varying]:
    """The number and the function of the edge by which a walk along `step` leaves."""
    a, b = _exit_at(triangle.edge_a, step), _exit_at(triangle.edge_b, step)
    which = xp.where(_exit_at(triangle.edge_c, step) < xp.minimum(a, b), 2, xp.where(b < a, 1, 0))
    return which, _pick(which, triangle.edge_a, triangle.edge_b, triangle.edge_c)


def overhang(triangle: Facet, silhouettes: Tensor, step: Step) -> tuple[Tensor, Tensor]:
    """How far past the midpoint to the neighbour a silhouette lies, and whether one counts.

    An edge counts for the pairs of pixels that it crosses more squarely: rows, or columns.
    """
    which, edge = _exit_edge(triangle, step)
    distance = _distance(edge, step)
    counts = (silhouettes >> which & 1 != 0) & (xp.abs(distance - 0.5) < 0.5 + SNAP_MARGIN)
    counts = counts & (-_rate(edge, step) >= xp.abs(_rate(edge, Step(step.y, step.x))))
    counts = counts & (_rate(edge, step) < 0) & _entered_by(triangle.edge_a, step, distance)
    counts = counts & _entered_by(triangle.edge_b, step, distance)
    counts = counts & _entered_by(triangle.edge_c, step, distance)
    return xp.where(counts, xp.clamp(distance, 0.0, 1.0) - 0.5, 0.0), counts


def overhang_vjp(
    a: Corner, b: Corner, c: Corner, pixel: Pixel, step: Step, grad: Tensor
) -> tuple[Corner, Corner, Corner]:
    """`grad` must be zero where no silhouette counts."""
    triangle = facet(a, b, c, pixel)
    which, edge = _exit_edge(triangle, step)
    distance = _distance(edge, step)
    grad = xp.where((distance >= 0) & (distance <= 1), grad, 0.0)
    grad_value = -grad * safe_inverse(_rate(edge, step)) * triangle.orientation
    distance = xp.clamp(distance, 0.0, 1.0)
    grad_edge = Varying(grad_value, grad_value * distance * step.x, grad_value * distance * step.y)
    grad_a = scale(grad_edge, xp.where(which == 0, 1.0, 0.0))
    grad_b = scale(grad_edge, xp.where(which == 1, 1.0, 0.0))
    return edges_vjp(
        a, b, c, pixel, grad_a, grad_b, scale(grad_edge, xp.where(which == 2, 1.0, 0.0))
    )
