"""How the boundaries around each pixel move with the vertices: the portable code of `walks`."""

import math
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from rastergrad.ops.formulas.linear_depth import LinearDepth
from rastergrad.ops.formulas.varying import Varying
from rastergrad.ops.portable.rows import take
from rastergrad.ops.triangles import barycentric, walks
from rastergrad.ops.triangles.barycentric import Pixel
from rastergrad.ops.triangles.boundaries import Step, facet
from rastergrad.ops.triangles.coverage import Corner
from rastergrad.ops.triangles.rasterization import gather_corners
from rastergrad.ops.triangles.visibility import corner_rows
from rastergrad.ops.triangles.walks import Motion, Place, Planes

Fields = TypeVar("Fields", Place, Motion)


class Options(NamedTuple):
    surfaces: bool  # the boundaries within a surface count
    silhouettes: bool  # those between surfaces do
    planes: Planes
    linear_depth: LinearDepth  # of the first image; none if its scale is 0


class Layer(NamedTuple):
    """The triangles and what each pixel sees of them, without gradients."""

    clip: Tensor  # [1 or B, V, 4]
    faces: Tensor  # [1 or B, F, 3]
    partners: Tensor  # like `faces`
    face: Tensor  # [B, H, W]
    in_front: Tensor | None  # [B, H, W]


class Walkers(NamedTuple):
    """Pixels [N] that each head for one neighbour."""

    view: Tensor
    row: Tensor
    column: Tensor
    face: Tensor
    goal: Tensor  # the neighbour's face
    step: Step


def pixel_motions(options: Options, layer: Layer, index: Tensor, clip: Tensor) -> Tensor:
    """Zeros [N, 5] with a gradient in `clip`, for the covered pixels at the flat positions `index`.

    It is that of how far each pushes its boundaries right, left, down and up, and of its z/w.
    """
    _, height, width = layer.face.shape
    view, row, column = index // (height * width), index // width % height, index % width
    right, down = index.new_tensor([[1, -1, 0, 0], [0, 0, 1, -1]])[..., None]
    steps, face = Step(right.to(clip.dtype), down.to(clip.dtype)), layer.face.take(index).long()
    # Past the image's edge a pixel finds its own face, and so needs no walk.
    beside = (row + down).clamp(0, height - 1), (column + right).clamp(0, width - 1)
    goal = layer.face[view, *beside].long()
    pixel = barycentric.pixel_at(row, column, height, width, clip)
    corners = _corners(clip, layer.faces, view, face)
    a, b, c = (Corner(*(part.detach() for part in corner)) for corner in corners)
    zero = clip.new_zeros(len(index))
    stay = Step(zero, zero)
    triangle = facet(a, b, c, pixel)
    centre = walks.point_on_face(face, a, b, c, triangle, stay, zero)
    deeper = _moved(corners, centre, pixel, stay, Motion(zero, zero, zero + 1))

    # Most neighbours see the pixel's own face, the next one, or one that adjoins it. All is [4, N].
    way_out = walks.exit_from_face(face, a, b, c, triangle, pixel, steps)
    next_face = _partner(layer, view, face, way_out.edge) // 3
    joins = goal == next_face
    for edge in torch.arange(3, device=face.device):
        joins |= goal == _partner(layer, view, next_face.clamp(min=0), edge) // 3
    joins = (goal == face) | (joins & (next_face >= 0) & (goal >= 0))
    place = walks.either(way_out.edge >= 0, way_out, centre)
    motion = walks.along_step(steps, 0.5 * options.surfaces * joins.to(clip.dtype))
    pushes = _moved(corners, place, pixel, steps, motion)

    side, own = (~joins).nonzero().unbind(1)
    step = Step(steps.x[side, 0], steps.y[side, 0])
    walkers = Walkers(view[own], row[own], column[own], face[own], goal[side, own], step)
    place, motion, outline = _follow_boundaries(options, layer, walkers)
    pixel, moving = _pixel(layer, walkers), _corners(clip, layer.faces, walkers.view, place.face)
    pushes = pushes.index_put((side, own), _moved(moving, place, pixel, step, motion))

    # What the rim shows is extrapolated from the boundary on the pixel's other side.
    rim = walks.along_step(
        step, outline * walks.rim_share(place.distance) * (goal[side ^ 1, own] >= 0)
    )
    slide = _moved(moving, place, pixel, step, rim)
    slide -= _moved([take(each, own) for each in corners], take(centre, own), pixel, step, rim)
    return torch.cat([pushes.index_put((side ^ 1, own), slide, accumulate=True), deeper[None]]).T


def _moved(corners: list[Corner], place: Place, pixel: Pixel, step: Step, motion: Motion) -> Tensor:
    """Zeros with the gradient of a boundary that follows `place` by `motion`."""
    terms = [
        rate * (part - part.detach())
        for corner, rates in zip(corners, walks.place_vjp(place, pixel, step, motion), strict=True)
        for part, rate in zip(corner, rates, strict=True)
    ]
    return sum(terms[1:], terms[0])


