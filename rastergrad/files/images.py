"""Images. OpenImageIO reads PNG and EXR at their full depth, and Pillow reads the rest."""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rastergrad.files.atomic import write_files
from rastergrad.files.errors import PathLike, blaming
from rastergrad.ops import checks
from rastergrad.render.srgb import linear_to_srgb, srgb_to_linear

MAX_PIXELS = 16384 * 16384
_SIGNATURES = {b"\x89PNG": "png", b"\x76\x2f\x31\x01": "openexr"}
# Not all that Pillow knows: some of its formats start other programs.
_PILLOW_FORMATS = "JPEG", "WEBP", "TIFF", "BMP", "GIF", "TGA"
_EXIF_ORIENTATION = 0x0112


def read_image(path: PathLike, *, linear: bool = False) -> Tensor:  # [H, W, C] float32
    """The stored values, upright, with integers scaled to 0..1 and alpha not premultiplied.

    With `linear`, integer colours are decoded from sRGB, as a texture or a loss needs them.
    """
    with blaming(path):
        samples = read_samples(Path(path))
    return to_linear(samples) if linear else to_unit(samples)


def write_image(path: PathLike, image: Tensor, *, linear: bool = True) -> None:
    """Write `image` [H, W] or [H, W, 1 to 4] as PNG, JPEG or EXR.

    Linear colours are encoded as sRGB, except in EXR. With `linear=False` the values are stored
    as they are, which undoes a plain `read_image`. Alpha is stored as given.
    """
    path = Path(path)
    with blaming(path):
        write_files({path: encode_image(image, path.suffix, linear=linear)})


def encode_image(image: Tensor, suffix: str, *, linear: bool = True) -> bytes:
    """The file that `write_image` would write."""
    import imageio.v3 as imageio

    checks.floating(
        "write_image", "image", image, ("H", "W"), *(("H", "W", c) for c in (1, 2, 3, 4))
    )
    image, suffix = torch.atleast_3d(image.detach().float()), suffix.lower()
    if suffix == ".exr":
        return _encode_exr(image.cpu().contiguous().numpy())
    if suffix not in (".png", ".jpg", ".jpeg"):
        raise ValueError(f"images are written as .png, .jpg or .exr, not {suffix!r}")
    color, alpha = split_alpha(image)
    if alpha is not None and suffix != ".png":
        raise ValueError("JPEG cannot hold alpha; write a PNG")
    color = linear_to_srgb(color) if linear else color
    samples = to_bytes(color if alpha is None else torch.cat([color, alpha], -1))
    options: dict[str, Any] = {"compress_level": 3} if suffix == ".png" else {"quality": 90}
    pixels = samples.squeeze(-1).cpu().numpy()
    return bytes(imageio.imwrite("<bytes>", pixels, plugin="pillow", extension=suffix, **options))


def split_alpha(image: Tensor) -> tuple[Tensor, Tensor | None]:
    """Grey or RGB [..., 1 or 3], and alpha [..., 1] if there is any."""
    return (image[..., :-1], image[..., -1:]) if image.shape[-1] in (2, 4) else (image, None)


def to_unit(samples: Tensor) -> Tensor:
    """float32, with integers scaled to 0..1."""
    if samples.is_floating_point():
        return samples.float()
    return samples.float().div_(torch.iinfo(samples.dtype).max)


def to_bytes(values: Tensor) -> Tensor:
    """0..1 as uint8."""
    return values.nan_to_num().clamp_(0, 1).mul_(255).round_().byte()


def to_linear(samples: Tensor) -> Tensor:
    """Linear light from `samples` [..., C]. Integers are sRGB, and floats are linear already."""
    image = to_unit(samples)
    if not samples.is_floating_point():
        color, _ = split_alpha(image)
        color.copy_(srgb_to_linear(color))
    return image


