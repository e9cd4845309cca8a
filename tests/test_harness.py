"""The comparisons that other tests rely on fail when a fault is planted."""

from math import inf, nan

import pytest
import torch
from harness import assert_all_close, assert_schedules_agree, relative_error
from trust import calls

from rastergrad.ops.runtime.schedules import schedule


def results():
    """A colour, a depth with an empty pixel, large indices, and a gradient that is mostly zero."""
    depth, grad = torch.tensor([0.5, inf, 0.0]), torch.tensor([0.0, 0.0, 1.0])
    return [torch.ones(100_000), depth, torch.arange(10**6, 10**6 + 9), grad]


def spoilt(position, index, value):
    found = results()
    found[position][index] = value
    return found


FAULTS = {
    "NaN in the first": spoilt(0, 0, nan),
    "NaN in the last": spoilt(3, 0, nan),
    "NaN for infinity": spoilt(1, 1, nan),
    "zero for infinity": spoilt(1, 1, 0.0),
    "infinity for zero": spoilt(1, 2, inf),
    "the other infinity": spoilt(1, 1, -inf),
    "one element of many": spoilt(0, 7, 1.01),
    "every element a little": spoilt(0, slice(None), 1.0002),
    "one index": spoilt(2, 0, 10**6 + 1),
    "a shape that broadcasts": [torch.ones(1), *results()[1:]],
    "a result too few": results()[:3],
}


def test_rounding_passes():
    assert_all_close(spoilt(0, 7, 1.00001), results())


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_results_is_noticed(fault):
    with pytest.raises(AssertionError):
        assert_all_close(FAULTS[fault], results())
    with pytest.raises(AssertionError):
        assert_all_close(dict(enumerate(FAULTS[fault])), dict(enumerate(results())))


@pytest.mark.parametrize("both", [[], FAULTS["NaN in the last"]], ids=["nothing", "NaN"])
def test_agreeing_on_no_result_is_not_enough(both):
    with pytest.raises(AssertionError):
        assert_all_close(both, both)


def test_steps_that_share_a_nan_are_not_the_same():
    step = FAULTS["NaN in the last"], {}
    with pytest.raises(AssertionError):
        calls.assert_same(step, step)


def test_the_greatest_error_does_not_skip_a_nan():
    assert max(map(relative_error, FAULTS["NaN in the last"], results())) == inf


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.masked_fill(x == 0, nan),
        lambda x: x.masked_fill(x == 0, inf),
        lambda x: x + 0 * x.sqrt(),  # the right values, and a NaN in the gradient
    ],
    ids=["NaN for zero", "infinity for zero", "NaN gradient"],
)
def test_a_fault_in_one_schedule_is_noticed(fault):
    def call(x):
        return x, fault(x) if schedule() == "kernels" else x.masked_fill(x == 0, 0.0)

    with pytest.raises(AssertionError, match="is off by inf"):
        assert_schedules_agree(call, torch.tensor([0.0, 1.0]))
