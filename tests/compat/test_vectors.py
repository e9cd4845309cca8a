"""Calls recorded from the libraries that `rastergrad.compat` replaces."""

from pathlib import Path

import pytest
import replay

VECTORS = sorted((Path(__file__).parents[1] / "vectors").glob("*.npz"))


@pytest.mark.parametrize("path", VECTORS, ids=lambda path: path.stem)
def test_recorded_call(path, device):
    assert {name: e for name, e in replay.errors(path, device).items() if not e < 2e-3} == {}
