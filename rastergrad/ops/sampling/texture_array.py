"""Several textures in one buffer, so that one lookup can read another at each pixel."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rastergrad.ops.core import checks
from rastergrad.ops.sampling.pyramid import MAX_TEXELS, Pyramid


class TextureArray(NamedTuple):
    """Textures for `sample_texture(..., layer=...)`. Make one with `texture_array`."""

    texels: Tensor  # [B, N, C'] as in a `Pyramid`
    table: Tensor  # [T, L, 4] a pyramid's table for each; short ones repeat their last level
    channels: int


def texture_array(pyramids: Sequence[Pyramid]) -> TextureArray:
    """Join pyramids of any sizes with one channel count. Differentiable."""
    where = "texture_array"
    channels = {pyramid.channels for pyramid in pyramids}
    if len(channels) != 1:
        raise ValueError(f"{where}: pyramids must have one channel count, got {sorted(channels)}")
    batch = checks.batch(where, **{f"pyramid {i}": p.texels for i, p in enumerate(pyramids)})
    if (count := sum([pyramid.texels.shape[1] for pyramid in pyramids])) > MAX_TEXELS:
        raise ValueError(f"{where}: pyramids must hold at most {MAX_TEXELS} texels, got {count}")
    level_count = max(pyramid.table.shape[0] for pyramid in pyramids)
    tables, first_texel = [], 0
    for texels, table, _, _ in pyramids:
        table = torch.cat([table, table[-1:].expand(level_count - table.shape[0], -1)])
        tables.append(table + F.pad(table.new_full((1,), first_texel), (0, 3)))
        first_texel += texels.shape[1]
    texels = torch.cat([pyramid.texels.expand(batch, -1, -1) for pyramid in pyramids], 1)
    return TextureArray(texels, torch.stack(tables), channels.pop())
