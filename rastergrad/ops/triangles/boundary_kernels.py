"""Triton functions that walk between pixels, as `boundary_motion` does in PyTorch."""

from typing import NamedTuple

import triton
import triton.language as tl

from rastergrad.ops.blocks.tiles import any_lane
from rastergrad.ops.formulas.binder import for_triton
from rastergrad.ops.formulas.varying import Varying
from rastergrad.ops.runtime.launch import Pointer
from rastergrad.ops.triangles import boundaries as boundary_formulas
from rastergrad.ops.triangles import walks as walk_formulas
from rastergrad.ops.triangles.barycentric import Pixel
from rastergrad.ops.triangles.boundaries import Step
from rastergrad.ops.triangles.boundary_motion import Options
from rastergrad.ops.triangles.corner_kernels import Indexed, corner_rows, load_clip
from rastergrad.ops.triangles.coverage import Corner
from rastergrad.ops.triangles.walks import Motion, Place

boundaries, walks = for_triton(boundary_formulas), for_triton(walk_formulas)


class Layer(NamedTuple):
    mesh: Indexed
    partners: Pointer
    face: Pointer
    in_front: Pointer


class Walkers(NamedTuple):
    """Pixels that each head for one neighbour. A lane whose face is -1 stays idle."""

    view: tl.tensor
    index: tl.tensor  # into the flattened [B, H, W]
    pixel: Pixel
    face: tl.tensor
    goal: tl.tensor  # the neighbour's face
    step: Step


@triton.jit
def partner_corner(layer: Layer, view: tl.tensor, place: Place, mask: tl.tensor) -> tl.tensor:
    """The corner of another face that lies opposite the edge of `place`; -1 for none."""
    at = layer.partners + (view * layer.mesh.face_stride + place.face) * 3 + place.edge
    return tl.load(at, mask & (place.edge >= 0), other=-1)


@triton.jit
def follow_boundaries(
    options: Options, layer: Layer, walkers: Walkers, other_index: tl.tensor
) -> tuple[Place, Motion]:
    """The point of its own surface with which each pixel moves its boundary, and by how much."""
    place = _walk(layer, walkers, None)
    joins = place.face == walkers.goal
    surface_share: tl.constexpr = 0.5 if options.surfaces else 0.0
    motion = walks.along_step(walkers.step, tl.where(joins, surface_share, 0.0))
    if any_lane(~joins):
        neighbours, alone = _neighbours(walkers, other_index), walkers.goal < 0
        other = _walk(layer, neighbours, None)
        start = _plane(layer, walkers, walkers.face).value
        other_start = _plane(layer, neighbours, neighbours.face).value
        meeting = walks.meeting(start, place, other_start, other, alone)
        joins |= meeting.joins | (~alone & (other.face == walkers.face))
        counts = ~joins if options.silhouettes else tl.zeros_like(joins)
        if layer.in_front is not None:
            here = tl.load(layer.in_front + walkers.index, counts, other=0.0)
            there = tl.load(layer.in_front + other_index, counts, other=0.0)
            counts &= ~walks.is_peeled(start, here, there)
        share = tl.where(joins, surface_share, tl.where(counts, meeting.share, 0.0))
        motion = walks.along_step(walkers.step, share)

        cuts = counts & (meeting.cuts | walks.is_clipped(place, options.near, options.far))
        if any_lane(cuts):
            at_cut, by_cut = _follow_cuts(options, layer, walkers, neighbours, place)
            place = walks.either(cuts, at_cut, place)
            x, y = tl.where(cuts, by_cut.x, motion.x), tl.where(cuts, by_cut.y, motion.y)
            motion = Motion(x, y, tl.where(cuts, by_cut.z, 0.0))
    return place, motion


@triton.jit
def _follow_cuts(
    options: Options, layer: Layer, walkers: Walkers, neighbours: Walkers, end: Place
) -> tuple[Place, Motion]:
    """Each walk is made again, as far as the face that passes behind the other surface."""
    floor = _plane(layer, walkers, neighbours.face)
    face = _walk(layer, walkers, walks.cutting_plane(floor, end, options.near, options.far)).face
    other_face = _walk(layer, neighbours, _plane(layer, neighbours, walkers.face)).face
    other = walks.cutting_plane(_plane(layer, walkers, other_face), end, options.near, options.far)
    own = _plane(layer, walkers, face)
    a, b, c = _corners(layer, walkers, face)
    distance = walks.cut_distance(own, other, walkers.step)
    place = walks.point_on_face(face, a, b, c, walkers.pixel, walkers.step, distance)
    return place, walks.cut_motion(own, other, walkers.step)


@triton.jit
def _walk(layer: Layer, walkers: Walkers, floor: Varying) -> Place:
    """Where each walk stops. It goes no further than the face that passes behind any `floor`."""
    a, b, c = _corners(layer, walkers, walkers.face)
    place = walks.cross_face(walkers.face, a, b, c, walkers.pixel, walkers.step)
    partner, faces = _way_on(layer, walkers, place, floor, walkers.face >= 0), 0
    while any_lane(partner >= 0) & (faces < walks.MOST_FACES):
        face = tl.where(partner >= 0, partner // 3, -1)
        a, b, c = _corners(layer, walkers, face)
        ahead = walks.cross_face(face, a, b, c, walkers.pixel, walkers.step)
        goes_on = (partner >= 0) & walks.goes_on(ahead, partner % 3, a, b, c)
        place = walks.either(goes_on, ahead, place)
        partner = _way_on(layer, walkers, place, floor, goes_on)
        faces += 1
    return place


@triton.jit
def _way_on(
    layer: Layer, walkers: Walkers, place: Place, floor: Varying, going: tl.tensor
) -> tl.tensor:
    going &= place.face != walkers.goal
    if floor is not None:
        going &= place.depth < walks.along(floor, walkers.step, place.distance)
    return partner_corner(layer, walkers.view, place, going)


@triton.jit
def _neighbours(walkers: Walkers, index: tl.tensor) -> Walkers:
    """The walks back. A neighbour that sees nothing borrows the pixel's face, and is there."""
    view, _, pixel, face, goal, step = walkers
    pixel = Pixel(pixel.x + step.x, pixel.y + step.y, pixel.half_width, pixel.half_height)
    return Walkers(
        view, index, pixel, tl.where(goal >= 0, goal, face), face, Step(-step.x, -step.y)
    )


@triton.jit
def _corners(layer: Layer, walkers: Walkers, face: tl.tensor) -> tuple[Corner, Corner, Corner]:
    return load_clip(layer.mesh, corner_rows(layer.mesh, walkers.view, face))  # type: ignore[no-any-return]


@triton.jit
def _plane(layer: Layer, walkers: Walkers, face: tl.tensor) -> Varying:
    """The z/w of `face` at the walkers' pixels."""
    a, b, c = _corners(layer, walkers, face)
    return boundaries.facet(a, b, c, walkers.pixel).depth  # type: ignore[no-any-return]
