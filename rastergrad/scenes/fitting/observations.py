"""A photo made ready for comparison with the texture, and a stream of such photos."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rastergrad import ops
from rastergrad.scenes.files.sizes import scaled_size
from rastergrad.scenes.files.views import View, resample
from rastergrad.scenes.fitting import planes
from rastergrad.scenes.fitting.atlas import Atlas
from rastergrad.scenes.fitting.corrections import cell_grid
from rastergrad.scenes.fitting.sight import Shape, Sight, usable
from rastergrad.scenes.fitting.streaming import read_ahead
from rastergrad.scenes.fitting.texels import Texels

# Sharper than a viewer's lookup: the fit would undo any blur of its own by ringing.
_SAMPLER, _BIAS = ops.Sampler(wrap_u="border", wrap_v="border", anisotropy=2), -1.0
# Observations are kept from pass to pass up to this many bytes. The rest are made anew.
KEPT_BYTES = {"cpu": 768 << 20, "cuda": 4 << 30}
# Background is looked for within this share of a photo's longer side from the outline.
_RIM, _RIM_CELLS, _CLEAR_DIFFERENCE = 0.02, 24, 0.2
# And only at cosines below this. Elsewhere, dropping the sky would let any one stray photo decide.
_GRAZING = 0.5
_COSINE_POWER = 0.25


class Observation:
    """`stored` [4, H, W] is the view's `planes`."""

    def __init__(
        self, shape: Shape, atlas: Atlas, texels: Texels, view: View, stored: Tensor
    ) -> None:
        self.size = size = stored.shape[1], stored.shape[2]
        self._grid = view.grid(size, shape.device)
        self._stored = torch.cat([stored[:3], usable(stored[3])[None]])
        undistorted = resample(self._stored, self._grid, padding="zeros")
        sight = Sight(shape, shape.frame(view.camera, size), undistorted[3], derivatives=True)
        self._uv, self._slopes = ops.interpolate_with_derivatives(
            atlas.uv, atlas.faces, sight.fragments
        )
        # Which texels the photo shows, [K], and where, [K, 2].
        index, self.places = sight.locate(texels.points, texels.faces)
        self.texels = index.int()
        # Smoothed, so that the facets of a rough mesh do not show in the blend.
        facets = torch.stack([sight.cosine.abs(), sight.density])
        cosine, density = planes.local_mean(facets, sight.trust, scaled_size(size, 1 / 4))
        self.density = density / texels.size  # [H, W], of the order of 1
        background = _shows_background(undistorted[:3], sight.covered) & (cosine < _GRAZING)
        self.weight = sight.trust * cosine**_COSINE_POWER * ~background  # [H, W]
        self.nearness = _relative_nearness(sight)

    @property
    def bytes(self) -> int:
        return sum(value.nbytes for value in vars(self).values() if isinstance(value, Tensor))

    def photo(self, warp: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """sRGB [3, H, W] and its weights [H, W], undistorted and moved by `warp` [2, h, w]."""
        grid = self._grid
        if warp is not None:
            grid = grid + planes.stretch(warp, self.size).permute(1, 2, 0)
        moved = resample(self._stored, grid, "bicubic")
        return moved[:3], self.weight * (moved[3] > 0.5)

    def render(self, texture: ops.Pyramid) -> Tensor:  # [C, H, W]
        image = ops.sample_texture(
            texture,
            self._uv,
            self._slopes,
            sampler=_SAMPLER,
            bias=_BIAS,
            mask=self.weight[None] > 0,
        )
        return image[0].permute(2, 0, 1).contiguous()


def _shows_background(photo: Tensor, covered: Tensor) -> Tensor:  # [H, W] bool
    """Pixels just inside the outline that look like what is outside it, and unlike the object.

    Where the mesh is too large and no other photo sees it, nothing else would keep the sky off it.
    """
    size = covered.shape[0], covered.shape[1]
    rim, cells = max(round(_RIM * max(size)), 3), cell_grid(size, _RIM_CELLS)
    inner = (
        planes.distance_inside(F.pad(covered, (rim,) * 4, value=True), rim)[rim:-rim, rim:-rim]
        == rim
    )
    to_outside, to_inside = (
        (photo - planes.local_mean(photo, part.float(), cells)).square().sum(0)
        for part in (~covered, inner)
    )
    has_inside = planes.local_mean(torch.ones_like(photo[:1]), inner.float(), cells)[0] > 0.99
    suspect = covered & ~inner & has_inside & (to_inside > 4 * to_outside + _CLEAR_DIFFERENCE**2)
    return planes.blur(planes.blur(suspect[None].float()))[0] > 0  # and the mixed pixels beside


def _relative_nearness(sight: Sight) -> Tensor:
    """Inverse depth over its mean, less 1, on the grid of the warp."""
    sums = torch.stack([(sight.trust / sight.pixel_width).nan_to_num(0, 0, 0), sight.trust])
    sums = planes.blur(planes.shrink(sums, cell_grid(sight.camera.size)))
    near, share = sums / (sums.sum((1, 2), keepdim=True) + planes.TINY)
    return torch.div(near - share, share + planes.TINY)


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
