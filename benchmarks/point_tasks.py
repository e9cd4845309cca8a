"""The benchmark's tasks on point clouds."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.contest import Contest, Step, assert_alike, installed, random_like
from benchmarks.workloads import PointCase, point_case
from rastergrad import ops

renderer, structures = installed("pytorch3d.renderer"), installed("pytorch3d.structures")
# PyTorch3D's `bin_size` and `max_points_per_bin`, where other values beat its defaults.
TUNED_BINS = {"small": (32, 4000), "large": (64, 40000)}


def _clip(case: PointCase) -> Tensor:
    """PyTorch3D's x and y point the other way."""
    return F.pad(case.ndc * case.ndc.new_tensor([-1, -1, 1]), (0, 1), value=1.0)


def _pixels(case: PointCase) -> float:
    """Per unit of NDC."""
    return min(case.size) / 2


def _our_fragments(case: PointCase, clip: Tensor) -> ops.PointFragments:
    radius = case.radius * _pixels(case)
    return ops.rasterize_points(clip, radius, case.size, case.k, near=0.0, far=math.inf)


def _their_fragments(case: PointCase, clouds: Any, workload: str) -> Sequence[Tensor]:
    bins = TUNED_BINS.get(workload, ()) if case.ndc.is_cuda else ()
    return renderer.rasterize_points(clouds, case.size, case.radius, case.k, *bins)


def _peers(step: Step) -> dict[str, Step]:
    return {"pytorch3d": step} if renderer else {}


def points_rasterize(workload: str, device: str) -> Contest:
    case = point_case(workload, device)
    clip, clouds = _clip(case), structures.Pointclouds(case.ndc) if structures else None

    def check(peer: str, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
        filled = theirs[0] >= 0
        same = ours[0] == (theirs[0] % clip.shape[1]).where(filled, -1)
        assert same.float().mean() > 0.999, "points differ"
        assert_alike(ours[1][same & filled], theirs[1][same & filled], 1e-5)
        assert_alike(ours[2][same & filled] / _pixels(case) ** 2, theirs[2][same & filled], 1e-3)

    peers = _peers(lambda: _their_fragments(case, clouds, workload))
    return Contest(lambda: _our_fragments(case, clip), peers, check)


def _check_step(peer: str, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
    """The image and the features' gradient. The peer has a copy of the features for each view."""
    assert_alike(ours[0], theirs[0].permute(0, 2, 3, 1), 1e-2)
    assert_alike(ours[1], theirs[1].T.unflatten(0, (-1, len(ours[1]))).sum(0), 1e-2)


def _packed_features(case: PointCase) -> Tensor:  # [C, B·P]
    return case.features.detach().repeat(len(case.ndc), 1).T.contiguous().requires_grad_()


def _upstream(case: PointCase, device: str) -> tuple[Tensor, Tensor]:
    """With channels last, and first."""
    upstream = random_like(len(case.ndc), *case.size, case.features.shape[1], device=device)
    return upstream, upstream.permute(0, 3, 1, 2).contiguous()


def alpha_composite(workload: str, device: str) -> Contest:
    case = point_case(workload, device)
    point, _, distance = _our_fragments(case, _clip(case))
    alphas = (1 - distance / (case.radius * _pixels(case)) ** 2).requires_grad_()
    features, (upstream, planar_upstream) = case.features.requires_grad_(), _upstream(case, device)

    def ours() -> Sequence[Tensor]:
        image = ops.composite(features, point, alphas)
        return image, *torch.autograd.grad(image, (features, alphas), upstream)

    first = torch.arange(len(point), device=device)[:, None, None, None] * len(features)
    packed_point = (point + first).where(point >= 0, -1).permute(0, 3, 1, 2).contiguous()
    planar_alphas = alphas.detach().permute(0, 3, 1, 2).contiguous().requires_grad_()
    packed = _packed_features(case)

    def theirs() -> Sequence[Tensor]:
        image = renderer.compositing.alpha_composite(packed_point, planar_alphas, packed)
        return image, *torch.autograd.grad(image, (packed, planar_alphas), planar_upstream)

    def check(peer: str, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
        _check_step(peer, ours, theirs)
        assert_alike(ours[2], theirs[2].permute(0, 2, 3, 1), 1e-2)

    return Contest(ours, _peers(theirs), check)


def points_step(workload: str, device: str) -> Contest:
    case = point_case(workload, device)
    clip, features = _clip(case).requires_grad_(), case.features.requires_grad_()
    radius, (upstream, planar_upstream) = case.radius * _pixels(case), _upstream(case, device)

    def ours() -> Sequence[Tensor]:
        image = ops.splat_points(
            clip, radius, case.size, features, k=case.k, near=0.0, far=math.inf
        ).color
        return image, *torch.autograd.grad(image, (features, clip), upstream)

    ndc, packed = case.ndc.requires_grad_(), _packed_features(case)

    def theirs() -> Sequence[Tensor]:
        point, _, distance = _their_fragments(case, structures.Pointclouds(ndc), workload)
        alphas = 1 - distance.permute(0, 3, 1, 2) / case.radius**2
        image = renderer.compositing.alpha_composite(
            point.long().permute(0, 3, 1, 2), alphas, packed
        )
        return image, *torch.autograd.grad(image, (packed, ndc), planar_upstream)

    def check(peer: str, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
        _check_step(peer, ours, theirs)
        assert_alike(-ours[2][..., :2], theirs[2][..., :2], 2e-2)

    return Contest(ours, _peers(theirs), check)


TASKS = {task.__name__: task for task in (points_rasterize, alpha_composite, points_step)}
