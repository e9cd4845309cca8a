"""The materials of glTF files."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rastergrad.files.gltf.document import Document, Json, numbers
from rastergrad.files.images import split_alpha
from rastergrad.files.model import WHITE, Look
from rastergrad.ops.sampling.sampler import Wrap

REPEAT, NEAREST = 10497, 9728
WRAPS: dict[int, Wrap] = {REPEAT: "repeat", 33071: "border", 33648: "reflection"}
UNLIT, SPECULAR_GLOSSINESS = "KHR_materials_unlit", "KHR_materials_pbrSpecularGlossiness"
# In a material's extras: Blinn-Phong's strength and exponent, for which glTF has no place.
HIGHLIGHTS = "blinnPhong"
_DIELECTRIC = 0.04  # what anything but metal reflects


def color_texture(document: Document, index: int | None) -> Json:
    """The reference to the texture whose UVs a material's colour takes; empty if there is none."""
    material = {} if index is None else document.item("materials", index)
    if (older := material.get("extensions", {}).get(SPECULAR_GLOSSINESS)) is not None:
        return dict(older.get("diffuseTexture", older.get("specularGlossinessTexture", {})))
    return dict(material.get("pbrMetallicRoughness", {}).get("baseColorTexture", {}))


def alpha_mode(document: Document, index: int | None) -> str:
    mode = (
        "OPAQUE" if index is None else document.item("materials", index).get("alphaMode", "OPAQUE")
    )
    if mode not in ("OPAQUE", "MASK", "BLEND"):
        raise ValueError(f"material {index} has the unknown alphaMode {mode!r}")
    return str(mode)


def read_look(document: Document, index: int, has_uv: bool) -> Look:
    material, mode = document.item("materials", index), alpha_mode(document, index)
    older = material.get("extensions", {}).get(SPECULAR_GLOSSINESS)
    model, key = (
        (material.get("pbrMetallicRoughness", {}), "baseColor")
        if older is None
        else (older, "diffuse")
    )
    *color, opacity = numbers(f"{key}Factor", model.get(f"{key}Factor", [1] * 4), 4)
    image = _image(document, model.get(f"{key}Texture")) if has_uv else None
    has_alpha = mode != "OPAQUE" and image is not None and split_alpha(image)[1] is not None
    mask, sampler = image if has_alpha else None, _sampler(document, color_texture(document, index))
    if older is not None and older.keys() & {"specularFactor", "specularGlossinessTexture"}:
        color, image = _with_metal(document, older, color, image, has_uv)
    cutoff = numbers("alphaCutoff", [material.get("alphaCutoff", 0.5)], 1)[0]
    extras = material.get("extras")
    highlights = extras.get(HIGHLIGHTS) if isinstance(extras, dict) else None
    specular, shininess = numbers(HIGHLIGHTS, highlights or [Look.specular, Look.shininess], 2)
    _name_the_rest(document, material)
    return Look(
        name=str(material.get("name", "")),
        color=tuple(color),
        image=image,
        opacity=1.0 if mode == "OPAQUE" else opacity,
        mask=mask,
        cutoff=cutoff if mode == "MASK" else None,
        wrap=(_wrap(sampler, "wrapS"), _wrap(sampler, "wrapT")),
        filter="nearest" if sampler.get("magFilter") == NEAREST else "bilinear",
        double_sided=bool(material.get("doubleSided", False)),
        specular=specular,
        shininess=shininess,
    )


def _image(document: Document, reference: Json | None) -> Tensor | None:
    if reference is None:
        return None
    texture = document.item("textures", reference["index"])
    extensions = texture.get("extensions", {})
    for choice in (
        extensions.get("EXT_texture_webp", {}),
        texture,
        extensions.get("MSFT_texture_dds", {}),
    ):
        if "source" in choice:
            return document.image(choice["source"])
    document.references.leave_out(f"textures in {', '.join(extensions) or 'no image'}")
    return None


def _sampler(document: Document, reference: Json) -> Json:
    texture = document.item("textures", reference["index"]) if reference else {}
    return document.item("samplers", texture["sampler"]) if "sampler" in texture else {}


def _wrap(sampler: Json, axis: str) -> Wrap:
    if (code := sampler.get(axis, REPEAT)) not in WRAPS:
        raise ValueError(f"a sampler has the unknown {axis} {code}")
    return WRAPS[code]


def _with_metal(
    document: Document, older: Json, color: list[float], image: Tensor | None, has_uv: bool
) -> tuple[list[float], Tensor | None]:
    """In that model a metal's colour is its specular one. This gives the base colour of both."""
    factor = numbers("specularFactor", older.get("specularFactor", WHITE), 3)
    shine = _image(document, older.get("specularGlossinessTexture")) if has_uv else None
    if max(factor) <= _DIELECTRIC:
        return color, image
    key = id(image), id(shine), *color, *factor
    if key not in document.mixed_images:
        maps = [torch.ones(1, 1, 1) if m is None else split_alpha(m)[0] for m in (image, shine)]
        size = max(each.shape[:2] for each in maps)
        document.references.count_texels(size.numel())
        diffuse, specular = (
            F.interpolate(each.permute(2, 0, 1)[None], size, mode="bilinear")[0].permute(1, 2, 0)
            for each in maps
        )
        mixed = _base_color(diffuse * torch.tensor(color), specular * torch.tensor(factor))
        document.mixed_images[key] = mixed
    mixed = document.mixed_images[key]
    return (mixed[0, 0].tolist(), None) if image is None and shine is None else ([*WHITE], mixed)


def _base_color(diffuse: Tensor, specular: Tensor) -> Tensor:  # each [H, W, 3]
    """Solves for the share of metal at which the two models reflect alike."""
    diffuse = diffuse * (1 - specular.amax(2, keepdim=True)) / (1 - _DIELECTRIC)
    dull, shiny = (each.square().mean(2, keepdim=True).sqrt() for each in (diffuse, specular))
    half = (dull + shiny) / (2 * _DIELECTRIC) - 1
    metal = ((half.square() + shiny / _DIELECTRIC - 1).relu().sqrt() - half).clamp(0, 1)
    metal = metal.where(shiny > _DIELECTRIC, 0.0)
    as_dielectric = diffuse / (1 - metal).clamp(min=1e-6)
    as_metal = (specular - _DIELECTRIC * (1 - metal)) / metal.clamp(min=1e-6)
    return as_dielectric.lerp(as_metal, metal.square()).clamp(0, 1)


def _name_the_rest(document: Document, material: Json) -> None:
    extensions, model = material.get("extensions", {}), material.get("pbrMetallicRoughness", {})
    features = {
        "normal maps": "normalTexture" in material,
        "occlusion maps": "occlusionTexture" in material,
        "emission": any(material.get("emissiveFactor", ())),
        "metal and roughness": "metallicRoughnessTexture" in model or model.get("metallicFactor"),
        "glossiness": SPECULAR_GLOSSINESS in extensions,
    }
    if UNLIT not in extensions:
        document.references.leave_out(*(name for name, is_there in features.items() if is_there))
