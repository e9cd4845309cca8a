"""Reading and writing images, and the encodings of their values."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rastergrad.files.atomic import write_files
from rastergrad.files.decoding import read_samples
from rastergrad.files.errors import PathLike, blaming
from rastergrad.ops import checks
from rastergrad.render.srgb import linear_to_srgb, srgb_to_linear


def read_image(path: PathLike, *, linear: bool = False) -> Tensor:
    """[H, W, 1 to 4] float32: upright, with alpha not premultiplied, and integers as sRGB in 0..1.

    With `linear`, integer colours are decoded from sRGB, as a texture or a loss needs them.
    """
    with blaming(path):
        samples = read_samples(Path(path))
    return to_linear(samples) if linear else to_unit(samples)


def write_image(path: PathLike, image: Tensor, *, linear: bool = True) -> None:
    """Write `image` [H, W] or [H, W, 1 to 4] as PNG, JPEG or EXR.

    Linear colours are encoded as sRGB, except in EXR. With `linear=False` they are not, which
    undoes a plain `read_image`. Give colour that is not premultiplied by alpha.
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
        return _encode_exr(image.cpu())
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


def _encode_exr(image: Tensor) -> bytes:
    import OpenImageIO as oiio

    color, alpha = split_alpha(image)
    if alpha is not None:  # EXR is premultiplied. Values outside 0..1 are data, and no coverage.
        image = torch.cat([color * alpha.where((alpha >= 0) & (alpha < 1), 1.0), alpha], -1)
    with tempfile.TemporaryDirectory() as folder:
        path, buffer = Path(folder, "image.exr"), oiio.ImageBuf(image.contiguous().numpy())
        if image.shape[2] == 2:
            buffer.specmod().channelnames = "Y", "A"
        if not buffer.write(str(path), "float"):
            raise ValueError(buffer.geterror())
        return path.read_bytes()