def _follow_boundaries(
    options: Options, layer: Layer, walkers: Walkers
) -> tuple[Place, Motion, Tensor]:
    """The point of its own surface with which each pixel moves its boundary, and by how much.

    Last comes the part of that which is due to a silhouette.
    """
    neighbours = _neighbours(walkers)
    own, other = _walk(options, layer, walkers), _walk(options, layer, neighbours)
    start = _plane(layer, walkers, walkers.face).value
    other_start = _plane(layer, neighbours, neighbours.face).value
    alone = walkers.goal < 0
    meeting = walks.meeting(start, own, other_start, other, alone, options.planes)
    joins = meeting.joins | (own.face == walkers.goal) | (~alone & (other.face == walkers.face))
    counts = ~joins & options.silhouettes
    if layer.in_front is not None:
        in_front = (layer.in_front[w.view, w.row, w.column] for w in (walkers, neighbours))
        counts &= ~walks.is_peeled(start, *in_front)
    outline = (meeting.share * counts).to(start.dtype)
    motion = walks.along_step(walkers.step, outline.where(~joins, 0.5 * options.surfaces))

    cut = (counts & meeting.cuts).nonzero()[:, 0]
    at_cut, by_cut = _follow_cuts(options, layer, take(walkers, cut), meeting.is_clipped[cut])
    return _put(own, cut, at_cut), _put(motion, cut, by_cut), outline


def _follow_cuts(
    options: Options, layer: Layer, walkers: Walkers, is_clipped: Tensor
) -> tuple[Place, Motion]:
    """Each walk is made again, as far as the face that passes behind the other surface."""
    neighbours, step = _neighbours(walkers), walkers.step
    own, other = _plane(layer, walkers, walkers.face), _plane(layer, neighbours, neighbours.face)
    end = _walk(options, layer, walkers, walks.floor_of(other, step, is_clipped))
    other_end = _walk(options, layer, neighbours, walks.floor_of(own, neighbours.step, is_clipped))
    other = _plane(layer, neighbours, other_end.face)
    other, face = walks.cutting_plane(other, step, is_clipped, end, options.planes), end.face
    a, b, c = _corners(layer.clip, layer.faces, walkers.view, face)
    triangle = facet(a, b, c, _pixel(layer, walkers))
    distance = walks.cut_distance(triangle.depth, other, step)
    place = walks.point_on_face(face, a, b, c, triangle, step, distance)
    return place, walks.cut_motion(triangle.depth, other, step)


def _walk(options: Options, layer: Layer, walkers: Walkers, floor: Varying | None = None) -> Place:
    """Where each walk stops. It goes no further than the face that passes behind the `floor`."""
    corners = _corners(layer.clip, layer.faces, walkers.view, walkers.face)
    pixel = _pixel(layer, walkers)
    last = place = walks.cross_face(walkers.face, *corners, pixel, walkers.step)[0]
    under_way = torch.arange(len(walkers.face), device=walkers.face.device)
    for _ in range(walks.MOST_FACES):
        partner, depth = _partner(layer, walkers.view, place.face, place.edge), math.inf
        if floor is not None:
            depth = walks.along(take(floor, under_way), walkers.step, place.distance)
        may_go = (place.face != walkers.goal) & walks.is_between(place, options.planes)
        going = ((partner >= 0) & may_go & (place.depth < depth)).nonzero()[:, 0]
        if len(going) == 0:
            break
        walkers, partner, under_way = take(walkers, going), partner[going], under_way[going]
        face, pixel = partner // 3, _pixel(layer, walkers)
        corners = _corners(layer.clip, layer.faces, walkers.view, face)
        ahead = walks.cross_face(face, *corners, pixel, walkers.step)[0]
        goes_on = walks.goes_on(ahead, partner % 3, *corners)
        last = _put(last, under_way, walks.either(goes_on, ahead, take(place, going)))
        place = ahead._replace(edge=ahead.edge.where(goes_on, -1))
    return last


def _neighbours(walkers: Walkers) -> Walkers:
    """The walks back. A neighbour that sees nothing borrows the pixel's face, and is there."""
    view, row, column, face, goal, step = walkers
    row, column = row + step.y.long(), column + step.x.long()
    return Walkers(view, row, column, goal.where(goal >= 0, face), face, Step(-step.x, -step.y))


def _pixel(layer: Layer, walkers: Walkers) -> Pixel:
    _, height, width = layer.face.shape
    return barycentric.pixel_at(walkers.row, walkers.column, height, width, layer.clip)


def _corners(clip: Tensor, faces: Tensor, view: Tensor, face: Tensor) -> list[Corner]:
    return [Corner(*parts) for parts in gather_corners(clip, corner_rows(faces, view, face, clip))]


def _plane(layer: Layer, walkers: Walkers, face: Tensor) -> Varying:
    """The z/w of `face` at the walkers' pixels."""
    a, b, c = _corners(layer.clip, layer.faces, walkers.view, face)
    return facet(a, b, c, _pixel(layer, walkers)).depth


def _partner(layer: Layer, view: Tensor, face: Tensor, edge: Tensor) -> Tensor:
    """The corner of another face that lies opposite an edge; -1 for none, and for the edge -1."""
    row = face + view * layer.faces.shape[1] if len(layer.faces) > 1 else face
    return layer.partners.take(3 * row + edge.clamp(min=0)).where(edge >= 0, -1)


def _put(fields: Fields, index: Tensor, values: Fields) -> Fields:
    return type(fields)(*(a.index_put((index,), b) for a, b in zip(fields, values, strict=True)))
