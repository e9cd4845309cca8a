"""Formulas for the boundary between a pixel and its neighbour, which is one `Step` away."""

from typing import NamedTuple

from torch import Tensor

from rastergrad.ops.formulas import xp
from rastergrad.ops.formulas.varying import Varying, add, safe_inverse, scale
from rastergrad.ops.triangles.barycentric import Pixel, edges, edges_vjp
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


def rate(a: Varying, step: Step) -> Tensor:
    return a.dx * step.x + a.dy * step.y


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
    return -edge.value * safe_inverse(rate(edge, step))


def _exit_at(edge: Varying, step: Step) -> Tensor:
    return xp.where(rate(edge, step) < 0, _distance(edge, step), INFINITY)


def _entered_by(edge: Varying, step: Step, distance: Tensor) -> Tensor:
    return (rate(edge, step) < 0) | (edge.value + rate(edge, step) * distance >= 0)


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
    counts = counts & (-rate(edge, step) >= xp.abs(rate(edge, Step(step.y, step.x))))
    counts = counts & (rate(edge, step) < 0) & _entered_by(triangle.edge_a, step, distance)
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
    grad_value = -grad * safe_inverse(rate(edge, step)) * triangle.orientation
    distance = xp.clamp(distance, 0.0, 1.0)
    grad_edge = Varying(grad_value, grad_value * distance * step.x, grad_value * distance * step.y)
    grad_a = scale(grad_edge, xp.where(which == 0, 1.0, 0.0))
    grad_b = scale(grad_edge, xp.where(which == 1, 1.0, 0.0))
    return edges_vjp(
        a, b, c, pixel, grad_a, grad_b, scale(grad_edge, xp.where(which == 2, 1.0, 0.0))
    )
