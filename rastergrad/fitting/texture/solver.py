"""The texture as weighted least squares, solved in a few passes from coarse to fine.

With the shape and the cameras fixed, a render is linear in the texture. A pass renders every view
and moves each texel by the weighted mean of the residuals that fall on it. That is the lookup's
transpose under a diagonal preconditioner, written as a gather: texels read the residual where they
project, so none is missed between pixels, and both sides of a UV seam read the same value.

A residual has two bands. All views decide the low one, which evens out light and shine. Near and
frontal views decide the high one, because a mean of views that are slightly off is blurred.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rastergrad import ops
from rastergrad.display.progress import Progress
from rastergrad.files.sizes import size_within
from rastergrad.files.views import View
from rastergrad.fitting import planes
from rastergrad.fitting.normalized_mesh import NormalizedMesh
from rastergrad.fitting.ranks import Ranks
from rastergrad.fitting.texture import corrections, detail
from rastergrad.fitting.texture.corrections import Corrections
from rastergrad.fitting.texture.observations import Observation, Observations
from rastergrad.fitting.texture.smoothness import blurred, smoothed
from rastergrad.fitting.texture.texels import Texels
from rastergrad.fitting.unwrapping.atlas import Atlas


class Stage(NamedTuple):
    reduction: int  # of the photos and the texture
    passes: int
    preference: float  # detail is weighted by this power of a view's pixel density
    cost: int  # of a pass, for the progress bar


# At first all views have one vote, so that a near one cannot outvote the rest on what is there.
STAGES = Stage(4, 9, 0.0, 1), Stage(2, 2, 0.5, 4), Stage(1, 1, 2.0, 16)
# The first texture is patchy with the photos' exposures, and shading would take that up for good.
_PASSES_BEFORE_SHADING = 6
_LOW_BAND_CELLS = 64  # along a photo's longer side
_SMALLEST_PHOTO, _SMALLEST_TEXTURE = 128, 256  # no stage reduces them further
_LARGE_TEXTURE = 4096
# A texel with this much weight is decided half by the photos and half by its surroundings.
_HALF_SEEN = 2e-3
_DAMPING = 0.5
_LEAST_NOISE = 0.01
# A stage's photos show detail that the texture lacks so far, and that is no sign of an occluder.
_NOISE_GROWTH = 1.5


class Solver:
    """`sizes` are those at which the `views`, which are this rank's, serve the last stage."""

    def __init__(
        self,
        geometry: NormalizedMesh,
        atlas: Atlas,
        views: Sequence[View],
        sizes: Sequence[tuple[int, int]],
        ranks: Ranks,
    ) -> None:
        self.geometry, self.atlas, self.ranks = geometry, atlas, ranks
        self.views, self.sizes = views, sizes
        self.corrections = Corrections.none(len(views), geometry.device)
        # sRGB, in which errors count as the eye counts them, and the weight behind each texel.
        self.texture = torch.tensor([[[0.5, 0.5, 0.5, 0.0]]], device=geometry.device)  # [S, S, 4]
        self.seen_share = 0.0  # of the surface
        self._passes = 0
        self._noise = math.inf  # the typical error of a photo

    def solve(self, progress: Progress) -> Observations:
        """Leaves the result in `texture`, and gives the last stage's observations."""
        total, done = len(self.views) * sum(stage.passes * stage.cost for stage in STAGES), 0
        for stage in STAGES:
            observations = self._observe(stage)
            for count in self._run(stage, observations):
                done += count * stage.cost
                progress("Fitting", done, total)
        return observations

    def _observe(self, stage: Stage) -> Observations:
        reduction = stage.reduction
        if stage is STAGES[0] and self.atlas.size > _LARGE_TEXTURE:
            reduction *= 2  # so that its many passes are over photos that stay in memory
        size = max(self.atlas.size // reduction, min(self.atlas.size, _SMALLEST_TEXTURE))
        sizes = [
            size_within(full, max(max(full) // reduction, _SMALLEST_PHOTO)) for full in self.sizes
        ]
        texels = Texels(self.geometry, self.atlas, size)
        return Observations(texels, self.views, sizes, with_disparity=stage is not STAGES[-1])

    def _run(self, stage: Stage, observations: Observations) -> Iterator[int]:
        """The stage's passes. Yields the number of views in each batch that is done."""
        texels = observations.texels
        colors = texels.values(self.texture[..., :3])
        self._noise *= _NOISE_GROWTH
        for passes_left in reversed(range(stage.passes)):
            last = stage is STAGES[-1] and not passes_left
            wiener = detail.WienerFilter(len(colors), colors.device) if last else None
            pyramid, errors = ops.mip_pyramid(self.texture), colors.new_empty(len(self.views))
            sums = colors.new_zeros(len(colors), 2, 4)  # each band's weighted residual, and weight
            for observation in observations:
                batch, seen = observation.batch, observation.projections
                bands, errors[batch.span] = self._compare(observation, pyramid, stage, last)
                shares = seen.read(bands)
                sums.view(-1, 8).index_add_(0, seen.points, shares[:, :8])
                if wiener:
                    wiener.add(seen.points, shares[:, 4:8], shares[:, 8])
                yield len(batch.views)
            self.ranks.add_up(sums)
            step = (sums[..., :3] / (sums[..., 3:] + planes.TINY)).sum(1)
            if wiener:
                step -= wiener.excess(sums[:, 1], self.ranks)
            colors = self._levelled((colors + step).clamp(min=0), errors)
            weight = sums[:, 0, 3:].clone()
            del pyramid, sums, step, wiener
            # After the first pass too, or the starting grey would show in the next renders.
            if not passes_left or not self._passes:
                colors = smoothed(texels, colors, weight / (weight + _HALF_SEEN))
                self.seen_share = float((texels.shares * (weight[:, 0] > 0)).sum())
            if passes_left:
                # Detail that no render shows would otherwise grow with every pass.
                colors = colors.lerp(blurred(texels, colors), _DAMPING)
            self.texture = texels.image(torch.cat([colors, weight], 1))
            self._passes += 1

    def _compare(
        self, observation: Observation, texture: ops.Pyramid, stage: Stage, last: bool
    ) -> tuple[Tensor, Tensor]:
        """Updates the corrections. Gives the residual's weighted bands [8, B, H, W] and size [B].

        In the `last` pass, the photos' grain follows as a ninth plane.
        """
        correction = self.corrections[observation.batch.span]
        warped, weight = observation.photos(correction.warp)
        rendered, photos = observation.render(texture), correction.exposed(warped)
        render = rendered[:3]
        residual = photos - render
        robust, errors = corrections.robust_weights(residual, weight, self._noise)
        weight = weight * robust * corrections.clipping_weights(warped, residual)
        # Corrections keep off the outermost pixels, whose renders reach texels that are not fitted.
        inner = weight * (planes.distance_transform(weight > 0, 3) == 3)
        if self._passes:
            foreign = (1 - weight / (rendered[3] + planes.TINY)).clamp(min=0)
            shade = self._passes >= _PASSES_BEFORE_SHADING
            correction.update_gain(residual, render, inner, foreign, shade=shade)
            photos = correction.exposed(warped)
        grain = []
        if last:
            used = (weight > 0).float()
            photos = detail.sharpened(photos, used)
            grain = [detail.grain(photos, used)]
        residual = photos - render
        cells = corrections.cell_grid(observation.batch.size, _LOW_BAND_CELLS)
        low = planes.local_mean(residual, weight, cells)
        high = residual - low
        if self._passes and observation.disparity is not None:
            correction.update_warp(photos, render, high, inner, observation.disparity)
        preferred = weight * observation.density**stage.preference
        bands = [low * weight, weight[None], high * preferred, preferred[None], *grain]
        return torch.cat(bands), errors

    def _levelled(self, colors: Tensor, errors: Tensor) -> Tensor:
        """Takes the noise from `errors`, and gives `colors` [N, 3] the median photo's exposure."""
        rows = torch.cat([self.corrections.log_gain.flatten(1), errors[None]]).T.tolist()
        medians = torch.tensor(self.ranks.collect(rows)).nanquantile(0.5, 0).nan_to_num()
        self._noise, log_gain = max(float(medians[3]), _LEAST_NOISE), medians[:3].to(colors.device)
        self.corrections.log_gain.sub_(log_gain.view(3, 1, 1, 1))
        return corrections.amplified(colors, log_gain.exp())
