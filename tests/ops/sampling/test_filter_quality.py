import pytest

from benchmarks.filtering import FILTERS, ROLLS, floor, rms, supersampled


@pytest.mark.parametrize("roll", ROLLS)
def test_our_filter_is_closest_to_a_supersampled_floor(roll):
    truth = supersampled(roll, (48, 48))
    error = {name: rms(floor(roll, (48, 48), sampler), truth) for name, sampler in FILTERS.items()}
    assert error["ours"] < error["DRTK's rule"] < error["trilinear"]
