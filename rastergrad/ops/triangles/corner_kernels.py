"""Triton functions that read the corners of faces, and scatter gradients back to them."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.scatter import elect, merge_neighbours, pool, scatter_rows
from rastergrad.ops.blocks.tiles import load_rows, stack4, unstack4
from rastergrad.ops.runtime.launch import Pointer, batch_stride
from rastergrad.ops.triangles.coverage import Corner


class Indexed(NamedTuple):
    """An index buffer [1 or B, F, 3] into values [1 or B, V, C]. Strides are 0 where shared."""

    faces: Pointer
    face_count: tl.tensor
    face_stride: tl.tensor
    value_count: tl.tensor
    value_stride: tl.tensor


class Rows(NamedTuple):
    """Each lane's face, and the rows of the flattened values at its corners."""

    face: tl.tensor
    a: tl.tensor
    b: tl.tensor
    c: tl.tensor
    valid: tl.tensor


def indexed_sizes(values: Tensor, faces: Tensor) -> tuple[int, int, int, int]:
    """The scalars of `Indexed`, for a kernel's arguments."""
    return faces.shape[1], batch_stride(faces), values.shape[1], batch_stride(values)


@triton.jit
def corner_rows(indexed: Indexed, view: tl.tensor, face: tl.tensor) -> Rows:
    """The rows for each lane's `face`, which is negative where there is none."""
    mask = (face >= 0) & (face < indexed.face_count)
    at = indexed.faces + (view * indexed.face_stride + face) * 3
    a, b, c = (
        tl.load(at, mask, other=0),
        tl.load(at + 1, mask, other=0),
        tl.load(at + 2, mask, other=0),
    )
    in_range = ((a | b | c) >= 0) & (tl.maximum(tl.maximum(a, b), c) < indexed.value_count)
    valid = mask & in_range
    tl.device_assert(valid | (face < 0), "a face, or one of its indices, is out of range")
    first = view * indexed.value_stride
    return Rows(face, first + a, first + b, first + c, valid)


@triton.jit
def load_face(image: Pointer, pixel: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Faces from an integer image, or from packed fragments; -1 where masked."""
    if image.dtype.element_ty.is_floating():
        return tl.load(image + 4 * pixel + 3, mask, other=0.0).to(tl.int32) - 1
    else:
        return tl.load(image + pixel, mask, other=-1).to(tl.int32)


@triton.jit
def load_corners(
    values: Pointer, rows: Rows, CHANNELS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return (
        load_rows(values, rows.a, rows.valid, CHANNELS),
        load_rows(values, rows.b, rows.valid, CHANNELS),
        load_rows(values, rows.c, rows.valid, CHANNELS),
    )


@triton.jit
def load_clip(clip: Pointer, rows: Rows) -> tuple[Corner, Corner, Corner]:
    a, b, c = load_corners(clip, rows, 4)
    return Corner(*unstack4(a)), Corner(*unstack4(b)), Corner(*unstack4(c))


@triton.jit
def _pooled(face: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tuple[tl.tensor, ...]:
    """The rows with those of the tile's last face added up, and the lanes that are left."""
    crowd = elect((face >= 0) & (face == tl.max(face)))
    return pool(a, crowd), pool(b, crowd), pool(c, crowd), (face >= 0) & ~crowd.relieved


@triton.jit
def scatter_corners(
    target: Pointer, rows: Rows, a: tl.tensor, b: tl.tensor, c: tl.tensor, CHANNELS: tl.constexpr
) -> None:
    """Add a, b and c [N, C] to the corners. Lanes that share a face add up first."""
    face = tl.where(rows.valid, rows.face, -1)
    # Wide rows spread over the warp, which parts neighbouring pixels, and they make tiles small.
    if a.shape[1] > 4 or a.shape[0] < 32 or tl.min(face) == tl.max(face):
        a, b, c, mask = _pooled(face, a, b, c)
    else:
        for step in tl.static_range(4):  # across, down, across and down a patch of 4×4 pixels
            _, a = merge_neighbours(face, a, 1 << (step // 2 + step % 2 * 3))
            _, b = merge_neighbours(face, b, 1 << (step // 2 + step % 2 * 3))
            face, c = merge_neighbours(face, c, 1 << (step // 2 + step % 2 * 3))
        mask = face >= 0
    scatter_rows(target, rows.a, a, mask, CHANNELS)
    scatter_rows(target, rows.b, b, mask, CHANNELS)
    scatter_rows(target, rows.c, c, mask, CHANNELS)


@triton.jit
def scatter_clip(target: Pointer, rows: Rows, a: Corner, b: Corner, c: Corner) -> None:
    scatter_corners(target, rows, stack4(*a), stack4(*b), stack4(*c), 4)


@triton.jit
def only_where(rows: Rows, mask: tl.tensor) -> Rows:
    return Rows(rows.face, rows.a, rows.b, rows.c, rows.valid & mask)
