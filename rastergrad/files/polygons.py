"""Cutting polygons into triangles."""

import numpy as np
import torch

from rastergrad.render.welding import first_twins


def triangulate(
    vertices: np.ndarray,  # [V, 3]
    indices: np.ndarray,  # [N] every polygon's corners in turn
    sizes: np.ndarray,  # [P] corners of each polygon
) -> tuple[np.ndarray, np.ndarray]:  # [F, 3] into `indices`, [F] each triangle's polygon
    """Triangles that cover each polygon, concave or not, with its winding and in its order."""
    if len(sizes) and sizes.min() < 3:
        raise ValueError(f"face {sizes.argmin() + 1} has {sizes.min()} corners; is it truncated?")
    if len(indices) == 3 * len(sizes):
        return np.arange(len(indices)).reshape(-1, 3), np.arange(len(sizes))
    starts = np.cumsum(sizes) - sizes
    pieces = [starts[sizes == 3, None] + np.arange(3)]
    for size in np.unique(sizes[sizes > 3]):
        corners = _like_their_twins(starts[sizes == size, None] + np.arange(size), indices)
        rings = vertices[indices[corners]].astype(np.float64)
        rings = np.nan_to_num(rings - rings[:, :1], posinf=0, neginf=0)
        blades = np.cross(rings[:, 1:-1], rings[:, 2:])
        normals = blades.sum(1)
        folds = ((blades * normals[:, None]).sum(-1) < 0).any(1) & np.isfinite(normals).all(1)
        pieces.append(corners[~folds][:, _fan(size)].reshape(-1, 3))
        pieces += [corners[k, _clip_ears(rings[k], normals[k])] for k in np.flatnonzero(folds)]
    triangles = np.concatenate(pieces)
    polygons = np.searchsorted(starts, triangles[:, 0], side="right") - 1
    order = np.argsort(polygons, kind="stable")
    return triangles[order], polygons[order]


def _like_their_twins(corners: np.ndarray, indices: np.ndarray) -> np.ndarray:  # [P, size]
    """Polygons that lie back to back start at the same vertex, and so are cut alike."""
    rings = indices[corners]
    twins = first_twins(torch.from_numpy(np.sort(rings, 1).astype(np.int64))).numpy()
    shifts = (rings == rings[twins, :1]).argmax(1)[:, None]
    return np.asarray(corners[:, :1] + (np.arange(corners.shape[1]) + shifts) % corners.shape[1])


def _clip_ears(ring: np.ndarray, normal: np.ndarray) -> np.ndarray:
    from mapbox_earcut import triangulate_float64

    plane = np.linalg.svd(normal[None])[2][1:]
    flat = ring @ plane.T
    ears = triangulate_float64(flat, np.array([len(ring)], np.uint32))
    triangles = ears.reshape(-1, 3).astype(np.int64)
    a, b, c = ring[triangles.T]
    covered = np.cross(b - a, c - a).sum(0)
    if covered @ normal < 0:
        triangles, covered = triangles[:, ::-1], -covered
    # A polygon that is bent or crosses itself can lose triangles in the plane.
    whole = np.linalg.norm(covered - normal) <= 1e-6 * np.linalg.norm(normal)
    return triangles if whole else _fan(len(ring))


def _fan(size: int) -> np.ndarray:  # [size - 2, 3]
    return np.arange(size - 2)[:, None] * [0, 1, 1] + [0, 1, 2]
