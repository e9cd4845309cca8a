"""The materials of OBJ files."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from rastergrad.files import assembly
from rastergrad.files.images import encode_image, split_alpha
from rastergrad.files.references import References
from rastergrad.ops.sampling.sampler import Wrap
from rastergrad.render.mesh import Mesh
from rastergrad.render.srgb import linear_to_srgb
from rastergrad.render.texture import Material

Definition = dict[str, str]  # what follows each keyword, which is in lower case

_OPTION = re.compile(
    r"(?:^|\s)-(?:(o|s|t|mm|bm|boost|texres)((?:\s+[-+]?[\d.]+(?:e[-+]?\d+)?(?=\s|$)){1,3})"
    r"|(clamp|blendu|blendv|cc|type|imfchan|colorspace)\s+(\S+))"
)


class TextureMap(NamedTuple):
    name: str
    scale: list[float]
    offset: list[float]
    wrap: Wrap


def statements(path: Path) -> Iterator[tuple[str, str]]:
    """Each keyword of an OBJ or MTL file, and the rest of its line."""
    text = path.read_text("utf-8-sig", errors="surrogateescape")
    text = re.sub(r"\\[ \t]*\n", " ", text).replace("\t", " ")
    for line in text.split("\n"):
        keyword, _, rest = line.partition(" #")[0].strip().partition(" ")
        yield keyword, rest.lstrip()


def read_libraries(lines: list[str], references: References) -> dict[str, Definition]:
    """The materials, by name, of the files on an OBJ file's `mtllib` lines."""
    library: dict[str, Definition] = {}
    for line in dict.fromkeys(lines):
        # One name with spaces, or several names whose spaces are escaped.
        several = [name.replace("\\ ", " ") for name in re.split(r"(?<!\\) +", line)]
        paths = list(filter(None, map(references.find, dict.fromkeys([line, *several]))))
        if not paths:
            references.warn_missing(line)
        for path in paths:
            definition: Definition = {}
            for keyword, rest in statements(path):
                if keyword == "newmtl":
                    definition = library[rest] = {}
                definition[keyword.lower()] = rest
    return library


def texture_map(statement: str) -> TextureMap:
    options = {a or c: (b or d).split() for a, b, c, d in _OPTION.findall(statement)}
    scale, offset = [*options.get("s", []), 1, 1], [*options.get("o", []), 0, 0]
    return TextureMap(
        _OPTION.sub("", statement).strip().strip('"'),
        [float(value) for value in scale[:2]],
        [float(value) for value in offset[:2]],
        "border" if options.get("clamp") == ["on"] else "repeat",
    )


def make_material(
    name: str, definition: Definition, plain: Sequence[float], references: References | None
) -> Material:
    """Without `references` the textures are left out."""
    color_map, opacity_map = (texture_map(definition.get(key, "")) for key in ("map_kd", "map_d"))
    image, cutout = (
        references.image(found.name) if references and found.name else None
        for found in (color_map, opacity_map)
    )
    color = plain
    if image is not None:  # exporters leave any Kd beside a texture, even black
        color = assembly.WHITE
    elif "kd" in definition:
        color = ([float(word) for word in definition["kd"].split()] * 3)[:3]
    opacity = torch.full((1, 1, 1), float(definition.get("d", "1").split()[-1]))
    if cutout is not None:
        grey, alpha = split_alpha(cutout)
        opacity = opacity * (linear_to_srgb(grey[..., :1]) if alpha is None else alpha)
    return assembly.make_material(name, color, image, opacity, wrap=color_map.wrap)


def companion(obj: Path, ending: str) -> Path:
    """A file beside `obj`, under a name that no reader splits or takes for an option."""
    return obj.with_name(re.sub(r"[\s#\\]|^-", "_", obj.stem) + ending)


def names(mesh: Mesh) -> list[str]:
    """The materials' names, if they are distinct single words, or else numbers."""
    given = [material.name for material in mesh.materials]
    if len(set(given)) == len(given) and all(re.fullmatch(r"[\w.-]+", name) for name in given):
        return given
    return [f"material{index}" for index in range(len(given))]


def encode(mesh: Mesh, obj: Path) -> dict[Path, bytes]:
    files, lines = {}, []
    for index, (name, material) in enumerate(zip(names(mesh), mesh.materials, strict=True)):
        number = f"_{index}" if index else ""
        clamp = "-clamp on " if material.texture.sampler.wrap_u == "border" else ""
        lines += [f"newmtl {name}", "Ka 0 0 0", "Ks 0 0 0", "illum 1"]
        for keyword, texture, ending in (
            ("Kd", material.texture, ""),
            ("d", material.opacity, "_opacity"),
        ):
            if texture is None:
                continue
            constant = assembly.is_constant(texture)
            values = texture.image[0, 0].tolist() if constant else [1] * texture.channels
            lines.append(" ".join([keyword, *(f"{value:.7g}" for value in values)]))
            if not constant:
                path = companion(obj, f"{number}{ending}.png")
                files[path] = encode_image(texture.image, ".png", linear=keyword == "Kd")
                lines.append(f"map_{keyword} {clamp}{path.name}")
    text = "\n".join([*lines, ""])
    return {**files, companion(obj, ".mtl"): text.encode(errors="surrogateescape")}
