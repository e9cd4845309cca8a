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
from rastergrad.fitting import corrections, detail, planes
from rastergrad.fitting.atlas import Atlas
from rastergrad.fitting.corrections import Corrections
from rastergrad.fitting.observations import Observation, Observations
from rastergrad.fitting.ranks import Ranks
from rastergrad.fitting.sight import Shape
from rastergrad.fitting.smoothness import blurred, smoothed
from rastergrad.fitting.texels import Texels


class Stage(NamedTuple):
    reduction: int  # of the photos and the texture
    passes: int
    preference: float  # detail is weighted by this power of a view's pixel density


# At first all views have one vote, so that a near one cannot outvote the rest on what is there.
STAGES = Stage(4, 9, 0.0), Stage(2, 2, 0.5), Stage(1, 1, 2.0)
# The first texture is patchy with the photos' exposures, and shading would take that up for good.
_PASSES_BEFORE_SHADING = 6
_LOW_BAND_CELLS = 64  # along a photo's longer side
_SMALLEST_PHOTO, _SMALLEST_TEXTURE = 128, 256  # no stage reduces them further
_LARGE_TEXTURE = 4096
# A texel with this much weight is decided half by the photos and half by its surroundings.
_HALF_SEEN = 2e-3
_DAMPING = 0.5
_LEAST_NOISE = 0.01
# A stage's photos show detail that the texture lacks so far, and that is no sign of an intruder.
_NOISE_GROWTH = 1.5


class Solver:
    """`sizes` are those at which the `views`, which are this rank's, serve the last stage."""

    def __init__(
        self,
        shape: Shape,
        atlas: Atlas,
        views: Sequence[View],
        sizes: Sequence[tuple[int, int]],
        ranks: Ranks,
    ) -> None:
        self.shape, self.atlas, self.ranks = shape, atlas, ranks
        self.views, self.sizes = views, sizes
        self.corrections = Corrections.none(len(views), shape.device)
        # sRGB, in which errors count as the eye counts them, and the weight behind each texel.
        self.texture = torch.tensor([[[0.5, 0.5, 0.5, 0.0]]], device=shape.device)  # [S, S, 4]
        self.seen_share = 0.0  # of the surface
        self._passes = 0
        self._noise = math.inf  # the typical error of a photo

    def solve(self, progress: Progress) -> Observations:
        """Leaves the result in `texture`, and gives the last stage's observations."""
        costs = [(STAGES[0].reduction // stage.reduction) ** 2 for stage in STAGES]
        total = len(self.views) * sum(
            s.passes * cost for s, cost in zip(STAGES, costs, strict=True)
        )
        done = 0
        for stage, cost in zip(STAGES, costs, strict=True):
            observations = self._observe(stage)
            for count in self._run(stage, observations):
                done += count * cost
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
        texels = Texels(self.shape, self.atlas, size)
        return Observations(self.shape, self.atlas, texels, self.views, sizes)

    def _run(self, stage: Stage, observations: Observations) -> Iterator[int]:
        """The stage's passes. Yields the number of views in each batch that is done."""
        texels = observations.texels
        colors = texels.values(self.texture[..., :3])
        self._noise *= _NOISE_GROWTH
        for passes_left in reversed(range(stage.passes)):
            last = stage is STAGES[-1] and not passes_left
            consensus = detail.Consensus(len(colors), colors.device) if last else None
            pyramid, errors = ops.mip_pyramid(self.texture), colors.new_empty(len(self.views))
            sums = colors.new_zeros(len(colors), 2, 4)  # each band's weighted residual, and weight
            for observation in observations:
                batch, seen = observation.batch, observation.spots
                bands, errors[batch.span] = self._compare(observation, pyramid, stage, last)
                shares = seen.read(bands)
                sums.view(-1, 8).index_add_(0, seen.points, shares[:, :8])
                if consensus:
                    consensus.add(seen.points, shares[:, 4:8], shares[:, 8])
                yield len(batch.views)
            self.ranks.add_up(sums)
            step = (sums[..., :3] / (sums[..., 3:] + planes.TINY)).sum(1)
            if consensus:
                step -= consensus.excess(sums[:, 1], self.ranks)
            colors = self._levelled((colors + step).clamp(min=0), errors)
            weight = sums[:, 0, 3:].clone()
            del pyramid, sums, step, consensus
            # After the first pass too, or the starting grey would show in the next renders.
            if not passes_left or not self._passes:
                colors = smoothed(texels, colors, weight / (weight + _HALF_SEEN))
                self.seen_share = float(
                    (texels.areas * (weight[:, 0] > 0)).sum() / texels.areas.sum()
                )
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
        trusted, errors = corrections.inliers(residual, weight, self._noise)
        weight = weight * trusted * corrections.unclipped(warped, residual)
        # Corrections keep off the outermost pixels, whose renders reach texels that are not fitted.
        inner = weight * (planes.distance_inside(weight > 0, 3) == 3)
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
        if self._passes and not last:
            correction.update_warp(photos, render, high, inner, observation.nearness)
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
