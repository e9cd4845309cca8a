"""Cutting a mesh into charts, each a flat projection that is as fine as the photos of it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rastergrad import ops
from rastergrad.fitting import planes
from rastergrad.fitting.normalized_mesh import NormalizedMesh
from rastergrad.fitting.unwrapping.graphs import (
    connected_components,
    diffused,
    segment_label,
    segment_reduce,
    unique_ids,
)
from rastergrad.ops.triangles.topology import adjacent_faces

# A face is projected only along a direction whose cosine to its normal is at least this.
_STEEPEST = 0.3
_SMOOTHING_ROUNDS, _MERGING_ROUNDS, _ANGLES = 6, 6, 12
# Charts are cut along a grid that gives about this many, so that they pack well.
_CHARTS_WANTED = 40
_SCRAP = 0.03  # of a grid cell's area: smaller charts join their neighbours
# Faces that no photo shows, and the limits for those that one does, over the typical density.
_LEAST_DENSITY, _MOST_DENSITY = 0.25, 4.0


class Charts(NamedTuple):
    points: Tensor  # [T, 2] in photo pixels, from their chart's corner
    point_charts: Tensor  # [T]
    faces: Tensor  # [F, 3] into `points`
    extents: Tensor  # [K, 2] width and height; none is higher than wide


class Unwrapper:
    """`density` [F] is in pixels per unit of length, and 0 where unknown."""

    def __init__(self, geometry: NormalizedMesh, density: Tensor) -> None:
        self.geometry = geometry
        # Files split vertices at their own seams, which must not become ours.
        self.welded = geometry.welded  # [F, 3]
        self.pairs = adjacent_faces(self.welded)
        self.density = _completed(density, self.welded)
        self.area_vectors = geometry.normals * geometry.areas[:, None]  # [F, 3]
        self.pixels = geometry.areas * self.density**2  # [F]
        self.axes = torch.cat([torch.eye(3), -torch.eye(3)]).to(geometry.device)
        self.cell_pixels = float(self.pixels.sum()) / _CHARTS_WANTED
        self.axis, self.chart = self._without_scraps(*self._first_cut())

    def split_off(self, faces: Tensor, *, singly: bool) -> None:
        """Move `faces` [N], which overlap others of their chart, into new charts."""
        moved = torch.zeros_like(self.chart)
        moved[faces] = faces + 1 if singly else 1
        self.chart = connected_components(self.pairs, unique_ids(self.chart, moved))

    def flatten(self) -> Charts:
        geometry, chart = self.geometry, self.chart
        # The mean normal distorts less than the axis, where no face is too steep for it.
        normal = ops.unit_vectors(segment_reduce(self.area_vectors, chart))
        cosine = (geometry.normals * normal[chart]).sum(1)
        suits = segment_reduce(cosine, chart, "amin") >= _STEEPEST / 2
        normal = normal.where(suits[:, None], self.axes[segment_label(self.axis, chart)])
        across = ops.unit_vectors(torch.linalg.cross(normal, self.axes[normal.abs().argmin(1)]))
        basis = torch.stack([across, torch.linalg.cross(across, normal)], 1)  # [K, 2, 3]
        flat_area = segment_reduce((self.area_vectors * normal[chart]).sum(1).abs(), chart)
        scale = (segment_reduce(self.pixels, chart) / (flat_area + planes.TINY)).sqrt()

        corner_charts = chart.repeat_interleave(3)
        faces = unique_ids(corner_charts << 32 | self.welded.flatten())
        owner = segment_label(corner_charts, faces)
        vertices = geometry.vertices[segment_label(geometry.faces.flatten(), faces)].nan_to_num()
        points = (basis[owner] * vertices[:, None]).sum(2) * scale[owner, None]
        points = _rotated_to_fit(points, owner)
        points = points - segment_reduce(points, owner, "amin")[owner]
        return Charts(points, owner, faces.view(-1, 3), segment_reduce(points, owner, "amax"))

    def _first_cut(self) -> tuple[Tensor, Tensor]:
        """Each face's axis and chart."""
        geometry = self.geometry
        own = (geometry.normals[:, None] * self.axes).sum(2)  # [F, 6]
        smooth = ops.unit_vectors(diffused(self.area_vectors, self.welded, _SMOOTHING_ROUNDS))
        preference = (smooth[:, None] * self.axes).sum(2) + 0.1 * own
        axis = preference.where(own >= _STEEPEST, -2.0).argmax(1)
        # Cells shrink in steps of four where the photos are finer.
        typical = (self.pixels.sum() / geometry.areas.sum()).sqrt()
        level = ((self.density / typical).log2() / 2).round()
        side = math.sqrt(self.cell_pixels) / typical / 4**level
        cell = (geometry.vertices[geometry.faces].mean(1).nan_to_num() / side[:, None]).floor()
        cell = cell * (self.axes[axis] == 0)  # a cut across the axis would only make slivers
        return axis, connected_components(self.pairs, unique_ids(axis, level, *cell.T))

    def _without_scraps(self, axis: Tensor, chart: Tensor) -> tuple[Tensor, Tensor]:
        """Faces of small charts go over to the largest neighbour whose axis suits them."""
        face, other = torch.cat([self.pairs, self.pairs.flip(0)], 1)
        pixels = segment_reduce(self.pixels, chart)
        order = pixels.argsort(stable=True)
        in_scrap = pixels[chart[face]] < _SCRAP * self.cell_pixels
        face, other = face[in_scrap], other[in_scrap]
        rank, axis_of_rank = order.argsort().int()[chart], segment_label(axis, chart)[order]
        normals, is_sliver = self.geometry.normals[face], self.geometry.areas[face] == 0
        for _ in range(_MERGING_ROUNDS):
            suits = (normals * self.axes[axis_of_rank[rank[other]]]).sum(1) >= _STEEPEST / 2
            rank = rank.scatter_reduce(0, face, rank[other] * (suits | is_sliver), "amax")
        return axis_of_rank[rank], connected_components(self.pairs, rank)


def _completed(density: Tensor, welded: Tensor) -> Tensor:
    """A smooth, positive density [F] for every face."""
    known = density > 0
    total, share = diffused(torch.stack([density, known.float()], 1), welded, _SMOOTHING_ROUNDS).T
    typical = float(density[known].median())
    smooth: Tensor = total / (share + planes.TINY)
    return smooth.clamp(_LEAST_DENSITY * typical, _MOST_DENSITY * typical)


def _rotated_to_fit(points: Tensor, owner: Tensor) -> Tensor:
    """Rotates each chart so that its box is smallest, and lies on its longer side."""

    def rotated(angles: Tensor) -> Tensor:
        return torch.view_as_real(torch.view_as_complex(points) * (1j * angles).exp())

    def box(angle: Tensor) -> Tensor:  # [K, 2]
        moved = rotated(angle)
        return segment_reduce(moved, owner, "amax") - segment_reduce(moved, owner, "amin")

    angles = torch.arange(_ANGLES, device=points.device) * (math.pi / 2 / _ANGLES)
    boxes = torch.stack([box(angle) for angle in angles])
    best = boxes.prod(2).argmin(0)
    width, height = boxes[best, torch.arange(len(best), device=best.device)].T
    return rotated((angles[best] + (height > width) * (math.pi / 2))[owner])
