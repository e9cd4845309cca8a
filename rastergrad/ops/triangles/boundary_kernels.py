"""Triton functions that walk between pixels, as `boundary_motion` does in PyTorch."""

from typing import NamedTuple

import triton
import triton.language as tl

from rastergrad.ops.blocks.tiles import any_lane
from rastergrad.ops.formulas.binder import for_triton
from rastergrad.ops.formulas.varying import Varying
from rastergrad.ops.runtime.launch import Pointer
from rastergrad.ops.triangles import walks as walk_formulas
from rastergrad.ops.triangles.barycentric import Pixel
from rastergrad.ops.triangles.boundaries import Step
from rastergrad.ops.triangles.boundary_motion import Options
from rastergrad.ops.triangles.corner_kernels import Indexed, corner_rows, load_clip
from rastergrad.ops.triangles.walks import Motion, Place, Planes

walks = for_triton(walk_formulas)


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
def _partner(
    layer: Layer, view: tl.tensor, face: tl.tensor, edge: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """The corner of another face that lies opposite an edge; -1 for none, and for the edge -1."""
    partners = layer.partners + 3 * view * layer.mesh.face_stride
    return tl.load(partners + (3 * face + edge), mask & (edge >= 0), other=-1)


@triton.jit
def _is_corner_of(corner: tl.tensor, face: tl.tensor) -> tl.tensor:
    return (corner >= 0) & ((corner - 3 * face).to(tl.uint32) < 3)


@triton.jit
def is_close(layer: Layer, view: tl.tensor, way_out: Place, goal: tl.tensor) -> tl.tensor:
    """Whether `goal` is the face of `way_out`, the next one, or one that adjoins that."""
    close = goal == way_out.face
    partner = _partner(layer, view, way_out.face, way_out.edge, (goal >= 0) & ~close)
    close |= _is_corner_of(partner, goal)
    next_face, goes_on = (partner.to(tl.uint32) // 3).to(tl.int32), (partner >= 0) & ~close
    for edge in tl.static_range(3):
        close |= _is_corner_of(_partner(layer, view, next_face, edge, goes_on), goal)
    return close


@triton.jit
def follow_boundaries(
    options: Options, layer: Layer, walkers: Walkers, other_index: tl.tensor
) -> tuple[Place, Motion, tl.tensor]:
    """The point of its own surface with which each pixel moves its boundary, and by how much.

    Last comes the part of that which is due to a silhouette.
    """
    planes, step = options.planes, walkers.step
    place, plane, _ = _walk(layer, planes, walkers, None)
    joins, outline = place.face == walkers.goal, tl.zeros_like(place.depth)
    surface_share: tl.constexpr = 0.5 if options.surfaces else 0.0
    motion = walks.along_step(step, tl.where(joins, surface_share, 0.0))
    if any_lane(~joins):
        neighbours, alone = _neighbours(walkers, other_index), walkers.goal < 0
        other, other_plane, _ = _walk(layer, planes, neighbours, None)
        meeting = walks.meeting(plane.value, place, other_plane.value, other, alone, planes)
        joins |= meeting.joins | (~alone & (other.face == walkers.face))
        counts = ~joins if options.silhouettes else tl.zeros_like(joins)
        if layer.in_front is not None:
            here = tl.load(layer.in_front + walkers.index, counts, other=0.0)
            there = tl.load(layer.in_front + other_index, counts, other=0.0)
            counts &= ~walks.is_peeled(plane.value, here, there)
        outline = tl.where(counts, meeting.share, 0.0)
        motion = walks.along_step(step, tl.where(joins, surface_share, outline))

        cuts, is_clipped = counts & meeting.cuts, meeting.is_clipped
        if any_lane(cuts):
            # Each walk is made again, as far as the face that passes behind the other surface.
            end, _, _ = _walk(layer, planes, walkers, walks.floor_of(other_plane, step, is_clipped))
            floor = walks.floor_of(plane, neighbours.step, is_clipped)
            _, _, other_plane = _walk(layer, planes, neighbours, floor)
            cutter = walks.cutting_plane(other_plane, step, is_clipped, end, planes)
            a, b, c = load_clip(layer.mesh, corner_rows(layer.mesh, walkers.view, end.face))
            triangle = walks.facet(a, b, c, walkers.pixel)
            distance = walks.cut_distance(triangle.depth, cutter, step)
            at_cut = walks.point_on_face(end.face, a, b, c, triangle, step, distance)
            by_cut = walks.cut_motion(triangle.depth, cutter, step)
            x, y = tl.where(cuts, by_cut.x, motion.x), tl.where(cuts, by_cut.y, motion.y)
            place, motion = (
                walks.either(cuts, at_cut, place),
                Motion(x, y, tl.where(cuts, by_cut.z, 0.0)),
            )
    return place, motion, outline


@triton.jit
def _walk(
    layer: Layer, planes: Planes, walkers: Walkers, floor: Varying
) -> tuple[Place, Varying, Varying]:
    """Where each walk stops, and the z/w of its first and its last face.

    It goes no further than the face that passes behind the `floor`, if there is one.
    """
    view, _, pixel, face, goal, step = walkers
    zero, entry, faces = tl.zeros_like(pixel.x), tl.zeros_like(face) - 1, 0
    place, first = Place(face, entry, zero, zero, zero, zero, zero), Varying(zero, zero, zero)
    last = first
    while any_lane(face >= 0) & (faces <= walks.MOST_FACES):
        a, b, c = load_clip(layer.mesh, corner_rows(layer.mesh, view, face))
        ahead, plane = walks.cross_face(face, a, b, c, pixel, step)
        going = (face >= 0) & ((entry < 0) | walks.goes_on(ahead, entry, a, b, c))
        place, last = walks.either(going, ahead, place), _plane_where(going, plane, last)
        if faces == 0:
            first = plane
        going &= (face != goal) & walks.is_between(place, planes)
        if floor is not None:
            going &= place.depth < walks.along(floor, step, place.distance)
        partner = _partner(layer, view, place.face, place.edge, going)
        face, entry, faces = tl.where(partner >= 0, partner // 3, -1), partner % 3, faces + 1
    return place, first, last


@triton.jit
def _plane_where(condition: tl.tensor, chosen: Varying, otherwise: Varying) -> Varying:
    value, dx = (
        tl.where(condition, chosen.value, otherwise.value),
        tl.where(condition, chosen.dx, otherwise.dx),
    )
    return Varying(value, dx, tl.where(condition, chosen.dy, otherwise.dy))


@triton.jit
def _neighbours(walkers: Walkers, index: tl.tensor) -> Walkers:
    """The walks back. A neighbour that sees nothing borrows the pixel's face, and is there."""
    view, _, pixel, face, goal, step = walkers
    pixel = Pixel(pixel.x + step.x, pixel.y + step.y, pixel.half_width, pixel.half_height)
    return Walkers(
        view, index, pixel, tl.where(goal >= 0, goal, face), face, Step(-step.x, -step.y)
    )
