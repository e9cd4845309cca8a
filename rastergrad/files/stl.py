"""STL, as text or binary. Each face is flat and has its own three vertices."""

import re
from pathlib import Path

import numpy as np

from rastergrad.files.model import FLAT, Model, linear_colors
from rastergrad.files.references import References

_HEADER = 84
_FACE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("color", "<u2")])


def read(path: Path, references: References) -> Model:
    data = path.read_bytes()
    count = int.from_bytes(data[80:_HEADER], "little")
    # A binary file may begin with "solid" too, but text has no zero bytes.
    if re.match(rb"(\xef\xbb\xbf)?\s*solid", data, re.IGNORECASE) and b"\0" not in data[:512]:
        return _model(_read_text(data.lower()), {})
    if len(data) < _HEADER + count * _FACE.itemsize:
        raise ValueError(f"truncated, or not an STL file: it cannot hold {count} faces")
    # Writers that stream their faces leave the count at 0, or behind. Zeros are only padding.
    stored, spare = divmod(len(data) - _HEADER, _FACE.itemsize)
    if not spare and data[_HEADER + count * _FACE.itemsize :].strip(b"\0 "):
        count = stored
    rows = np.frombuffer(data, _FACE, count, _HEADER)
    return _model(rows["corners"].reshape(-1, 3), _face_colors(data[:80], rows["color"]))


def _model(corners: np.ndarray, attributes: dict[str, np.ndarray]) -> Model:
    faces = np.arange(len(corners)).reshape(-1, 3)
    return Model(corners.copy(), faces, attributes, smoothing=FLAT, is_split=True)


def _read_text(text: bytes) -> np.ndarray:  # [3 F, 3]
    corners = re.findall(rb"\svertex\s+([-+.\dn]\S*)\s+(\S+)\s+(\S+)", text)
    if len(corners) != 3 * text.count(b"endfacet") or not re.search(rb"end ?solid", text[-4096:]):
        raise ValueError(
            "truncated or malformed: each face needs three vertices, and the solid an end"
        )
    return np.array(corners, float).reshape(-1, 3)


def _face_colors(header: bytes, words: np.ndarray) -> dict[str, np.ndarray]:
    """Five bits each. Magics says COLOR= in the header, and uses the bits the other way round."""
    is_marked, levels = words >> 15 == 1, (words[:, None] >> [0, 5, 10] & 31) / 31
    if overall := re.search(rb"COLOR=(...)", header, re.DOTALL):
        colors = np.where(is_marked[:, None], np.array([*overall[1]]) / 255, levels)
        colors = colors if words.any() else colors + np.array([*overall[1]]) / 255
    elif is_marked.any():
        colors = np.where(is_marked[:, None], levels[:, ::-1], 0.8)
    else:
        return {}
    distinct, owners = np.unique(colors, axis=0, return_inverse=True)
    return {"colors": linear_colors(distinct), "color_faces": owners.reshape(-1, 1).repeat(3, 1)}
