"""Correcting the cameras, the mesh's place among them, and its shape, from coarse to fine."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rastergrad.display.progress import Progress
from rastergrad.files.views import View
from rastergrad.fitting.normalized_mesh import NormalizedMesh
from rastergrad.fitting.ranks import Ranks
from rastergrad.fitting.texture.refinement.cameras import in_other_world
from rastergrad.fitting.texture.refinement.placement import Placement, misplacement
from rastergrad.fitting.texture.refinement.refiner import Refiner
from rastergrad.fitting.texture.refinement.schedule import Schedule
from rastergrad.fitting.texture.refinement.shape import ShapeCorrections
from rastergrad.fitting.texture.refinement.subdivision import Subdivision
from rastergrad.fitting.texture.refinement.verdict import is_spoilt
from rastergrad.fitting.unwrapping.atlas import Atlas
from rastergrad.render.mesh import Mesh

_LONGEST_EDGE = 3  # over the finest spacing of nodes
_IN_PLACE = torch.eye(4, dtype=torch.float64, device="cpu")
_MOST_MOVES = 6
# Over the mesh's size: the misplacement that sends the alignment back to its start, and the part of
# it that does so if the cameras have not followed it. A phone's scan is often 0.8% off as a whole.
_MISPLACED, _UNMENDED = 0.012, 0.004
_STRICTER = 3  # once the mesh has been moved
# Of the mesh's squared error: what a move must promise to remove, and what the moves may leave.
_EXPLAINED, _ERROR_LEFT = 0.25, 0.4


class Refinement(NamedTuple):
    mesh: Mesh  # the given one, with its long edges divided
    atlas: Atlas  # of that mesh
    parents: Tensor  # [F] the given face of each of its faces
    shape: ShapeCorrections
    views: list[View]  # corrected, and in the mesh's world
    world_from_mesh: Tensor  # [4, 4] to the world of the given cameras
    is_placed: bool  # False if the mesh was still moving when the attempts ran out
    is_unchanged: bool  # whether the mesh stays, and most of the cameras do


class _Attempt(NamedTuple):
    refiner: Refiner
    world_from_mesh: Tensor  # [4, 4] that it started from
    found: Placement  # what is left to move


def refine(
    mesh: Mesh,
    geometry: NormalizedMesh,
    atlas: Atlas,
    views: Sequence[View],  # of all ranks
    density: Tensor,  # [F] each face's best in them
    ranks: Ranks,
    progress: Progress,
    *,
    wants_shape: bool,
) -> Refinement:
    schedule = Schedule(geometry, atlas, views, density)
    scales = schedule.scales
    subdivision = Subdivision(geometry, density > 0, _LONGEST_EDGE * schedule.spacing(scales[-1]))
    divided, (uv, faces) = subdivision.of_mesh(mesh), subdivision(atlas.uv, atlas.faces)
    atlas = atlas._replace(uv=uv, faces=faces)
    if divided is not mesh:
        geometry = NormalizedMesh(divided, geometry.device)

    # The finest scale takes most of the time, and the coarsest alone is misled by shading.
    coarse = scales[: max(len(scales) - 1, 2)]

    def attempt(world_from_mesh: Tensor) -> _Attempt:
        moved = [in_other_world(view, world_from_mesh) for view in views]
        refiner = Refiner(geometry, atlas, moved, schedule, ranks, progress)
        for scale in coarse:
            refiner.align(scale)
        return _Attempt(refiner, world_from_mesh, ranks.once(refiner.placement))

    (refiner, world_from_mesh, _), is_placed = _placed(mesh, attempt)
    if scales != coarse and (wants_shape or not refiner.cameras_are_right(margin=2)):
        refiner.align(scales[-1])
    progress("Aligning photos", 100, 100)
    shape, corrected = refiner.shape, refiner.corrected_views()
    moves_mesh = misplacement(mesh, world_from_mesh) > 0
    is_unchanged = refiner.cameras_are_right() and not (moves_mesh or wants_shape)
    result = partial(Refinement, divided, atlas, subdivision.parents)
    reshaped = shape.geometry() if wants_shape else geometry
    alignments = (geometry, views), (reshaped, corrected)
    verdict = partial(is_spoilt, atlas, *alignments, moves_mesh=moves_mesh)
    if not is_unchanged and ranks.once(verdict):
        as_given = ShapeCorrections(geometry), list(views), _IN_PLACE
        return result(*as_given, is_placed=True, is_unchanged=True)
    return result(shape, corrected, world_from_mesh, is_placed, is_unchanged)


def _placed(mesh: Mesh, attempt: Callable[[Tensor], _Attempt]) -> tuple[_Attempt, bool]:
    """The attempt to go on with, and whether the mesh has come to rest in it."""
    first = last = attempt(_IN_PLACE)
    is_done = is_placed = first.found.explained < _EXPLAINED or _is_placed(mesh, first.found, 1)
    for _ in range(_MOST_MOVES):
        if is_done:
            break
        last = attempt(last.world_from_mesh @ last.found.whole)
        # A small remainder can still drag right cameras, and a rough scan always leaves some.
        signs = last.found.explained < _EXPLAINED, _is_placed(mesh, last.found, _STRICTER)
        is_done, is_placed = all(signs), any(signs)
    # Dents in a round or flat mesh can look like a wide move, which then mends little.
    if last is not first and last.found.error > _ERROR_LEFT * first.found.error:
        return first, True
    return last, is_placed


def _is_placed(mesh: Mesh, found: Placement, strictness: float) -> bool:
    whole, unmended = (strictness * misplacement(mesh, m) for m in (found.whole, found.unmended))
    return whole < _MISPLACED and unmended < _UNMENDED
