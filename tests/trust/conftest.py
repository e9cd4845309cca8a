import pytest
import torch
from harness import kernel_device

from rastergrad import ops


@pytest.fixture
def kernels():
    with ops.use_schedule("kernels"):
        yield kernel_device()


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
