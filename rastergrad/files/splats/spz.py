"""Niantic's SPZ, versions 2 to 4."""

import gzip
import io
import math
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rastergrad.files.splats import fields
from rastergrad.ops.gaussians.harmonic_basis import MAX_DEGREE
from rastergrad.render.gaussians import Gaussians

_MAGIC = b"NGSP"
_HEADER = struct.Struct("<4sIIBBBB")
_COLOR_SCALE = 0.15
_BLOCK = 2**20


class _Header(NamedTuple):
    magic: bytes
    version: int
    gaussians: int
    degree: int
    fractional_bits: int
    flags: int
    streams: int


def read(path: Path) -> Gaussians:
    import zstandard

    data = path.read_bytes()
    file = gzip.GzipFile(fileobj=io.BytesIO(data)) if data[:2] == b"\x1f\x8b" else io.BytesIO(data)
    try:
        header = _checked(_Header(*_HEADER.unpack(file.read(_HEADER.size))))
        # For each Gaussian: position, opacity, colour, scale, rotation and higher harmonics.
        widths = 9, 1, 3, 3, 3 if header.version == 2 else 4, 3 * ((header.degree + 1) ** 2 - 1)
        streams = map(zstandard.ZstdDecompressor().stream_reader, _frames(data, header))
        arrays = [
            _rows(next(streams, file) if header.version == 4 and width else file, header, width)
            for width in widths
        ]
        file.read(1)  # at its end, gzip tests its checksum
    except (EOFError, zlib.error, zstandard.ZstdError) as error:
        raise ValueError(f"damaged or truncated ({error})") from error
    return _decoded(header, *arrays)


def _checked(header: _Header) -> _Header:
    if header.magic != _MAGIC:
        raise ValueError("not an SPZ file")
    if header.version not in (2, 3, 4):
        raise ValueError(f"SPZ versions 2 to 4 are read, and this is version {header.version}")
    if header.degree > MAX_DEGREE:
        raise ValueError(f"harmonics are read up to degree {MAX_DEGREE}, got {header.degree}")
    fields.checked_count(header.gaussians)
    return header


def _frames(data: bytes, header: _Header) -> Iterator[bytes]:
    """Version 4 has a table of sizes, and then a zstd frame for each attribute."""
    (table,) = struct.unpack_from("<I", data, _HEADER.size)
    start = table + 16 * header.streams
    sizes = [size for size, _ in struct.iter_unpack("<QQ", data[table:start])]
    if start + sum(sizes) > len(data):
        raise ValueError("truncated")
    for size in sizes:
        yield data[start : start + size]
        start += size


def _rows(stream: Any, header: _Header, width: int) -> np.ndarray:
    """Read in blocks, so that a wrong count takes no memory."""
    found, size = bytearray(), header.gaussians * width
    while len(found) < size:
        if not (block := stream.read(min(size - len(found), _BLOCK))):
            raise ValueError(
                f"truncated, or a wrong count: it cannot hold {header.gaussians} splats"
            )
        found += block
    return np.frombuffer(found, np.uint8).reshape(header.gaussians, width)


def _decoded(header: _Header, *arrays: np.ndarray) -> Gaussians:
    position, opacity, color, scale, rotation, higher = arrays
    low, middle, high = position.reshape(-1, 3, 3).transpose(2, 0, 1)
    fixed_point = low + 256 * (middle + 256 * high.view(np.int8).astype(np.int32))
    if header.version == 2:
        xyzw = fields.unit_quaternions(2 * fields.fractions(rotation) - 1, np.full(len(scale), 3))
    else:
        word = rotation.view("<u4")
        parts = word >> np.array([20, 10, 0], np.uint32)
        three = fields.fractions(parts, 9) * np.where(parts & 512, -1, 1) * math.sqrt(0.5)
        xyzw = fields.unit_quaternions(three, word[:, 0] >> 30)
    return fields.make_gaussians(
        fixed_point * 0.5**header.fractional_bits,
        np.roll(xyzw, 1, axis=1),
        scale / np.float32(16) - 10,
        fields.logits(fields.fractions(opacity[:, 0])),
        (fields.fractions(color) - 0.5) / _COLOR_SCALE,
        higher.reshape(len(higher), higher.shape[1] // 3, 3) / np.float32(128) - 1,
        antialiased=bool(header.flags & 1),
    )
