"""Photos made ready for comparison with the texture, a batch at a time."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rastergrad import ops
from rastergrad.files.sizes import scaled_size
from rastergrad.files.views import View
from rastergrad.fitting import planes
from rastergrad.fitting.texture.batches import Batch, batched, read_ahead
from rastergrad.fitting.texture.corrections import GRID, cell_grid
from rastergrad.fitting.texture.gbuffer import GBuffer
from rastergrad.fitting.texture.texels import Texels

# Sharper than a viewer's lookup: the fit would undo any blur of its own by ringing.
_SAMPLER, _BIAS = ops.Sampler(wrap_u="border", wrap_v="border", anisotropy=2), -1.0
# Observations are kept from pass to pass up to this many bytes. The rest are made anew.
KEPT_BYTES = {"cpu": 768 << 20, "cuda": 4 << 30}
# Background is looked for within this share of a photo's longer side from the silhouette.
_RIM, _RIM_CELLS, _CLEAR_DIFFERENCE = 0.02, 24, 0.2
# And only at cosines below this. Elsewhere, dropping the sky would let any one stray photo decide.
_GRAZING = 0.5


class Observation:
    """`stored` [4, B, H, W] is what `read_ahead` gives for the batch."""

    def __init__(self, texels: Texels, batch: Batch, stored: Tensor, with_disparity: bool) -> None:
        geometry, atlas, size = texels.geometry, texels.atlas, batch.size
        self.batch, self._grid, self._stored = batch, batch.grid(geometry.device), stored
        undistorted = planes.warped(stored, self._grid, padding="zeros")
        gbuffer = GBuffer(geometry, batch.cameras, undistorted[3], derivatives=True)
        self._uv, self._duv = ops.interpolate_with_derivatives(
            atlas.uv, atlas.faces, gbuffer.fragments
        )
        self.projections = gbuffer.project(texels.points, texels.faces)
        # Smoothed, so that the facets of a rough mesh do not show in the blend.
        facets = torch.stack([gbuffer.cosine.abs(), gbuffer.density])
        cosine, density = planes.local_mean(facets, gbuffer.confidence, scaled_size(size, 1 / 4))
        self.density = density / texels.size  # [B, H, W], of the order of 1
        background = _shows_background(undistorted[:3], gbuffer.covered) & (cosine < _GRAZING)
        self.weight = gbuffer.confidence * cosine.sqrt().sqrt() * ~background  # [B, H, W]
        self.disparity = _relative_disparity(gbuffer) if with_disparity else None

    @property
    def bytes(self) -> int:
        values = *vars(self).values(), *self.projections
        return sum(value.nbytes for value in values if isinstance(value, Tensor))

    def photos(self, warp: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """sRGB [3, B, H, W] and weights [B, H, W], undistorted and moved by `warp` [2, B, h, w]."""
        grid = self._grid
        if warp is not None:
            grid = grid + planes.upsample(warp, self.batch.size).movedim(0, -1)
        moved = planes.warped(self._stored, grid, "bicubic")
        return moved[:3], self.weight * (moved[3] > 0.5)

    def render(self, texture: ops.Pyramid) -> Tensor:  # [C, B, H, W]
        images = ops.sample_texture(
            texture, self._uv, self._duv, sampler=_SAMPLER, bias=_BIAS, mask=self.weight > 0
        )
        return images.movedim(-1, 0).contiguous()


def _shows_background(photos: Tensor, covered: Tensor) -> Tensor:  # [B, H, W] bool
    """Pixels just inside the silhouette that look like what is outside it, and unlike the object.

    Where the mesh is too large and no other photo sees it, nothing else would keep the sky off it.
    """
    size = covered.shape[1], covered.shape[2]
    rim, cells = max(round(_RIM * max(size)), 3), cell_grid(size, _RIM_CELLS)
    distance = planes.distance_transform(F.pad(covered, (rim,) * 4, value=True), rim)
    inner = distance[:, rim:-rim, rim:-rim] == rim
    to_outside, to_inside = (
        (photos - planes.local_mean(photos, part.float(), cells)).square().sum(0)
        for part in (~covered, inner)
    )
    has_inside = planes.local_mean(torch.ones_like(photos[0]), inner.float(), cells) > 0.99
    suspect = covered & ~inner & has_inside & (to_inside > 4 * to_outside + _CLEAR_DIFFERENCE**2)
    return planes.blur(planes.blur(suspect.float())) > 0  # and the mixed pixels beside


def _relative_disparity(gbuffer: GBuffer) -> Tensor:  # [B, h, w]
    """Inverse depth over its mean, less 1, on the grid of the warp."""
    disparity = gbuffer.pixel_width.reciprocal().nan_to_num(0, 0, 0)
    local, share = planes.weighted_blur(disparity, gbuffer.confidence, GRID)
    mean = (local * share).sum((1, 2), keepdim=True) / share.sum((1, 2), keepdim=True)
    return (local / mean - 1).where(share > 0, 0.0)


class Observations:
    """The views at the given sizes, to be gone through any number of times."""

    def __init__(
        self,
        texels: Texels,
        views: Sequence[View],
        sizes: Sequence[tuple[int, int]],
        with_disparity: bool = False,  # which the update of a warp needs
    ) -> None:
        self.texels, self.views, self._with_disparity = texels, views, with_disparity
        self._device = texels.points.device
        items = max(len(texels.geometry.faces), len(texels.points))
        self._batches = batched(views, sizes, self._device, items)
        self._kept: list[Observation] = []
        self._room = KEPT_BYTES.get(self._device.type, KEPT_BYTES["cpu"])

    def __iter__(self) -> Iterator[Observation]:
        yield from self._kept
        batches = self._batches[len(self._kept) :]
        for batch, stored in zip(batches, read_ahead(batches, self._device), strict=True):
            observation = Observation(self.texels, batch, stored, self._with_disparity)
            self._room -= observation.bytes
            if self._room >= 0:
                self._kept.append(observation)
            yield observation
