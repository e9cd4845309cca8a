"""PlayCanvas's SOG, version 2: a meta.json and lossless WebP images, loose or in a zip file."""

import io
import json
import math
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from rastergrad.files.references import References
from rastergrad.files.splats import fields
from rastergrad.render.gaussians import Gaussians

_META = "meta.json"
_LARGEST_MEMBER, _LARGEST_META = 2**29, 2**24
# An image has a pixel for each Gaussian, and some to fill its rows; a palette has at most 2¹⁶ × 24.
_SPARE_PIXELS = 2**21
_LEFT_OUT_FROM = 252  # the alpha of a rotation whose first number is the one left out


def read(references: References) -> Gaussians:
    path = references.model
    if path.suffix.lower() == ".json":

        def beside(name: str) -> bytes:
            if (found := references.find(name)) is None:
                raise ValueError(f"{name!r} is not in its folder")
            return found.read_bytes()

        return _decoded(json.loads(path.read_bytes()), beside)
    try:
        with zipfile.ZipFile(path) as archive:

            def member(name: str, limit: int = _LARGEST_MEMBER) -> bytes:
                if archive.getinfo(name).file_size > limit:
                    raise ValueError(f"{name!r} is past the limit of {limit} bytes")
                with archive.open(name) as file:
                    return file.read(limit)

            return _decoded(json.loads(member(_META, _LARGEST_META)), member)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(f"not a zip file, or a damaged one ({error})") from error


def _pixels(data: bytes, name: str, count: int) -> np.ndarray:
    """[H·W, 4] bytes."""
    from PIL.WebPImagePlugin import WebPImageFile

    try:
        with WebPImageFile(io.BytesIO(data)) as image:
            if image.width * image.height > 2 * count + _SPARE_PIXELS:
                raise ValueError(f"{name!r} is far too large for {count} splats")
            return np.asarray(image.convert("RGBA")).reshape(-1, 4)
    except (OSError, SyntaxError, EOFError) as error:
        raise ValueError(f"{name!r} is no WebP image, or a damaged one ({error})") from error


def _decoded(meta: dict[str, Any], contents: Callable[[str], bytes]) -> Gaussians:
    if "means" not in meta:
        raise ValueError("is not the meta.json of a SOG")
    if meta.get("version") != 2:
        raise ValueError(f"SOG version 2 is read, and this is version {meta.get('version', 1)}")
    count = fields.checked_count(meta["count"])

    def image(attribute: str, place: int = 0, rows: int | None = count) -> np.ndarray:
        name = meta[attribute]["files"][place]
        pixels = _pixels(contents(name), name, count)
        if len(pixels) < (rows or 0):
            raise ValueError(f"{name!r} cannot hold {count} splats")
        return pixels[:rows]

    def looked_up(attribute: str, indices: np.ndarray) -> np.ndarray:
        codebook = np.array(meta[attribute]["codebook"], np.float32)
        return codebook[indices[..., :3]]  # type: ignore[no-any-return]

    low, high = np.array(meta["means"]["mins"]), np.array(meta["means"]["maxs"])
    words = image("means")[:, :3] + 256 * image("means", 1)[:, :3].astype(np.int32)
    logarithms = low + (high - low) * (words / 65535)
    rotation, color, higher = image("quats"), image("sh0"), None
    three = (fields.fractions(rotation[:, :3]) - 0.5) * math.sqrt(2)
    if "shN" in meta:
        if (degree := meta["shN"]["bands"]) not in (1, 2, 3, 4):
            raise ValueError(f"shN must have 1 to 4 bands, got {degree}")
        palette = image("shN", 0, rows=None).reshape(-1, (degree + 1) ** 2 - 1, 4)
        labels = image("shN", 1).astype(np.int32)
        higher = looked_up("shN", palette)[labels[:, 0] + 256 * labels[:, 1]]
    return fields.make_gaussians(
        np.sign(logarithms) * np.expm1(np.abs(logarithms)),
        fields.unit_quaternions(three, rotation[:, 3].astype(np.int32) - _LEFT_OUT_FROM),
        looked_up("scales", image("scales")),
        fields.logits(fields.fractions(color[:, 3])),
        looked_up("sh0", color),
        higher,
        antialiased=bool(meta.get("antialias")),
    )
