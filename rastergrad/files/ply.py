"""The PLY container: named elements whose rows hold numbers and lists of numbers.

No permissively licensed library reads binary files that mix polygon sizes in double precision
and also notices truncation, so the rows are read here, by NumPy.
"""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from rastergrad.files.images import to_bytes
from rastergrad.files.model import linear_colors, vertex_opacities
from rastergrad.render.srgb import linear_to_srgb

_TYPES = {"char": "i1", "short": "i2", "int": "i4", "float": "f4", "double": "f8"}
_TYPES |= {"uchar": "u1", "ushort": "u2", "uint": "u4"}
_BYTE_ORDERS: dict[str, Literal["<", ">", "="]] = {
    "binary_little_endian": "<",
    "binary_big_endian": ">",
    "ascii": "=",
}
COLOR_NAMES = "red", "green", "blue"


class Lists(NamedTuple):
    values: np.ndarray  # [N] every row's list in turn
    sizes: np.ndarray  # [rows]


class Element(NamedTuple):
    numbers: dict[str, np.ndarray]  # [rows] each
    lists: dict[str, Lists]

    def columns(self, *names: str) -> np.ndarray | None:  # [rows, len(names)]
        if not all(name in self.numbers for name in names):
            return None
        return np.stack([self.numbers[name] for name in names], 1)


class _Property(NamedTuple):
    name: str
    declared: np.dtype
    stored: np.dtype
    stored_size: np.dtype | None  # of a list's length


def read_ply(path: Path) -> tuple[dict[str, Element], list[str]]:
    """The elements by name, and the comments."""
    data = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    if data[:3].lower() != b"ply":
        raise ValueError("not a PLY file")
    end = re.search(rb"[\r\n]end_header[ \t]*(\r?\n|\r|\Z)", data)
    if end is None:
        raise ValueError("truncated: the header has no end")
    lines = data[: end.start()].decode(errors="surrogateescape").splitlines()
    is_text, layout = _read_header([line.split() for line in lines if line.strip()])
    body = memoryview(data)[end.end() :]
    if is_text:  # from here on, a binary file of doubles
        text = bytes(body).strip(b" \t\r\n\0\x1a")
        _check_first_rows(text, layout)
        body = np.fromstring(text, sep=" ").data.cast("B")
    elements = {}
    for name, count, properties in layout:
        least = sum((p.stored_size or p.stored).itemsize for p in properties) * count
        if count < 0 or least > len(body):
            raise ValueError(f"truncated, or a wrong count: it cannot hold {count} {name} rows")
        rows = _read_even_rows(body, count, properties)
        elements[name], used = rows or _read_uneven_rows(body, count, properties, name)
        body = body[used:]
    # Binary files may end in a line break, or be padded.
    if len(body) and (is_text or bytes(body).strip(b" \r\n\0")):
        cause = "holds more than its header declares"
        if not is_text and any(0 < count <= len(body) for _, count, _ in layout):
            raise ValueError(f"{cause}; is a property missing there, or a count too low?")
        warnings.warn(f"{path}: {cause}, and the rest is left out", stacklevel=2)
    return elements, [
        line[8:].strip() for line in lines if line.startswith(("comment ", "comment\t"))
    ]


def vertex_positions(elements: dict[str, Element]) -> np.ndarray:  # [V, 3]
    positions = elements["vertex"].columns(*"xyz") if "vertex" in elements else None
    if positions is None:
        raise ValueError("has no vertices with x, y and z")
    return positions


def colors(element: Element) -> np.ndarray | None:  # [rows, 3] linear light
    for names in COLOR_NAMES, [f"diffuse_{name}" for name in COLOR_NAMES], "rgb":
        if (stored := element.columns(*names)) is not None:
            return linear_colors(stored)
    return None


def opacities(element: Element) -> np.ndarray | None:  # [rows, 1]
    stored = element.columns("alpha")
    return None if stored is None else vertex_opacities(stored)


def color_columns(linear: Tensor) -> dict[str, np.ndarray]:
    """The inverse of `colors`."""
    stored = to_bytes(linear_to_srgb(linear.detach().float())).cpu().numpy()
    return dict(zip(COLOR_NAMES, stored.T, strict=True))


def encode_ply(elements: dict[str, dict[str, np.ndarray]], comments: Sequence[str] = ()) -> bytes:
    """A binary file from each element's columns: [rows] for numbers, [rows, K] for lists."""
    names = {np.dtype(code): name for name, code in _TYPES.items()}
    header, body = ["ply", "format binary_little_endian 1.0"], []
    header += [f"comment {comment}" for comment in comments]
    for element, columns in elements.items():
        count = len(next(iter(columns.values())))
        header.append(f"element {element} {count}")
        fields = []
        for name, column in columns.items():
            is_list = column.ndim == 2
            header.append(f"property {'list uchar ' * is_list}{names[column.dtype]} {name}")
            fields += [np.full(count, column.shape[-1], np.uint8)] if is_list else []
            fields.append(column)
        row = [("", field.dtype.newbyteorder("<"), field.shape[1:]) for field in fields]
        body.append(np.rec.fromarrays(fields, dtype=np.dtype(row)).tobytes())
    return "\n".join([*header, "end_header\n"]).encode() + b"".join(body)


