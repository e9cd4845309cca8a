import math
import subprocess
import sys

import pytest
import torch
from harness import assert_all_close, outputs_and_gradients

from rastergrad import ops

MODES = ["alpha", "sum", "normalized"]


def slot_by_slot(features, point, alphas, mode):
    features = features.double().expand(len(point), -1, -1)
    view, color, transmittance = torch.arange(len(point))[:, None, None], 0, 1
    alphas = alphas.where(point >= 0, 0.0)[..., None]
    for slot in range(point.shape[3]):
        color = (
            color
            + transmittance * alphas[..., slot, :] * features[view, point[..., slot].clamp(min=0)]
        )
        transmittance = transmittance * (1 - alphas[..., slot, :]) if mode == "alpha" else 1
    return color / alphas.sum(3).clamp(min=1e-4) if mode == "normalized" else color


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("features", "k"), [((9, 3), 11), ((2, 9, 1), 1), ((1, 9, 70), 4)])
def test_equals_a_loop_over_slots(device, mode, features, k):
    point = torch.randint(-3, 9, (2, 3, 5, k))
    point[..., 9:], point[:, 0, 0] = -1, -1
    alphas = 1.4 * torch.rand(point.shape) - 0.2 if mode == "alpha" else torch.rand(point.shape)
    alphas = alphas.clamp(0, 1).where(point >= 0, math.nan)
    alphas[:, 1, 1] *= 1e-6  # below the least total
    inputs = [torch.rand(features), alphas]
    found = outputs_and_gradients(
        lambda f, a: ops.composite(f, point.to(device), a, mode), inputs, device
    )
    expected = outputs_and_gradients(lambda f, a: slot_by_slot(f, point, a, mode), inputs)
    assert_all_close(found, expected, 1e-5)


def test_opaque_layer(device):
    features = torch.tensor([[0.2], [0.8]], device=device, requires_grad=True)
    alphas = torch.tensor([[[[1.0, 0.5]]]], device=device, requires_grad=True)
    color = ops.composite(features, torch.tensor([[[[0, 1]]]], device=device), alphas)
    color.backward()
    assert color.item() == pytest.approx(0.2)
    assert alphas.grad.flatten().tolist() == pytest.approx([-0.2, 0.0])
    assert features.grad.flatten().tolist() == [1.0, 0.0]


@pytest.mark.parametrize("mode", MODES)
def test_gradcheck(mode):
    point = torch.randint(-1, 4, (1, 2, 3, 4))
    inputs = [torch.rand(*shape).double().requires_grad_() for shape in ((4, 2), point.shape)]
    assert torch.autograd.gradcheck(lambda f, a: ops.composite(f, point, a, mode), inputs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_features_accumulate_in_float32(device, dtype):
    point, alphas = torch.randint(5, (1, 2, 2, 20)).to(device), torch.rand(1, 2, 2, 20).to(device)
    features = torch.rand(5, 4).to(device, dtype).requires_grad_()
    color = ops.composite(features, point, alphas, "sum")
    torch.testing.assert_close(color, ops.composite(features.float(), point, alphas, "sum"))
    assert torch.autograd.grad(color.sum(), features)[0].dtype == dtype


@pytest.mark.parametrize("k", [0, 2])
def test_nothing_to_draw(device, k):
    point = torch.full((1, 2, 3, k), -1, device=device)
    inputs = [torch.rand(0, 3), torch.rand(point.shape)]
    results = outputs_and_gradients(lambda f, a: ops.composite(f, point, a), inputs, device)
    assert results[0].shape == (1, 2, 3, 3)
    assert not any(result.any() for result in results)


def test_a_point_past_the_end_trips_an_assertion_on_the_device(cuda):
    program = (
        "import torch, rastergrad; alphas = torch.rand(1, 2, 2, 2).cuda();"
        "rastergrad.ops.composite(torch.rand(3, 3).cuda(), alphas.int() + 3, alphas).cpu()"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode != 0
    assert "a fragment's point is out of range" in result.stdout + result.stderr


def test_bad_arguments():
    point, alphas = torch.full((1, 2, 2, 3), 5), torch.rand(1, 2, 2, 3)
    with pytest.raises(ValueError, match=r"composite: point must lie in \[-1, 5\), got 5"):
        ops.composite(torch.rand(5, 3), point, alphas)
    with pytest.raises(ValueError, match=r"alphas must be \[1, 2, 2, 3\], got \[1, 2, 2, 2\]"):
        ops.composite(torch.rand(6, 3), point, alphas[..., :2])
    with pytest.raises(ValueError, match="mode must be one of"):
        ops.composite(torch.rand(6, 3), point, alphas, "over")
