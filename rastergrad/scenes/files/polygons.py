"""Cutting polygons into triangles."""

import numpy as np


def triangulate(
    corners: np.ndarray,  # [N, 3] positions of every polygon's corners in turn
    sizes: np.ndarray,  # [P] corners of each polygon
) -> tuple[np.ndarray, np.ndarray]:  # [F, 3] into `corners`, [F] each triangle's polygon
    """Triangles that cover each polygon, concave or not, with its winding and in its order."""
    if len(sizes) and sizes.min() < 3:
        raise ValueError(f"face {sizes.argmin() + 1} has {sizes.min()} corners; is it truncated?")
    starts = np.cumsum(sizes) - sizes
    pieces = [starts[sizes == 3, None] + np.arange(3)]
    for size in np.unique(sizes[sizes > 3]):
        first = starts[sizes == size]
        rings = corners[first[:, None] + np.arange(size)].astype(np.float64) - corners[first, None]
        blades = np.cross(rings[:, 1:-1], rings[:, 2:])
        normals = blades.sum(1)
        fans_out = ((blades * normals[:, None]).sum(-1) >= 0).all(1)
        fan = np.arange(size - 2)[:, None] * [0, 1, 1] + [0, 1, 2]
        pieces.append((first[fans_out, None, None] + fan).reshape(-1, 3))
        pieces += [first[k] + _clip_ears(rings[k], normals[k]) for k in np.flatnonzero(~fans_out)]
    triangles = np.concatenate(pieces)
    polygons = np.searchsorted(starts, triangles[:, 0], side="right") - 1
    order = np.argsort(polygons, kind="stable")
    return triangles[order], polygons[order]


def _clip_ears(ring: np.ndarray, normal: np.ndarray) -> np.ndarray:
    from mapbox_earcut import triangulate_float64

    flat = np.ascontiguousarray(np.delete(ring, np.abs(normal).argmax(), 1))
    ears = triangulate_float64(flat, np.array([len(ring)], np.uint32))
    triangles = ears.reshape(-1, 3).astype(np.int64)
    a, b, c = ring[triangles.T]
    return triangles if np.cross(b - a, c - a).sum(0) @ normal >= 0 else triangles[:, ::-1]
