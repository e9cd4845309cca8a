"""The PLY files of 3DGS trainers, and PlayCanvas's compressed ones."""

import math
from pathlib import Path

import numpy as np

from rastergrad.files import ply
from rastergrad.files.export import as_array
from rastergrad.files.splats import fields
from rastergrad.render.gaussians import Gaussians

_ROTATION, _SCALE = [f"rot_{i}" for i in range(4)], [f"scale_{i}" for i in range(3)]
_CONSTANT = [f"f_dc_{i}" for i in range(3)]
_ANTIALIASED = "SplatRenderMode: mip"  # as Brush writes it
_CHUNK = 256
_LONGEST_HEADER = 2**16


def holds_splats(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(_LONGEST_HEADER).partition(b"end_header")[0].split()
    return b"packed_rotation" in header or (b"rot_0" in header and b"f_dc_0" in header)


def read(path: Path) -> Gaussians:
    elements, comments = ply.read_ply(path)
    if "chunk" in elements:
        return _decompressed(elements)
    positions, vertex = ply.vertex_positions(elements), elements["vertex"]
    rotations, log_scales = _columns(vertex, *_ROTATION), _columns(vertex, *_SCALE)
    logits, constants = _columns(vertex, "opacity")[:, 0], _columns(vertex, *_CONSTANT)
    higher, antialiased = _higher(vertex), _ANTIALIASED in comments
    return fields.make_gaussians(
        positions, rotations, log_scales, logits, constants, higher, antialiased
    )


def encode(gaussians: Gaussians) -> bytes:
    """In the order of the first trainer, with its unused normals, since some readers go by that."""
    if gaussians.channels != 3:
        raise ValueError(f"a file needs colours of 3 channels, got {gaussians.channels}")
    harmonics = gaussians.harmonics
    higher = harmonics[:, 1:].mT.flatten(1)
    groups = [
        ("xyz", gaussians.positions),
        (["nx", "ny", "nz"], gaussians.positions.new_zeros(len(harmonics), 3)),
        (_CONSTANT, harmonics[:, 0]),
        ([f"f_rest_{i}" for i in range(higher.shape[1])], higher),
        (["opacity"], gaussians.opacity_logits[:, None]),
        (_SCALE, gaussians.log_scales),
        (_ROTATION, gaussians.rotations),
    ]
    vertex: dict[str, np.ndarray] = {}
    for names, values in groups:
        vertex |= zip(names, as_array(values.float()).T, strict=True)
    return ply.encode_ply({"vertex": vertex}, [_ANTIALIASED] if gaussians.antialiased else [])


def _columns(element: ply.Element, *names: str) -> np.ndarray:
    found = element.columns(*names)
    if found is None:
        missing = next(name for name in names if name not in element.numbers)
        raise ValueError(
            f"has no property {missing}; is it a mesh or a point cloud, and no splats?"
        )
    return found


def _higher(element: ply.Element) -> np.ndarray | None:
    """[N, K - 1, 3]. Files hold all the red ones first."""
    count = sum(name.startswith("f_rest_") for name in element.numbers)
    if count not in (0, 9, 24, 45, 72):
        raise ValueError(f"has {count} f_rest properties, and not 0, 9, 24, 45 or 72")
    if count == 0:
        return None
    flat = _columns(element, *(f"f_rest_{i}" for i in range(count)))
    return flat.reshape(len(flat), 3, count // 3).swapaxes(1, 2)


def _unpacked(words: np.ndarray, *widths: int) -> np.ndarray:
    """[N, len(widths)] fractions, from the highest bits to the lowest."""
    shifts = [sum(widths[place + 1 :]) for place in range(len(widths))]
    pairs = zip(shifts, widths, strict=True)
    return np.stack([fields.fractions(words >> shift, bits) for shift, bits in pairs], 1)


def _decompressed(elements: dict[str, ply.Element]) -> Gaussians:
    chunks, names = elements["chunk"], ("position", "rotation", "scale", "color")
    words = _columns(elements["vertex"], *(f"packed_{name}" for name in names))
    position, rotation, scale, color = words.astype(np.uint32).T

    def in_bounds(fractions: np.ndarray, *axes: str) -> np.ndarray:
        low, high = (_columns(chunks, *(f"{end}_{a}" for a in axes)) for end in ("min", "max"))
        if len(low) * _CHUNK < len(fractions):
            raise ValueError(f"{len(low)} chunks cannot hold {len(fractions)} splats")
        chunk = np.arange(len(fractions)) // _CHUNK
        return low[chunk] + fractions * (high - low)[chunk]  # type: ignore[no-any-return]

    rgba = _unpacked(color, 8, 8, 8, 8)
    colors = in_bounds(rgba[:, :3], *"rgb") if "min_r" in chunks.numbers else rgba[:, :3]
    three = (_unpacked(rotation, 10, 10, 10) - 0.5) * math.sqrt(2)
    higher = _higher(elements["sh"]) if "sh" in elements else None
    return fields.make_gaussians(
        in_bounds(_unpacked(position, 11, 10, 11), *"xyz"),
        fields.unit_quaternions(three, rotation >> 30),
        in_bounds(_unpacked(scale, 11, 10, 11), "scale_x", "scale_y", "scale_z"),
        fields.logits(rgba[:, 3]),
        fields.constants_for(colors),
        None if higher is None else (higher.astype(np.float32) - 127.5) / 32,
    )
