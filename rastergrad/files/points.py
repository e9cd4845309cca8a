"""Loading and saving point clouds."""

from pathlib import Path

import numpy as np
import torch

from rastergrad.files import assembly, ply
from rastergrad.files.atomic import write_files
from rastergrad.files.errors import PathLike, blaming
from rastergrad.files.meshes import load_mesh
from rastergrad.render.point_cloud import PointCloud

# Per-point properties, by their names in the file and in `PointCloud`.
_PROPERTIES = {"radius": "radii", "coverage": "opacities"}


def load_points(path: PathLike) -> PointCloud:
    """The points of a PLY file, or the vertices of any mesh file, with colours in linear light.

    Positions are float32, or float64 where that would lose the shape, as in map coordinates.
    """
    path = Path(path)
    with blaming(path):
        if path.suffix.lower() != ".ply":
            mesh = load_mesh(path)
            return PointCloud(mesh.vertices.detach(), mesh.colors)
        elements, _ = ply.read_ply(path)
        positions, vertex = ply.vertex_positions(elements), elements["vertex"]
        radii, opacities = (
            torch.from_numpy(vertex.numbers[name]).float() if name in vertex.numbers else None
            for name in _PROPERTIES
        )
        return PointCloud(
            assembly.positions_tensor(positions),
            ply.vertex_colors(vertex),
            radii=radii,
            opacities=1.0 if opacities is None else opacities,
        )


def save_points(path: PathLike, cloud: PointCloud) -> None:
    """Write a binary PLY file with 8-bit sRGB colours, opacities, and radii in world units."""
    path = Path(path)
    with blaming(path):
        if path.suffix.lower() != ".ply":
            raise ValueError("point clouds are written as .ply files")
        if cloud.positions.dim() != 2 or cloud.channels != 3:
            shapes = f"{list(cloud.positions.shape)} and {list(cloud.features.shape)}"
            raise ValueError(f"a file needs positions and colours of [P, 3], got {shapes}")
        vertex = dict(zip("xyz", assembly.as_array(cloud.positions).T, strict=True))
        vertex |= ply.color_columns(cloud.features)
        for name, field in _PROPERTIES.items():
            values = assembly.as_array(getattr(cloud, field).float())
            vertex[name] = np.broadcast_to(values, len(cloud.positions))
        if cloud.radius_unit != "world":
            del vertex["radius"]
        write_files({path: ply.encode_ply({"vertex": vertex})})
