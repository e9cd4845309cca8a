"""Geometry compressed with Draco, alone in a .drc file or within glTF. DracoPy decodes it."""

from pathlib import Path
from typing import Any

import numpy as np

from rastergrad.files.model import Model, check_indices, flip_v, linear_colors
from rastergrad.files.references import References

# Draco's numbers for the kinds of attribute.
_POSITION, _NORMAL, _COLOR, _UV = range(4)


def decode(data: bytes) -> tuple[list[dict[str, Any]], np.ndarray]:
    """The attributes, each with its "data" [V, C], and the faces [F, 3]."""
    import DracoPy

    try:
        decoded = DracoPy.decode(data)
    except Exception as error:  # its own kinds, and whatever C++ throws
        raise ValueError(f"damaged or truncated Draco data ({error})") from None
    return decoded.attributes, np.reshape(getattr(decoded, "faces", []), (-1, 3)).astype(np.int64)


def read(path: Path, references: References) -> Model:
    decoded, faces = decode(path.read_bytes())
    kinds = {each["attribute_type"]: np.array(each["data"]) for each in reversed(decoded)}
    if _POSITION not in kinds or kinds[_POSITION].shape[1:] != (3,):
        raise ValueError("has no vertices with x, y and z")
    check_indices("vertex", faces, len(kinds[_POSITION]))
    attributes = {}
    if _NORMAL in kinds:
        attributes["normals"] = kinds[_NORMAL].astype(np.float32).reshape(-1, 3)
    if _COLOR in kinds:
        attributes["colors"] = linear_colors(kinds[_COLOR][:, :3])
    if _UV in kinds:
        attributes["uv"] = flip_v(kinds[_UV].astype(np.float32))
    return Model(kinds[_POSITION], faces, attributes, is_split=bool(attributes))
