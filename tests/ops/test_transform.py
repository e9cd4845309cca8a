import math

import pytest
import torch
from harness import assert_schedules_agree, outputs_and_gradients

from rastergrad import ops


def test_multiplies_columns(device):
    matrices, points = torch.randn(2, 4, 4, device=device), torch.randn(5, 3, device=device)
    expected = (
        torch.cat([points, torch.ones(5, 1, device=device)], 1).double() @ matrices.mT.double()
    )
    torch.testing.assert_close(ops.transform_points(matrices, points), expected.float())


@pytest.mark.parametrize(("views", "shape"), [(3, (600, 3)), (1, (2, 9, 3)), (2, (2, 9, 3))])
def test_schedules_agree(views, shape):
    assert_schedules_agree(ops.transform_points, torch.randn(views, 4, 4), torch.randn(shape))


def test_a_point_that_is_not_finite_poisons_no_gradient(device):
    points = torch.tensor([[1.0, 2.0, 3.0], [math.nan, 0, 0], [0, math.inf, 0]])
    result, *grads = outputs_and_gradients(
        ops.transform_points, (torch.randn(1, 4, 4), points), device
    )
    assert (result[0, 1:] == 0).all()  # NaN, which the harness turns into 0
    assert all(grad.isfinite().all() for grad in grads)
