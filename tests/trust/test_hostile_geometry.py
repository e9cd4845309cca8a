"""Degenerate, huge, empty and non-finite geometry, from fixed seeds."""

from math import inf, nan

import pytest
import torch
from trust import calls

POSITIONS = "clip", "vertices", "discs", "positions"
LOOKUPS = "places", "slopes", "bias", "directions", "turns"
NOT_DRAWN = [nan, inf, -inf, 1e20, -1e30, 3e38, -3e38]
EXTREME = [0.0, -0.0, 1.0, -1.0, 1e-12, -1e-20, 1e-30, 1e-44, 1e6, -1e9, 1e12]
# Of the 36 vertices or points, and the 12 rows of lookups.
SPOILT_ROWS, SPOILT_LOOKUPS = 18, 6

# A transform passes on what is not finite.
DRAWING = [call for call in calls.taking(*POSITIONS) if call is not calls.transform_points]


@pytest.fixture
def seeds(device, request):
    """The interpreter is slow, and each seed already holds dozens of cases."""
    interpreted = device == "cpu" and request.node.callspec.params["device"] == "kernels"
    return range(1 if interpreted else 8)


def spoil(rows, values):
    """Puts some of the `values` in each of the `rows` [N, C], and in all places of a few."""
    hit = torch.rand(rows.shape) < torch.rand(len(rows), 1)
    hit[torch.arange(len(rows)), torch.randint(rows.shape[1], (len(rows),))] = True
    rows[hit] = torch.tensor(values)[torch.randint(len(values), (int(hit.sum()),))]


def rows_of(tensor):
    """A row for each vertex or point."""
    return tensor.view(36, -1)


def assert_finite(grads):
    assert [name for name, grad in grads.items() if not grad.isfinite().all()] == []


@pytest.mark.parametrize("call", DRAWING)
def test_what_is_not_drawn_changes_nothing(call, device, seeds):
    """Not even the gradients of the vertices that its faces share with others."""
    for seed in seeds:
        torch.manual_seed(seed)
        tensors = calls.sample_tensors(12)
        tensors["faces"][:6, 1:] = torch.randint(SPOILT_ROWS, 36, (6, 2))
        for name in POSITIONS:
            spoil(rows_of(tensors[name])[:SPOILT_ROWS], NOT_DRAWN)
        outputs, grads = calls.step(call, calls.arguments(call, device, tensors))
        assert not any(output.isnan().any() for output in outputs)
        for name in grads.keys() & POSITIONS:
            grads[name] = rows_of(grads[name])[SPOILT_ROWS:]
        assert_finite(grads)


@pytest.mark.parametrize("call", DRAWING)
def test_degenerate_and_extreme_geometry_harms_only_itself(call, device, seeds):
    for seed in seeds:
        torch.manual_seed(seed)
        tensors = calls.sample_tensors(12)
        for name in *POSITIONS, "radii", "opacities":
            rows = rows_of(tensors[name])
            spoil(rows[:SPOILT_ROWS:2], EXTREME)
            rows[1], rows[3:6] = rows[2], rows[5].clone()  # a line, and a point
        spoil(rows_of(tensors["radii"])[1:6:2], NOT_DRAWN)
        outputs, grads = calls.step(call, calls.arguments(call, device, tensors))
        assert not any(output.isnan().any() for output in outputs)
        for name in grads.keys() & {*POSITIONS, "radii", "opacities"}:
            grads[name] = rows_of(grads[name])[SPOILT_ROWS:]
        assert_finite(grads)


@pytest.mark.parametrize("call", calls.taking(*LOOKUPS))
def test_a_bad_lookup_harms_only_its_pixel(call, device, seeds):
    for seed in seeds:
        torch.manual_seed(seed)
        tensors = calls.sample_tensors(12)
        for name in LOOKUPS:
            rows = tensors[name][0, :SPOILT_LOOKUPS].view(3 * SPOILT_LOOKUPS, -1)
            spoil(rows[int(torch.randint(2, ())) :: 2], NOT_DRAWN + EXTREME)
        outputs, grads = calls.step(call, calls.arguments(call, device, tensors))
        assert all(output.isfinite().all() for output in outputs)
        assert_finite({n: g[:, SPOILT_LOOKUPS:] if n in LOOKUPS else g for n, g in grads.items()})


@pytest.mark.parametrize("call", calls.CALLS)
def test_nothing_at_all(call, device):
    outputs, grads = calls.step(call, calls.arguments(call, device, calls.sample_tensors(0)))
    assert not any(output.isnan().any() for output in outputs)
    assert_finite(grads)


def test_a_point_too_faint_to_see_has_a_depth_and_finite_gradients(device):
    tensors = calls.sample_tensors()
    tensors["opacities"][:] = 1e-37
    call = calls.point_renderer
    (_, alpha, depth), grads = calls.step(call, calls.arguments(call, device, tensors))
    assert depth[alpha[..., 0] > 0].min() > 1.9
    assert_finite(grads)
