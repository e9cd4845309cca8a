"""From the numbers that splat files store to `Gaussians`."""

import numpy as np
import torch

from rastergrad.ops.gaussians import harmonic_basis
from rastergrad.render.gaussians import Gaussians

# Compressed files can claim any number.
MAX_GAUSSIANS = 2**26
# An opacity of 0 or 1 has no logit.
_LEAST_OPACITY = 1e-6


def checked_count(count: int) -> int:
    if not isinstance(count, int) or not 0 <= count <= MAX_GAUSSIANS:
        raise ValueError(f"{count} Gaussians is past the limit of {MAX_GAUSSIANS}, or no count")
    return count


def make_gaussians(
    positions: np.ndarray,
    rotations: np.ndarray,
    log_scales: np.ndarray,
    opacity_logits: np.ndarray,
    constants: np.ndarray,
    higher: np.ndarray | None = None,
    antialiased: bool = False,
) -> Gaussians:
    """The harmonics come as `constants` [N, 3], and `higher` ones [N, K - 1, 3]."""
    harmonics = constants[:, None] if higher is None else np.hstack([constants[:, None], higher])
    arrays = positions, rotations, log_scales, opacity_logits, harmonics
    tensors = [torch.from_numpy(np.array(array, np.float32, order="C")) for array in arrays]
    return Gaussians(*tensors, antialiased=antialiased)


def fractions(values: np.ndarray, bits: int = 8) -> np.ndarray:
    """The lowest `bits` of integers, from 0 to 1."""
    top = 2**bits - 1
    return (values & top).astype(np.float32) / top  # type: ignore[no-any-return]


def logits(opacities: np.ndarray) -> np.ndarray:
    held = opacities.clip(_LEAST_OPACITY, 1 - _LEAST_OPACITY)
    return np.log(held / (1 - held))  # type: ignore[no-any-return]


def constants_for(colors: np.ndarray) -> np.ndarray:
    """The harmonics of degree 0 that give these sRGB values."""
    return (colors - 0.5) / harmonic_basis.CONSTANT  # type: ignore[no-any-return]


def unit_quaternions(three: np.ndarray, left_out: np.ndarray) -> np.ndarray:
    """[N, 4] from three of their numbers [N, 3], and the place [N] of the fourth, which is >= 0."""
    quaternions = np.empty((len(three), 4), np.float32)
    missing = np.arange(4) == left_out[:, None]
    if not missing.any(1).all():
        raise ValueError("a rotation is damaged")
    quaternions[~missing] = three.ravel()
    quaternions[missing] = np.sqrt((1 - np.square(three).sum(1)).clip(min=0))
    return quaternions
