import pytest
from synthetic import TRUTH, cameras, photograph


@pytest.fixture(scope="module")
def shoot():
    return cameras(), photograph(TRUTH, cameras())
