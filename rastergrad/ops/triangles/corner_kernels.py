"""Triton functions that read the corners of faces, and scatter gradients back to them."""

from typing import NamedTuple

import triton
import triton.language as tl

from rastergrad.ops.core.launch import Pointer
from rastergrad.ops.core.scatter import elect, pool, scatter_add
from rastergrad.ops.core.tiles import load_rows, row_offsets, stack4, unstack4
from rastergrad.ops.triangles.coverage import Corner


class Indexed(NamedTuple):
    """An index buffer [1 or B, F, 3] into values [1 or B, V, C]. Strides are 0 where shared."""

    faces: Pointer
    face_stride: tl.tensor
    value_stride: tl.tensor
    value_count: tl.tensor


class Rows(NamedTuple):
    """Each lane's face, and the rows of the flattened values at its corners."""

    face: tl.tensor
    a: tl.tensor
    b: tl.tensor
    c: tl.tensor
    valid: tl.tensor


@triton.jit
def corner_rows(indexed: Indexed, view: tl.tensor, face: tl.tensor, mask: tl.tensor) -> Rows:
    at = indexed.faces + (view * indexed.face_stride + face) * 3
    a, b, c = (
        tl.load(at, mask, other=0),
        tl.load(at + 1, mask, other=0),
        tl.load(at + 2, mask, other=0),
    )
    in_range = ((a | b | c) >= 0) & (tl.maximum(tl.maximum(a, b), c) < indexed.value_count)
    tl.device_assert(in_range | ~mask, "a face's index is out of range")
    first = view * indexed.value_stride
    return Rows(face, first + a, first + b, first + c, mask & in_range)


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
def scatter_corners(
    target: Pointer, rows: Rows, a: tl.tensor, b: tl.tensor, c: tl.tensor, CHANNELS: tl.constexpr
) -> None:
    """Add a, b and c [N, C] to the corners. A face that fills much of the tile adds once."""
    face = tl.where(rows.valid, rows.face, -1)
    crowd = elect(rows.valid & (face == tl.max(face)))
    mask = rows.valid & ~crowd.relieved
    _scatter_rows(target, rows.a, pool(a, crowd), mask, CHANNELS)
    _scatter_rows(target, rows.b, pool(b, crowd), mask, CHANNELS)
    _scatter_rows(target, rows.c, pool(c, crowd), mask, CHANNELS)


@triton.jit
def scatter_clip(target: Pointer, rows: Rows, a: Corner, b: Corner, c: Corner) -> None:
    scatter_corners(target, rows, stack4(*a), stack4(*b), stack4(*c), 4)


@triton.jit
def _scatter_rows(
    target: Pointer, index: tl.tensor, values: tl.tensor, mask: tl.tensor, CHANNELS: tl.constexpr
) -> None:
    offsets, mask = row_offsets(index, mask, CHANNELS)
    scatter_add(target, offsets, values, mask)