def read_samples(path: Path, *, upright: bool = True, reduction: int = 1) -> Tensor:
    """[H, W, C] in the file's own type. A JPEG may come up to `reduction` times smaller."""
    from PIL import ImageOps

    if kind := _deep_format(path):
        with _open_deep(path, kind) as file:
            return _read_deep(file, kind)
    with _open_plain(path) as image:
        # Only whole factors keep the pixel grid aligned with the camera's.
        factors = [
            n for n in (8, 4, 2) if n <= reduction and image.width % n == image.height % n == 0
        ]
        if factors:
            image.draft(None, (image.width // factors[0], image.height // factors[0]))
        if upright:
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode not in ("L", "LA", "RGB", "RGBA", "I;16", "F"):
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        return torch.from_numpy(np.atleast_3d(np.array(image)))


def decode_samples(data: bytes) -> Tensor:
    """`read_samples` for an image that is embedded in another file."""
    with tempfile.TemporaryDirectory() as folder:  # OpenImageIO reads only files
        path = Path(folder, "embedded image")
        path.write_bytes(data)
        return read_samples(path, upright=False)


def stored_size(path: Path) -> tuple[tuple[int, int], bool]:
    """Height and width from the header, and whether EXIF says to exchange them."""
    if kind := _deep_format(path):
        with _open_deep(path, kind) as file:
            return (file.spec().height, file.spec().width), False
    with _open_plain(path) as image:
        return (image.height, image.width), image.getexif().get(_EXIF_ORIENTATION) in (5, 6, 7, 8)


def _deep_format(path: Path) -> str | None:
    with path.open("rb") as file:
        return _SIGNATURES.get(file.read(4))


def _check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS or max(height, width) > checks.MAX_SIDE:
        raise ValueError(
            f"{width}×{height} pixels is past the limit of {MAX_PIXELS} in all "
            f"and {checks.MAX_SIDE} a side"
        )


@contextmanager
def _open_plain(path: Path) -> Iterator[Any]:
    from PIL import Image, UnidentifiedImageError

    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    try:
        with Image.open(path, formats=_PILLOW_FORMATS) as image:
            _check_size(image.height, image.width)
            yield image
    except UnidentifiedImageError:
        raise ValueError("not a PNG, JPEG, EXR, WebP, TIFF, BMP, GIF or TGA image") from None
    except Image.DecompressionBombError as error:
        raise ValueError(str(error)) from None


@contextmanager
def _open_deep(path: Path, kind: str) -> Iterator[Any]:
    import OpenImageIO as oiio

    if kind == "png":
        _verify_png(path)
    config = oiio.ImageSpec()
    config.attribute("oiio:UnassociatedAlpha", 1)
    file = oiio.ImageInput.open(str(path), config)
    if file is None:
        raise ValueError(f"damaged or oversized {kind} image ({oiio.geterror()})")
    try:
        _check_size(file.spec().height, file.spec().width)
        yield file
    finally:
        file.close()


def _verify_png(path: Path) -> None:
    """libpng would print its own complaints."""
    from PIL.PngImagePlugin import PngImageFile

    try:
        with PngImageFile(path) as image:
            image.verify()
    except (OSError, SyntaxError) as error:
        raise ValueError(f"damaged or truncated png image ({error})") from None


def _read_deep(file: Any, kind: str) -> Tensor:
    spec = file.spec()
    # The layers of a renderer's EXR follow its colour and alpha.
    channels = spec.nchannels if spec.nchannels <= 3 else 3 + (spec.alpha_channel == 3)
    samples = file.read_image(0, 0, 0, channels, "float" if kind == "openexr" else spec.format)
    if samples is None:
        raise ValueError(f"damaged or truncated {kind} image ({file.geterror()})")
    return torch.from_numpy(samples)


def _encode_exr(image: np.ndarray) -> bytes:
    import OpenImageIO as oiio

    with tempfile.TemporaryDirectory() as folder:
        path, buffer = Path(folder, "image.exr"), oiio.ImageBuf(image)
        if not buffer.write(str(path), "float"):
            raise ValueError(buffer.geterror())
        return path.read_bytes()
