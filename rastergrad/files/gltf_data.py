"""The bytes of a glTF file: its container, buffers, accessors and images."""

import base64
import json
import struct
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from torch import Tensor

from rastergrad.files.assembly import check_indices
from rastergrad.files.images import decode_samples, to_linear
from rastergrad.files.references import References

Json = dict[str, Any]

COMPONENT_TYPES = {5120: "<i1", 5121: "<u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
WIDTHS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4}
# An accessor of zeros takes no room in the file, so only a limit can bound it.
_MAX_UNSTORED_ROWS = 2**22
# Any other file would end up in our output as geometry.
_BUFFER_SUFFIXES = ".bin", ".glbin", ".glbuf"


class Document:
    """A glTF or GLB file, with every index and byte range checked on use."""

    def __init__(self, path: Path, references: References) -> None:
        data, self.references = path.read_bytes(), references
        text, self._blob = _unpack_glb(data) if data[:4] == b"glTF" else (data, b"")
        try:
            self.root: Json = json.loads(text, parse_float=_number)
        except ValueError as error:
            raise ValueError(f"truncated, or not glTF ({error})") from None
        if not self.root["asset"]["version"].startswith("2."):
            raise ValueError(f"is glTF {self.root['asset']['version']}; only 2 is read")
        self.buffer, self.image = cache(self._buffer), cache(self._image)

    def item(self, kind: str, index: int) -> Json:
        items: list[Json] = self.root.get(kind, [])
        if not 0 <= index < len(items):
            raise ValueError(f"index {index} into {kind} is out of range: there are {len(items)}")
        return items[index]

    def accessor(self, index: int) -> np.ndarray:  # [count, width]
        accessor = self.item("accessors", index)
        count, width = accessor["count"], WIDTHS[accessor["type"]]
        dtype = np.dtype(COMPONENT_TYPES[accessor["componentType"]])
        if "bufferView" in accessor:
            values = self._rows(accessor, count, width, dtype)
        elif count <= _MAX_UNSTORED_ROWS:
            values = np.zeros((count, width), dtype)
        else:
            raise ValueError(f"accessor {index} has a count of {count} but no data")
        if sparse := accessor.get("sparse"):
            index_type = np.dtype(COMPONENT_TYPES[sparse["indices"]["componentType"]])
            rows = self._rows(sparse["indices"], sparse["count"], 1, index_type)[:, 0]
            check_indices("sparse accessor", rows, count)
            values[rows] = self._rows(sparse["values"], sparse["count"], width, dtype)
        if accessor.get("normalized"):
            values = np.maximum(values / np.iinfo(dtype).max, -1)
        return values

    def _rows(self, source: Json, count: int, width: int, dtype: np.dtype) -> np.ndarray:
        data, offset = self._view(source["bufferView"]), source.get("byteOffset", 0)
        row = width * dtype.itemsize
        stride = max(self.item("bufferViews", source["bufferView"]).get("byteStride", 0), row)
        if min(count, offset) < 0 or offset + (count - 1) * stride + row > len(data):
            raise ValueError(f"an accessor's count is {count}, which {len(data)} bytes cannot hold")
        return np.ndarray((count, width), dtype, data, offset, (stride, dtype.itemsize)).copy()

    def _view(self, index: int) -> memoryview:
        view = self.item("bufferViews", index)
        data, start = self.buffer(view["buffer"]), view.get("byteOffset", 0)
        if not 0 <= start <= start + view["byteLength"] <= len(data):
            raise ValueError(f"truncated: buffer view {index} ends past its buffer")
        return memoryview(data)[start : start + view["byteLength"]]

    def _buffer(self, index: int) -> bytes:
        uri = self.item("buffers", index).get("uri")
        if uri is None:
            return self._blob
        if uri.startswith("data:"):
            return _embedded(uri)
        path = self.references.find(unquote(uri))
        if path is None or path.suffix.lower() not in _BUFFER_SUFFIXES:
            raise ValueError(f"its buffer {uri!r} is not a .bin file in the model's folder")
        return path.read_bytes()

    def _image(self, index: int) -> Tensor | None:  # [H, W, C] linear light
        image = self.item("images", index)
        if "uri" in image and not image["uri"].startswith("data:"):
            return self.references.image(unquote(image["uri"]))
        data = _embedded(image["uri"]) if "uri" in image else bytes(self._view(image["bufferView"]))
        try:
            return to_linear(decode_samples(data))
        except (OSError, ValueError) as error:
            raise ValueError(f"image {index}: {error}") from None


def pack_glb(root: Json, blob: bytes) -> bytes:
    text = json.dumps(root, separators=(",", ":"), allow_nan=False).encode()
    chunks = b""
    for kind, data, filler in (b"JSON", text, b" "), (b"BIN\0", blob, b"\0"):
        data += filler * (-len(data) % 4)
        chunks += struct.pack("<I4s", len(data), kind) + data
    return struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks


def _unpack_glb(data: bytes) -> tuple[bytes, bytes]:
    version, length, text_length = struct.unpack_from("<III", data, 4)
    if version != 2:
        raise ValueError(f"is GLB {version}; only 2 is read")
    if length > len(data):
        raise ValueError(f"truncated: it has {len(data)} of its {length} bytes")
    return data[20 : 20 + text_length], data[28 + text_length : length]


def _number(text: str) -> float:
    """glTF allows a count or an index to be written as 3.0."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def _embedded(uri: str) -> bytes:
    return base64.b64decode(uri.partition(",")[2])
