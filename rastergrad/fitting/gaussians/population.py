"""The Gaussians under training: their optimiser, and how they multiply and die out."""

import math

import torch
from torch import Tensor

from rastergrad import ops
from rastergrad.fitting.ranks import Ranks
from rastergrad.render.gaussians import Gaussians

# Those of Kerbl et al. (2023). The positions' is for a scene of radius 1, and falls as a fit goes.
_RATES = {
    "positions": 1.6e-4,
    "rotations": 1e-3,
    "log_scales": 5e-3,
    "opacity_logits": 5e-2,
    "constants": 2.5e-3,
    "higher": 2.5e-3 / 20,
}
_LAST_RATE = 0.01  # of the first
# A Gaussian multiplies if its mean absolute gradient passes this, on an image from -1 to 1.
_GROWS_AT = 6e-4
_SPLITS_AT = 0.01  # of the scene's radius; smaller ones are copied
_SHRINKS_BY = 1.6
_FAINTEST = 0.005


class Population:
    """Every rank holds the same one. A short fit takes steps of `haste` times the usual size."""

    def __init__(self, start: Gaussians, radius: float, haste: float, ranks: Ranks) -> None:
        self.radius, self.ranks = radius, ranks
        fields: dict[str, Tensor] = dict(start.named_parameters())
        harmonics = fields.pop("harmonics")
        fields |= {"constants": harmonics[:, :1], "higher": harmonics[:, 1:]}
        self.fields = {n: fields[n].detach().contiguous().requires_grad_() for n in _RATES}
        rates = {name: rate * haste for name, rate in _RATES.items()}
        rates["opacity_logits"] = _RATES["opacity_logits"]
        groups = [{"params": [self.fields[name]], "lr": rate} for name, rate in rates.items()]
        self.first_rate = rates["positions"] * radius
        self.optimizer = torch.optim.Adam(groups, eps=1e-15, fused=True)
        self.generator = torch.Generator(harmonics.device).manual_seed(0)
        self._forget_gradients()

    def gaussians(self, *, detached: bool = False) -> Gaussians:
        fields = [field.detach() if detached else field for field in self.fields.values()]
        positions, rotations, log_scales, opacity_logits, constants, higher = fields
        harmonics = torch.cat([constants, higher], 1)
        return Gaussians(positions, rotations, log_scales, opacity_logits, harmonics)

    def step(self, share_done: float) -> None:
        for field in self.fields.values():
            assert field.grad is not None
            self.ranks.add_up(field.grad)
        self.optimizer.param_groups[0]["lr"] = self.first_rate * _LAST_RATE**share_done
        self.optimizer.step()
        self.optimizer.zero_grad()

    def note_gradients(self, absgrad: Tensor, visible: Tensor, size: tuple[int, int]) -> None:
        """For one view: `absgrad` [N, 2] in pixels, and `visible` [N]."""
        height, width = size
        self.pull += torch.hypot(absgrad[:, 0] * (width / 2), absgrad[:, 1] * (height / 2))
        self.sightings += visible

    @torch.no_grad()
    def refine(self, budget: int) -> None:
        """Drops the faint ones, and doubles those that the photos pull at most."""
        self.ranks.add_up(self.pull)
        self.ranks.add_up(self.sightings)
        pull = self.pull / self.sightings.clamp(min=1)
        alive = self.fields["opacity_logits"].sigmoid() > _FAINTEST
        alive &= self.fields["log_scales"].amax(1) < math.log(self.radius)
        wanted = int((alive & (pull > _GROWS_AT)).sum())
        room = max(budget - int(alive.sum()), 0)
        parents = pull.where(alive, -1.0).argsort(descending=True, stable=True)[: min(wanted, room)]
        is_large = self.fields["log_scales"][parents].amax(1) > math.log(_SPLITS_AT * self.radius)
        split, copied = parents[is_large], parents[~is_large]
        kept = alive.index_fill(0, split, False).nonzero()[:, 0]
        self._select(torch.cat([kept, copied, split, split]), len(kept))
        self._scatter_and_shrink(slice(len(kept) + len(copied), None))
        self._forget_gradients()

    def _select(self, rows: Tensor, old: int) -> None:
        """All but the first `old` of the `rows` start without momentum."""
        for group, (name, field) in zip(
            self.optimizer.param_groups, self.fields.items(), strict=True
        ):
            state = self.optimizer.state.pop(field)
            for moment in "exp_avg", "exp_avg_sq":
                state[moment] = state[moment][rows]
                state[moment][old:] = 0
            self.fields[name] = group["params"][0] = field[rows].requires_grad_()
            self.optimizer.state[self.fields[name]] = state

    def _scatter_and_shrink(self, rows: slice) -> None:
        """Each moves to a sample of itself."""
        positions, rotations, log_scales, *_ = (field[rows] for field in self.fields.values())
        if len(positions):
            noise = torch.empty_like(positions).normal_(generator=self.generator)
            own, one = torch.arange(len(noise), device=noise.device), torch.ones_like(noise[:, 0])
            positions[:] = ops.place_points(
                noise * log_scales.exp(), rotations, positions, one, own
            )
            log_scales -= math.log(_SHRINKS_BY)

    def _forget_gradients(self) -> None:
        self.pull = torch.zeros_like(self.fields["opacity_logits"])
        self.sightings = torch.zeros_like(self.pull)
