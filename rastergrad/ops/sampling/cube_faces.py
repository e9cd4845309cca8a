"""Formulas between directions and the faces of a cube: +x, -x, +y, -y, +z, -z, as in OpenGL."""

from torch import Tensor

from rastergrad.ops.formulas import xp
from rastergrad.ops.formulas.varying import Varying, add, quotient, quotient_vjp
from rastergrad.ops.formulas.vectors import Vector

LARGEST = 3e38
SMALLEST = 1e-30


def face_of(direction: Vector) -> Tensor:
    """The face that a direction points at; -1 if it is zero or not finite."""
    x, y, z = xp.abs(direction.x), xp.abs(direction.y), xp.abs(direction.z)
    axis = xp.where(z > xp.maximum(x, y), 2, xp.where(y > x, 1, 0))
    along = xp.where(axis == 0, direction.x, xp.where(axis == 1, direction.y, direction.z))
    valid = (x < LARGEST) & (y < LARGEST) & (z < LARGEST) & (xp.abs(along) > SMALLEST)
    return xp.to_int(xp.where(valid, 2 * axis + xp.to_int(along < 0), -1))


def to_face(vector: Vector, face: Tensor) -> Vector:
    """Along the face's columns, its rows and its normal; zeros where there is no face."""
    x, y = xp.where(face >= 0, vector.x, 0.0), xp.where(face >= 0, vector.y, 0.0)
    z, axis, sign = xp.where(face >= 0, vector.z, 0.0), face >> 1, 1 - 2 * (face & 1)
    return Vector(
        xp.where(axis == 0, -sign * z, xp.where(axis == 1, x, sign * x)),
        xp.where(axis == 1, sign * z, -y),
        sign * xp.where(axis == 0, x, xp.where(axis == 1, y, z)),
    )


def from_face(vector: Vector, face: Tensor) -> Vector:
    """The inverse of `to_face`, and so its vjp too."""
    across, down, out = vector
    axis, sign = face >> 1, 1 - 2 * (face & 1)
    return Vector(
        xp.where(axis == 0, sign * out, xp.where(axis == 1, across, sign * across)),
        xp.where(axis == 1, sign * out, -down),
        xp.where(axis == 0, -sign * across, sign * xp.where(axis == 1, down, out)),
    )


def texel_at(face: Tensor, row: Tensor, column: Tensor, side: Tensor, face_stride: int) -> Tensor:
    """A texel's number. A `row` or else a `column` one past the face's edge is on the next face."""
    # In half texels from the face's centre, such a texel lies on the cube's next side.
    across, down = (
        xp.clamp(2 * column + 1 - side, -side, side),
        xp.clamp(2 * row + 1 - side, -side, side),
    )
    out = xp.where(xp.maximum(xp.abs(across), xp.abs(down)) == side, side - 1, side)
    point = from_face(Vector(across * 1.0, down * 1.0, out * 1.0), face)
    face = face_of(point)
    on_face = to_face(point, face)
    row, column = (xp.to_int(on_face.y) + side) >> 1, (xp.to_int(on_face.x) + side) >> 1
    return face * face_stride + row * side + column


def _on_face(
    value: Vector, dx: Vector, dy: Vector, face: Tensor
) -> tuple[Varying, Varying, Varying]:
    """The numerators of u and v, and their denominator."""
    value, dx, dy = to_face(value, face), to_face(dx, face), to_face(dy, face)
    across, down = (
        Varying(value.x, dx.x, dy.x),
        Varying(value.y, dx.y, dy.y),
    )
    out = Varying(value.z, dx.z, dy.z)
    return add(across, out), add(down, out), add(out, out)


def face_uv(value: Vector, dx: Vector, dy: Vector, face: Tensor) -> tuple[Varying, Varying]:
    """UV on the face, from a direction and its screen derivatives."""
    u, v, side = _on_face(value, dx, dy, face)
    return quotient(u, side), quotient(v, side)


def face_uv_vjp(
    value: Vector, dx: Vector, dy: Vector, face: Tensor, grad_u: Varying, grad_v: Varying
) -> tuple[Vector, Vector, Vector]:
    u, v, side = _on_face(value, dx, dy, face)
    across, through_u = quotient_vjp(u, side, grad_u)
    down, through_v = quotient_vjp(v, side, grad_v)
    grad_side = add(through_u, through_v)
    out = add(add(across, down), add(grad_side, grad_side))
    return (
        from_face(Vector(across.value, down.value, out.value), face),
        from_face(Vector(across.dx, down.dx, out.dx), face),
        from_face(Vector(across.dy, down.dy, out.dy), face),
    )
