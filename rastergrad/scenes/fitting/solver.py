"""The texture as weighted least squares, solved in a few passes from coarse to fine.

With the shape and the cameras fixed, a render is linear in the texture. A pass renders every view
and moves each texel by the weighted mean of the residuals that fall on it. That is the lookup's
transpose under a diagonal preconditioner, written as a gather: texels read the residual where they
project, so none is missed between pixels, and both sides of a UV seam read the same value.

A residual has two bands. All views decide the low one, which evens out light and shine. Near and
frontal views decide the high one, because a mean of views that are slightly off is blurred.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rastergrad import ops
from rastergrad.scenes.files.views import View, resample
from rastergrad.scenes.fitting import corrections, planes
from rastergrad.scenes.fitting.atlas import Atlas
from rastergrad.scenes.fitting.corrections import Correction
from rastergrad.scenes.fitting.observations import Observation, Observations
from rastergrad.scenes.fitting.sight import Shape
from rastergrad.scenes.fitting.smoothness import smoothed
from rastergrad.scenes.fitting.streaming import Progress, Ranks
from rastergrad.scenes.fitting.texels import Texels


class Stage(NamedTuple):
    reduction: int  # of the photos and the texture
    passes: int
    preference: float  # detail is weighted by this power of a view's pixel density


STAGES = Stage(4, 6, 1.0), Stage(2, 3, 3.0), Stage(1, 3, 4.0)
DETAIL_STEP = 1.0
LOW_CELLS = 32
_SMALLEST_PHOTO, _SMALLEST_TEXTURE = 128, 256  # no stage reduces them further
# A texel with this much weight is decided half by the photos and half by its surroundings.
HALF_SEEN = 2e-3
_LEAST_NOISE = 0.01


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
        self.shape, self.atlas, self.views, self.sizes, self.ranks = (
            shape,
            atlas,
            views,
            sizes,
            ranks,
        )
        self.corrections = [Correction.none(size, shape.device) for size in sizes]
        # sRGB, in which errors count as the eye counts them, and the weight behind each texel.
        self.texture = torch.tensor([[[0.5, 0.5, 0.5, 0.0]]], device=shape.device)  # [S, S, 4]
        self.noise: float | None = None  # the typical error of a photo; unknown at first
        self.seen_share = 0.0  # of the surface

    def solve(self, progress: Progress) -> Observations:
        """Leaves the result in `texture`, and gives the last stage's observations."""
        done, total = 0, len(self.views) * sum(s.passes * 16 // s.reduction**2 + 1 for s in STAGES)
        for stage in STAGES:
            size = max(self.atlas.size // stage.reduction, min(self.atlas.size, _SMALLEST_TEXTURE))
            texels = Texels(self.shape, self.atlas, size)
            sizes = [
                planes.size_within(full, max(max(full) // stage.reduction, _SMALLEST_PHOTO))
                for full in self.sizes
            ]
            observations = Observations(self.shape, self.atlas, texels, self.views, sizes)
            colors = texels.values(self.texture[..., :3])
            for index in range(stage.passes):
                pyramid, errors = ops.mip_pyramid(self.texture), []
                sums = colors.new_zeros(
                    len(colors), 2, 4
                )  # each band's weighted residual, and weight
                for observation, correction in zip(observations, self.corrections, strict=True):
                    bands, error = self._compare(observation, correction, pyramid, stage, size)
                    shares = resample(bands, observation.places).T
                    sums.view(-1, 8).index_add_(0, observation.texels, shares.contiguous())
                    errors.append(error)
                    done += 16 // stage.reduction**2 + (index == 0)
                    progress("Fitting", done, total)
                del pyramid
                self.ranks.add_up(sums)
                low, high = (sums[..., :3] / (sums[..., 3:] + planes.TINY)).unbind(1)
                colors = self._levelled((colors + low + DETAIL_STEP * high).clamp(min=0), errors)
                weight = sums[:, 0, 3]
                if index == stage.passes - 1:
                    colors = smoothed(texels, colors, weight / (weight + HALF_SEEN))
                    self.seen_share = float(
                        texels.areas[weight > HALF_SEEN].sum() / texels.areas.sum()
                    )
                self.texture = texels.image(torch.cat([colors, weight[:, None]], 1))
        return observations

    def _compare(
        self,
        observation: Observation,
        correction: Correction,
        texture: ops.Pyramid,
        stage: Stage,
        size: int,
    ) -> tuple[Tensor, Tensor]:
        """Updates the correction. Gives the residual's weighted bands [8, H, W], and its size."""
        rendered, warped = observation.render(texture), observation.photo(correction.warp)
        render, weight = rendered[:3], observation.weight

        def exposed() -> Tensor:
            return corrections.amplified(warped, -correction.log_gain[:, None, None])

        photo = exposed()
        trusted, error = corrections.inliers(photo - render, weight, self.noise or 1e3)
        weight = weight * trusted
        if self.noise is not None:
            foreign = (1 - weight / (rendered[3] + planes.TINY)).clamp(min=0)
            correction.update_gain(photo, render, weight, foreign)
            photo = exposed()
        residual = photo - render
        low = planes.local_mean(
            residual, weight, corrections.cell_grid(observation.size, LOW_CELLS)
        )
        high = residual - low
        if self.noise is not None:
            correction.update_warp(photo, render, high, weight)
        detail = weight * (observation.density / size) ** stage.preference
        return torch.cat([low * weight, weight[None], high * detail, detail[None]]), error

    def _levelled(self, colors: Tensor, errors: list[Tensor]) -> Tensor:
        """Takes the noise from `errors`, and gives `colors` [N, 3] the median photo's exposure."""
        rows = [
            torch.cat([c.log_gain, e[None]]) for c, e in zip(self.corrections, errors, strict=True)
        ]
        everyone = self.ranks.collect(torch.stack(rows).tolist() if rows else [])
        medians = torch.tensor(everyone).nanquantile(0.5, 0).nan_to_num()
        self.noise, log_gain = max(float(medians[3]), _LEAST_NOISE), medians[:3].to(colors.device)
        for correction in self.corrections:
            correction.log_gain = correction.log_gain - log_gain
        return corrections.amplified(colors, log_gain)
