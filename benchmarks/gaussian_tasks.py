"""The benchmark's tasks on Gaussians: a render, and the gradients of all five fields."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.contest import Contest, assert_alike, installed, random_like
from benchmarks.gaussian_workloads import GaussianCase, gaussian_case
from rastergrad import ops
from rastergrad.compat import gsplat as drop_in

gsplat = installed("gsplat")

Render = Callable[[GaussianCase], Tensor]


def _with_ops(case: GaussianCase) -> Render:
    focal = case.intrinsics.diagonal(dim1=1, dim2=2)[:, :2].contiguous()
    cameras = case.viewmats, focal, case.intrinsics[:, :2, 2].contiguous()
    eyes = case.viewmats.inverse()[:, :3, 3].contiguous()

    def render(case: GaussianCase) -> Tensor:
        shapes, colors = (case.quats, case.scales), case.colors
        projected = ops.project_gaussians(case.means, shapes, case.opacities, *cameras, case.size)
        if colors.dim() == 3:
            colors = ops.harmonic_colors(colors, case.means, eyes, visible=projected.visible)
        return ops.blend_gaussians(projected, colors, case.size).color

    return render


def _with_rasterization(library: Any) -> Render:
    def render(case: GaussianCase) -> Tensor:
        (height, width), degree = case.size, 3 if case.colors.dim() == 3 else None
        return library.rasterization(*case[:7], width, height, sh_degree=degree, packed=False)[0]

    return render


def _contest(case: GaussianCase, ours: Render, device: str) -> Contest:
    fields = [field.requires_grad_() for field in case[:5]]
    upstream = random_like(len(case.viewmats), *case.size, case.colors.shape[-1], device=device)

    def step(render: Render) -> Sequence[Tensor]:
        image = render(case)
        return image, *torch.autograd.grad(image, fields, upstream)

    def check(name: str, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
        assert_alike(ours[0], theirs[0], 1e-3)
        assert_alike(ours[-1], theirs[-1], 1e-2)

    peers = {"gsplat": lambda: step(_with_rasterization(gsplat))} if gsplat else {}
    return Contest(lambda: step(ours), peers, check)


def gaussian_step(workload: str, device: str) -> Contest:
    case = gaussian_case(workload, device)
    return _contest(case, _with_ops(case), device)


def gaussian_dropin_step(workload: str, device: str) -> Contest:
    return _contest(gaussian_case(workload, device), _with_rasterization(drop_in), device)


TASKS = {task.__name__: task for task in (gaussian_step, gaussian_dropin_step)}
