"""From an image file of any format to its samples, through OpenImageIO."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rastergrad.files.color_profiles import in_srgb
from rastergrad.ops import checks

MAX_PIXELS = 16384 * 16384
# What renderers call the layer that holds the finished picture.
_MAIN_LAYERS = "", "combined", "composite", "image", "rgba", "beauty"
# For each EXIF orientation, the dimensions to reverse. From 5 on, the sides are then exchanged.
_REVERSED = {2: (1,), 3: (0, 1), 4: (0,), 6: (0,), 7: (0, 1), 8: (1,)}


def read_samples(path: Path, *, upright: bool = True, profile: bool = True) -> Tensor:
    """[H, W, 1 to 4] in the file's own integers, or float32. Alpha is not premultiplied.

    With `profile`, integers in another colour space are converted to sRGB.
    """
    with _opened(path) as file:
        kind, (part, channels) = file.format_name(), _main_layer(file)
        spec = file.spec(part, 0)
        samples = _read_channels(file, part, channels)
    if kind == "openexr":
        samples = _in_display_window(samples, spec)
    if kind in ("openexr", "tiff") and not spec.get_int_attribute("oiio:UnassociatedAlpha"):
        samples = _unpremultiplied(samples) if _is_alpha(spec, channels[-1]) else samples
    elif (
        kind in ("gif", "bmp")
        and len(channels) == 4
        and samples[..., 3].max() == samples[..., 3].min()
    ):
        samples = samples[..., :3]  # only padding
    icc = spec.getattribute("ICCProfile")
    if profile and icc is not None and samples.dtype.kind == "u":
        samples = in_srgb(samples, bytes(icc), path)
    image, orientation = torch.from_numpy(samples), _orientation(spec) if upright else 1
    if orientation in _REVERSED:
        image = torch.from_numpy(np.flip(samples, _REVERSED[orientation]).copy())
    return (image.transpose(0, 1) if orientation >= 5 else image).contiguous()


def decode_samples(data: bytes) -> Tensor:
    """`read_samples` for an image within glTF, whose profile and orientation do not count."""
    with tempfile.TemporaryDirectory() as folder:  # OpenImageIO reads only files
        path = Path(folder, "embedded image")
        path.write_bytes(data)
        return read_samples(path, upright=False, profile=False)


def stored_size(path: Path) -> tuple[tuple[int, int], bool]:
    """Height and width from the header, and whether EXIF says to exchange them."""
    with _opened(path, verify=False) as file:
        spec = file.spec()
        if file.format_name() == "openexr":
            return (spec.full_height, spec.full_width), _orientation(spec) >= 5
        return (spec.height, spec.width), _orientation(spec) >= 5


@contextmanager
def _opened(path: Path, *, verify: bool = True) -> Iterator[Any]:
    import OpenImageIO as oiio

    with path.open("rb") as raw:
        if raw.read(4) == b"\x89PNG" and verify:
            _verify_png(path)
    config = oiio.ImageSpec()
    config.attribute("oiio:UnassociatedAlpha", 1)
    with ExitStack() as stack:
        # It takes only names in UTF-8, and makes a picture up for those that end in .null.
        if not str(path).isprintable() or path.suffix.lower() in (".null", ".nul"):
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            path = Path(shutil.copyfile(path, Path(folder, "image")))
        file = oiio.ImageInput.open(str(path), config)
        if file is None:
            raise ValueError(f"not an image, or a truncated or oversized one ({oiio.geterror()})")
        stack.callback(file.close)
        stack.callback(file.geterror)  # one that is left unread gets printed
        yield file


def _verify_png(path: Path) -> None:
    """Its checksums. libpng would print its own complaints."""
    from PIL.PngImagePlugin import PngImageFile

    try:
        with PngImageFile(path) as image:
            image.verify()
    except (OSError, SyntaxError) as error:
        raise ValueError(f"damaged or truncated png image ({error})") from None


def _main_layer(file: Any) -> tuple[int, list[int]]:
    """The part of the file that holds the picture, and its channels of colour and alpha there."""
    if file.format_name() != "openexr":
        spec = file.spec()
        count = spec.nchannels if spec.nchannels <= 3 else 3 + (spec.alpha_channel >= 3)
        return 0, list(range(count))
    layers: dict[tuple[int, str], dict[str, int]] = {}
    part = 0
    while file.seek_subimage(part, 0):
        for index, name in enumerate(file.spec().channelnames):
            layer, _, channel = name.rpartition(".")
            layers.setdefault((part, layer), {})[channel.upper()] = index
        part += 1
    file.geterror()
    main = [key for key in layers if key[1].rpartition(".")[2].lower() in _MAIN_LAYERS]
    colored = [key for key, channels in layers.items() if channels.keys() >= set("RGB")]
    # Blender puts the result of its compositor beside that of the render.
    chosen = sorted(set(main) & set(colored), key=lambda key: (not _is_final(key[1]), key))[:1]
    chosen = chosen or colored or main[:1] or list(layers)
    if len(chosen) != 1:
        names = ", ".join(layer for _, layer in chosen)
        raise ValueError(f"it is not clear which of its layers is the picture: {names}")
    channels = layers[chosen[0]]
    for names in "RGB", "XYZ", "Y":
        if channels.keys() >= set(names):
            return chosen[0][0], [channels[name] for name in f"{names}A" if name in channels]
    return chosen[0][0], list(channels.values())[:3]


def _is_final(layer: str) -> bool:
    return not layer or layer.lower().startswith("composite")


def _read_channels(file: Any, part: int, channels: list[int]) -> np.ndarray:  # [H, W, C]
    spec = file.spec(part, 0)
    _check_size(spec.height, spec.width)
    if spec.deep or spec.depth > 1 or not channels:
        raise ValueError("is a deep image, a volume or empty, and not a flat picture")
    is_integer = "int" in str(spec.format) and file.format_name() != "openexr"
    first, last = min(channels), max(channels)
    samples = file.read_image(part, 0, first, last + 1, spec.format if is_integer else "float")
    complaint = file.geterror()
    # A JPEG that ends early is filled up with grey.
    if samples is None or "premature end" in complaint.lower():
        raise ValueError(f"damaged or truncated {file.format_name()} image ({complaint})")
    samples = np.asarray(samples).reshape(spec.height, spec.width, -1)
    is_in_order = channels == list(range(first, last + 1))
    return samples if is_in_order else samples[..., [channel - first for channel in channels]]


def _check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS or max(height, width) > checks.MAX_SIDE:
        raise ValueError(
            f"{width}×{height} pixels is past the limit of {MAX_PIXELS} in all "
            f"and {checks.MAX_SIDE} a side"
        )


def _in_display_window(samples: np.ndarray, spec: Any) -> np.ndarray:
    """An EXR may store less than its picture, which is then 0 elsewhere, or more."""
    size, corner = (spec.full_height, spec.full_width), (spec.y - spec.full_y, spec.x - spec.full_x)
    if samples.shape[:2] == size and corner == (0, 0):
        return samples
    _check_size(*size)
    picture = np.zeros((*size, samples.shape[2]), samples.dtype)
    shown = samples[max(-corner[0], 0) :, max(-corner[1], 0) :]
    window = picture[max(corner[0], 0) :, max(corner[1], 0) :][: len(shown), : shown.shape[1]]
    window[:] = shown[: len(window), : window.shape[1]]
    return picture


def _is_alpha(spec: Any, channel: int) -> bool:
    return channel > 0 and bool(spec.channelnames[channel].rpartition(".")[2].upper() == "A")


def _unpremultiplied(samples: np.ndarray) -> np.ndarray:
    top = 1 if samples.dtype.kind == "f" else np.iinfo(samples.dtype).max
    partial = (samples[..., -1] > 0) & (samples[..., -1] < top)
    color = samples[partial, :-1] / (samples[partial, -1:] / top)
    samples[partial, :-1] = color if top == 1 else color.round().clip(0, top)
    return samples


def _orientation(spec: Any) -> int:
    orientation = spec.get_int_attribute("Orientation", 1)
    return orientation if 1 <= orientation <= 8 else 1
