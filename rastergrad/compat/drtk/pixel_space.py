"""Formulas from a vertex's column, row and depth to clip space. Pixel centres are integers."""

from rastergrad.ops.formulas import xp
from rastergrad.ops.formulas.clip_space import LARGEST, centred
from rastergrad.ops.formulas.vectors import Vector
from rastergrad.ops.triangles.coverage import Corner

NEAR = 1e-8
INFINITY = float("inf")


def flat(vertex: Vector, height: int, width: int) -> Corner:
    """As if depth were linear on the screen."""
    x, y = centred(vertex.x, width), centred(vertex.y, height)
    return Corner(x, y, vertex.z, xp.ones_like(x))


def for_coverage(vertex: Vector, height: int, width: int) -> Corner:
    """Not finite, and so not drawn, at or behind the camera."""
    x, y, z, w = flat(vertex, height, width)
    return Corner(x, y, xp.where((z > NEAR) & (z < LARGEST), -NEAR / z, INFINITY), w)


def in_perspective(vertex: Vector, height: int, width: int) -> Corner:
    """z/w is the reciprocal of depth."""
    x, y, z, w = flat(vertex, height, width)
    return Corner(x * z, y * z, w, z)


def in_perspective_vjp(vertex: Vector, height: int, width: int, grad: Corner) -> Vector:
    x, y, z, _ = flat(vertex, height, width)
    along_z = grad.x * x + grad.y * y + grad.w
    return Vector(grad.x * z * (2 / width), grad.y * z * (2 / height), along_z)
