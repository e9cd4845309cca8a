"""From the colour space of an image's ICC profile to sRGB, to which wider colours are clipped."""

import hashlib
import io
import tempfile
import warnings
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rastergrad.render.srgb import linear_to_srgb

_LINEAR_SRGB_FROM_XYZ = [
    [3.2409699, -1.5373832, -0.4986108],
    [-0.9692436, 1.8759675, 0.0415551],
    [0.0556301, -0.2039770, 1.0569715],
]


def in_srgb(samples: np.ndarray, icc: bytes, path: Path) -> np.ndarray:
    """Unsigned `samples` [H, W, 1 to 4], converted in place."""
    from PIL import ImageCms

    color = samples[..., : 3 if samples.shape[2] > 2 else 1]
    try:
        transform = _transform(icc, "RGB" if color.shape[2] == 3 else "L")
        if transform is not None and color.dtype == np.uint8:
            color[:] = _applied(transform, color)
        elif transform is not None:
            top = np.iinfo(color.dtype).max
            color[:] = (top * _at_full_depth(color / np.float32(top), icc, transform)).round()
    except (ImageCms.PyCMSError, OSError) as error:
        message = f"{path}: its colour profile cannot be applied ({error}); it is read as sRGB"
        warnings.warn(message, stacklevel=2)
    return samples


@lru_cache(maxsize=8)
def _transform(icc: bytes, mode: str) -> Any:
    """Little CMS's, in 8 bits. None for a profile that is sRGB, give or take rounding."""
    from PIL import ImageCms

    profile, srgb = ImageCms.ImageCmsProfile(io.BytesIO(icc)), ImageCms.createProfile("sRGB")
    intent = ImageCms.Intent.RELATIVE_COLORIMETRIC
    transform = ImageCms.buildTransform(profile, srgb, mode, "RGB", intent)
    steps = np.arange(0, 256, 15, dtype=np.uint8)
    probe = np.stack(np.meshgrid(*[steps] * len(mode)), -1).reshape(1, -1, len(mode))
    return transform if np.abs(_applied(transform, probe) - probe.astype(int)).max() > 1 else None


def _applied(transform: Any, color: np.ndarray) -> np.ndarray:  # [H, W, 1 or 3] uint8
    from PIL import Image

    image = Image.fromarray(color if color.shape[2] == 3 else color[..., 0])
    return np.asarray(transform.apply(image))[..., : color.shape[2]]


def _at_full_depth(color: np.ndarray, icc: bytes, transform: Any) -> np.ndarray:  # 0 to 1
    """Pillow stops at 8 bits. OpenColorIO does not, but knows only RGB profiles of a matrix."""
    import OpenImageIO as oiio

    if color.shape[2] == 1:
        levels = np.arange(256, dtype=np.uint8)
        curve = _applied(transform, levels.reshape(1, -1, 1)).ravel()
        return np.asarray(np.interp(color, levels / 255, curve / 255))
    with tempfile.TemporaryDirectory() as folder:
        # It caches a profile under its file's name.
        profile = Path(folder, f"{hashlib.sha256(icc).hexdigest()}.icc")
        profile.write_bytes(icc)
        source = oiio.ImageBuf(np.ascontiguousarray(color, np.float32))
        xyz = oiio.ImageBufAlgo.ociofiletransform(source, str(profile), inverse=True)
    if xyz.has_error:
        raise OSError(xyz.geterror())
    linear = np.asarray(xyz.get_pixels()) @ np.array(_LINEAR_SRGB_FROM_XYZ, np.float32).T
    return linear_to_srgb(torch.from_numpy(linear).clamp(0, 1)).numpy()