def _read_header(lines: list[list[str]]) -> tuple[bool, list[tuple[str, int, list[_Property]]]]:
    encoding = next((words[1] for words in lines if words[0] == "format"), None)
    if encoding not in _BYTE_ORDERS:
        raise ValueError(f"unknown PLY format {encoding!r}")

    def declared(name: str) -> np.dtype:
        if name not in _TYPES and not re.fullmatch(r"u?int(8|16|32|64)|float(32|64)", name):
            raise ValueError(f"unknown property type {name!r}")
        return np.dtype(_TYPES.get(name, name))

    def stored(name: str) -> np.dtype:
        return declared("double" if encoding == "ascii" else name).newbyteorder(
            _BYTE_ORDERS[encoding]
        )

    layout: list[tuple[str, int, list[_Property]]] = []
    for keyword, *words in lines:
        if keyword == "element":
            layout.append((words[0], int(words[1]), []))
        elif keyword == "property":
            size = stored(words[1]) if words[0] == "list" else None
            # Text may hold more digits than the float that it declares.
            kind = "double" if encoding == "ascii" and "float" in words[-2] else words[-2]
            layout[-1][2].append(_Property(words[-1], declared(kind), stored(kind), size))
    return encoding == "ascii", [element for element in layout if element[2]]


def _check_first_rows(text: bytes, layout: list[tuple[str, int, list[_Property]]]) -> None:
    """An undeclared column would shift every later number."""
    rows, first = list(filter(bytes.strip, text.splitlines())), 0
    for name, count, properties in layout if len(rows) >= sum(row[1] for row in layout) else ():
        words, declared = rows[first].split() if count > 0 else [], 0
        for each in properties:
            is_list = each.stored_size is not None and declared < len(words)
            declared += 1 + (int(float(words[declared])) if is_list else 0)
        if len(words) > declared:
            raise ValueError(
                f"a {name} row has {len(words)} columns, and the header declares {declared}"
            )
        first += count


def _read_even_rows(
    body: memoryview, count: int, properties: list[_Property]
) -> tuple[Element, int] | None:
    """All rows at once, if every row's lists are as long as the first row's."""
    first, row_bytes = _read_uneven_rows(body, min(count, 1), properties, "first")
    if count <= 1:
        return first, row_bytes
    if count * row_bytes > len(body):
        return None
    fields: list[tuple[str, np.dtype, tuple[int, ...]]] = []
    for p in properties:
        if p.stored_size is not None:
            fields.append((f"{p.name} size", p.stored_size, ()))
        fields.append(
            (p.name, p.stored, first.lists[p.name].values.shape if p.name in first.lists else ())
        )
    rows = np.frombuffer(body, np.dtype(fields), count)
    sizes = {name: rows[f"{name} size"] for name in first.lists}
    if any((column != column[0]).any() for column in sizes.values()):
        return None
    return _element(properties, [rows[p.name] for p in properties], sizes), rows.nbytes


def _read_uneven_rows(
    body: memoryview, count: int, properties: list[_Property], name: str
) -> tuple[Element, int]:
    columns = [bytearray() for _ in properties]
    sizes: dict[str, list[int]] = {p.name: [] for p in properties if p.stored_size is not None}
    offset = 0

    def take(length: int) -> memoryview:
        nonlocal offset
        offset += length
        if length < 0 or offset > len(body):
            raise ValueError(f"truncated, or a wrong count: it ends within a {name} row")
        return body[offset - length : offset]

    for _ in range(count):
        for p, column in zip(properties, columns, strict=True):
            size = 1
            if p.stored_size is not None:
                size = int(np.frombuffer(take(p.stored_size.itemsize), p.stored_size)[0])
                sizes[p.name].append(size)
            column += take(size * p.stored.itemsize)
    values = [np.frombuffer(c, p.stored) for p, c in zip(properties, columns, strict=True)]
    return _element(properties, values, {k: np.array(v) for k, v in sizes.items()}), offset


def _element(
    properties: list[_Property], columns: list[np.ndarray], sizes: dict[str, np.ndarray]
) -> Element:
    element = Element({}, {})
    for p, column in zip(properties, columns, strict=True):
        with np.errstate(invalid="ignore"):
            values = column.astype(p.declared).ravel()
        if p.declared.kind != "f" and p.stored.kind == "f" and (values != column.ravel()).any():
            raise ValueError(f"a value of {p.name} does not fit its type, {p.declared}")
        if p.name in sizes:
            element.lists[p.name] = Lists(values, sizes[p.name].astype(np.int64))
        else:
            element.numbers[p.name] = values
    return element
