"""Rotations as files store them."""

import numpy as np
from numpy.typing import ArrayLike


def quaternion_matrices(quaternions: ArrayLike) -> np.ndarray:
    """[..., 3, 3] from (w, x, y, z) [..., 4] of any length."""
    given = np.asarray(quaternions, float)
    squared = np.square(given).sum(-1)[..., None, None]
    if not (squared > 0).all():
        raise ValueError("a rotation's quaternion is zero, or not a number")
    cross = np.cross(np.eye(3), given[..., None, 1:])
    return np.asarray(np.eye(3) + 2 / squared * (given[..., :1, None] * cross + cross @ cross))
