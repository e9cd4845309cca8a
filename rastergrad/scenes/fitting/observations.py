"""A photo made ready for comparison with the texture, and a stream of such photos."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rastergrad import ops
from rastergrad.scenes.files.views import View, resample
from rastergrad.scenes.fitting import planes
from rastergrad.scenes.fitting.atlas import Atlas
from rastergrad.scenes.fitting.sight import Shape, Sight
from rastergrad.scenes.fitting.streaming import read_ahead
from rastergrad.scenes.fitting.texels import Texels

SAMPLER = ops.Sampler(wrap_u="border", wrap_v="border", anisotropy=2)
BIAS = 0.0
# Observations are kept from pass to pass up to this many bytes. The rest are made anew.
KEPT_BYTES = {"cpu": 768 << 20, "cuda": 4 << 30}
_CLIPPED, _CLIPPED_TRUST = 0.99, 0.1


class Observation:
    """`stored` [4, H, W] is the view's `planes`."""

    def __init__(
        self, shape: Shape, atlas: Atlas, texels: Texels, view: View, stored: Tensor
    ) -> None:
        self.size = size = stored.shape[1], stored.shape[2]
        self._stored, self._grid = stored[:3].clone(), view.grid(size, shape.device)
        mask = resample(stored[3:], self._grid, padding="zeros")[0]
        sight = Sight(shape, shape.frame(view.camera, size), mask, derivatives=True)
        self._uv, self._slopes = ops.interpolate_with_derivatives(
            atlas.uv, atlas.faces, sight.fragments
        )
        # Which texels the photo shows, [K], and where, [K, 2].
        index, self.places = sight.locate(texels.points, texels.faces)
        self.texels = index.int()
        # Smoothed, so that the facets of a rough mesh do not show in the blend.
        facets = torch.stack([sight.cosine.abs(), sight.density])
        cells = planes.scaled_size(size, 1 / 4)
        cosine, self.density = planes.local_mean(facets, sight.trust, cells)  # [H, W] each
        brightest = stored[:3].amax(0)
        clipped = (brightest > _CLIPPED) & (brightest <= 1)
        self.weight = sight.trust * cosine * torch.where(clipped, _CLIPPED_TRUST, 1)  # [H, W]

    @property
    def bytes(self) -> int:
        return sum(value.nbytes for value in vars(self).values() if isinstance(value, Tensor))

    def photo(self, warp: Tensor | None = None) -> Tensor:  # [3, H, W] sRGB
        """Undistorted, and moved by `warp` [2, h, w], in one resampling."""
        grid = (
            self._grid
            if warp is None
            else self._grid + planes.stretch(warp, self.size).permute(1, 2, 0)
        )
        return resample(self._stored, grid, "bicubic")

    def render(self, texture: ops.Pyramid) -> Tensor:  # [C, H, W]
        image = ops.sample_texture(
            texture, self._uv, self._slopes, sampler=SAMPLER, bias=BIAS, mask=self.weight[None] > 0
        )
        return image[0].permute(2, 0, 1).contiguous()


class Observations:
    """The views at the given sizes, to be gone through any number of times."""

    def __init__(
        self,
        shape: Shape,
        atlas: Atlas,
        texels: Texels,
        views: Sequence[View],
        sizes: Sequence[tuple[int, int]],
    ) -> None:
        self.shape, self.atlas, self.texels, self.views, self.sizes = (
            shape,
            atlas,
            texels,
            views,
            sizes,
        )
        self._kept: list[Observation] = []
        self._room = KEPT_BYTES.get(shape.device.type, KEPT_BYTES["cpu"])

    def __iter__(self) -> Iterator[Observation]:
        yield from self._kept
        views, sizes = self.views[len(self._kept) :], self.sizes[len(self._kept) :]
        for view, stored in zip(views, read_ahead(views, sizes, self.shape.device), strict=True):
            observation = Observation(self.shape, self.atlas, self.texels, view, stored)
            self._room -= observation.bytes
            if self._room >= 0:
                self._kept.append(observation)
            yield observation
