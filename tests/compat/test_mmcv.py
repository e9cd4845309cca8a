import pytest
import torch
from dense_convolution import at_sites, convolve, convolve_transposed, random_sites, to_dense
from harness import assert_close, outputs_and_gradients

from rastergrad.compat import mmcv


def test_the_layout_of_the_pairs():
    indices = torch.tensor([[0, 0, 2], [0, 0, 1]], dtype=torch.int32)
    sites, pairs, counts = mmcv.get_indice_pairs(indices, 1, [1, 4], [1, 3], subm=True)
    assert torch.equal(sites, indices)
    assert pairs.tolist() == [[[1, -1], [0, -1]], [[0, 1], [0, 1]], [[0, -1], [1, -1]]]
    assert counts.tolist() == [1, 2, 1]
    assert pairs.dtype == counts.dtype == torch.int32


@pytest.mark.parametrize("kind", ["regular", "subm", "transpose", "inverse"])
def test_agrees_with_dense_convolution(device, kind):
    shape, indices, flags = (
        (7, 6),
        random_sites((7, 6)),
        {kind: True} if kind in ("subm", "transpose") else {},
    )
    geometry = (1, 2, 2) if kind == "subm" else (2, 1, 1)
    sites, pairs, counts = mmcv.get_indice_pairs(
        indices.to(device), 2, shape, 3, *geometry, 1, **flags
    )
    inputs, outputs = (sites, indices) if kind == "inverse" else (indices, sites)

    def densely(features, filters):
        dense = to_dense(features, inputs, (4, 3) if kind == "inverse" else shape)
        if kind in ("regular", "subm"):
            return at_sites(convolve(dense, filters, *geometry), outputs)
        size = shape if kind == "inverse" else (14, 12)
        return at_sites(convolve_transposed(dense, filters, size, *geometry), outputs)

    def sparsely(features, filters):
        flags = kind == "inverse", kind == "subm"
        return mmcv.indice_conv(features, filters, pairs, counts, len(outputs), *flags)

    tensors = torch.randn(len(inputs), 5), torch.randn(3, 3, 5, 7)
    found = outputs_and_gradients(sparsely, tensors, device)
    for got, want in zip(found, outputs_and_gradients(densely, tensors), strict=True):
        assert_close(got, want, 1e-5)


def test_a_dilated_transposed_output_has_the_size_that_mmcv_computes():
    sites, _, _ = mmcv.get_indice_pairs(
        torch.tensor([[0, 0, 1]]), 1, [1, 2], [1, 3], dilation=2, transpose=True
    )
    assert sites[:, 2].tolist() == [1, 3]


@pytest.mark.parametrize(
    ("pairs", "count", "message"),
    [
        ([[0, 2], [0, 1]], 2, "input rows"),
        ([[0, 1], [0, -1]], 2, "output rows"),
        ([[0, 1], [1, 1]], 2, "at most once"),
        ([[0, 1], [0, 1]], 3, "indice_pair_num"),
    ],
)
def test_bad_pairs(pairs, count, message):
    with pytest.raises(ValueError, match=message):
        mmcv.indice_conv(
            torch.ones(2, 1),
            torch.ones(1, 1, 1, 1),
            torch.tensor([pairs]),
            torch.tensor([count]),
            2,
        )
