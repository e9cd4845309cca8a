import pytest
import torch

import rastergrad as rg


def test_a_montage_lays_panels_across_and_batches_down():
    colors = torch.rand(2, 1, 1, 3).expand(-1, 10, 30, -1).requires_grad_()
    picture = rg.montage({"Two": colors, "Mask": torch.zeros(10, 30, 1)}, zoom=2)
    heading, (left, right) = picture[:-48], picture[-48:].chunk(2, 1)
    assert heading.min() < 0.2
    assert torch.equal(left[[12, 36], 32], colors[:, 0, 0])
    assert right[[12, 36], 32].tolist() == [[0, 0, 0], [1, 1, 1]]
    assert rg.montage({"A title that is wider than its image": colors}).shape[1] > 200
    with pytest.raises(ValueError, match=r"the panel 'Depth' must be .*, got \[2, 10, 30\]"):
        rg.montage({"Depth": torch.zeros(2, 10, 30)})
