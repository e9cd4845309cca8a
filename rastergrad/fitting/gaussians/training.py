"""The loop of a fit: a photo for each step and rank."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rastergrad import ops
from rastergrad.display.progress import Progress
from rastergrad.fitting.gaussians.photos import Photo
from rastergrad.fitting.gaussians.population import Population
from rastergrad.fitting.ranks import Ranks
from rastergrad.render.gaussians import Gaussians

USUAL_STEPS = 30_000
_SSIM_SHARE = 0.2
_OPACITY_COST = 0.002  # which fades out what no photo needs
_GAIN_RATE = 2e-3
# As shares of a fit: when Gaussians multiply, and how long each degree of harmonics waits.
_GROWS_FROM, _GROWS_UNTIL, _PER_DEGREE = 1 / 60, 1 / 2, 1 / 30
_STEPS_TO_REFINE = 100


def train(
    start: Gaussians,
    radius: float,
    photos: Sequence[Photo],
    steps: int,
    budget: int,
    ranks: Ranks,
    progress: Progress,
) -> Gaussians:
    """`photos` are this rank's."""
    population = Population(start, radius, max(USUAL_STEPS / steps, 1) ** 0.5, ranks)
    device, generator = start.positions.device, torch.Generator().manual_seed(0)
    exposures = Exposures(len(photos), device, ranks)
    # A random background leaves nothing to gain from a Gaussian that matches it.
    backgrounds = torch.rand(steps, 3, generator=generator).to(device)
    interval = min(_STEPS_TO_REFINE, max(steps // 20, 1))
    for step, index in zip(range(steps), _shuffled(len(photos), generator), strict=False):
        photo, gaussians, share = photos[index], population.gaussians(), step / steps
        degree, size = min(int(share / _PER_DEGREE), start.degree), photo.camera.size
        projected, colors = gaussians.seen_by(photo.camera, degree=degree)
        grows = share < _GROWS_UNTIL
        sink = torch.empty_like(projected.centers).requires_grad_() if grows else None
        color, alpha, _ = ops.blend_gaussians(projected, colors, size, absgrad=sink)
        image = torch.addcmul(color * exposures.gain(index), 1 - alpha, backgrounds[step])
        loss = _difference(photo.masked(image), photo.masked(photo.over(backgrounds[step])))
        (loss + _OPACITY_COST * gaussians.opacities.mean()).backward()
        population.step(share)
        exposures.step()
        if sink is not None and sink.grad is not None:
            population.note_gradients(sink.grad[0], projected.visible[0], size)
            if share >= _GROWS_FROM and (step + 1) % interval == 0:
                population.refine(budget)
        progress("Training", step + 1, steps)
    return population.gaussians(detached=True)


def _shuffled(count: int, generator: torch.Generator) -> Iterator[int]:
    while True:
        yield from torch.randperm(count, generator=generator).tolist()


def _difference(image: Tensor, target: Tensor) -> Tensor:
    return (image - target).abs().mean().lerp(1 - ops.ssim(image, target).mean(), _SSIM_SHARE)


class Exposures:
    """A gain for each photo and channel, in sRGB. Over all photos their geometric mean is 1."""

    def __init__(self, count: int, device: torch.device, ranks: Ranks) -> None:
        self.logs, self.ranks = torch.zeros(count, 3, device=device, requires_grad=True), ranks
        self.total = sum(ranks.collect([count]))
        self.optimizer = torch.optim.Adam([self.logs], _GAIN_RATE, fused=True)

    def gain(self, photo: int) -> Tensor:
        return self.logs[photo].exp()

    @torch.no_grad()
    def step(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.ranks.add_up(sums := self.logs.sum(0))
        self.logs.sub_(sums, alpha=1 / self.total)
