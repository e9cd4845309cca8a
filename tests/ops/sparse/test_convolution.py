import itertools

import pytest
import torch
from dense_convolution import at_sites, convolve, convolve_transposed, random_sites, to_dense
from harness import assert_all_close, outputs_and_gradients, relative_error

from rastergrad import ops, sparse
from rastergrad.ops.sparse import plans

KINDS = ["submanifold", "regular", "transposed", "inverse"]


def assert_matches_dense(
    device, kind, shape, size, stride, padding, dilation, extra=0,
    channels=(5, 7), dtype=torch.float32, tolerance=1e-5,
):  # fmt: skip
    indices = random_sites(shape, fill=0.3 if len(shape) < 4 else 0.05)
    sites = ops.SparseConvTensor(
        torch.ones(len(indices), 1).to(device), indices.to(device), shape, 2
    ).sites
    built_as = "regular" if kind == "inverse" else kind
    neighbours = ops.neighbour_map(sites, size, stride, padding, dilation, extra, kind=built_as)
    neighbours = neighbours.inverse() if kind == "inverse" else neighbours
    inputs, outputs = neighbours.inputs, neighbours.outputs
    if kind == "submanifold":
        padding = [k // 2 * d for k, d in zip(size, dilation, strict=True)]

    def densely(features, weight):
        dense = to_dense(features, inputs.indices, inputs.spatial_shape)
        if kind in ("submanifold", "regular"):
            return convolve(dense, weight, stride, padding, dilation)
        return convolve_transposed(dense, weight, outputs.spatial_shape, stride, padding, dilation)

    if kind in ("regular", "transposed"):
        reached = densely(torch.ones(len(inputs), 1), torch.ones(*size, 1, 1))[:, 0] > 0.5
        assert reached.shape[1:] == outputs.spatial_shape
        assert torch.equal(outputs.indices.cpu().long(), reached.nonzero())
    else:
        assert torch.equal(outputs.indices.cpu(), indices)

    def sparsely(features, weight, bias):
        input = ops.SparseConvTensor.on_sites(features, inputs)
        return ops.sparse_conv(input, neighbours, weight, bias).features

    shapes = (len(inputs), channels[0]), (*size, *channels), channels[1:]
    tensors = [torch.randn(shape).to(dtype) for shape in shapes]
    found = outputs_and_gradients(sparsely, tensors, device)
    wanted = outputs_and_gradients(
        lambda features, weight, bias: at_sites(densely(features, weight), outputs.indices) + bias,
        [tensor.double() for tensor in tensors],
    )
    assert all(tensor.dtype == dtype for tensor in found)
    assert_all_close(found, wanted, tolerance)
    return [relative_error(*pair) for pair in zip(found, wanted, strict=True)]


@pytest.mark.parametrize(("kind", "axes"), list(itertools.product(KINDS, [2, 3, 4])))
def test_random_geometries_agree_with_dense_convolution(kind, axes):
    def draw(low, high):
        return torch.randint(low, high + 1, (axes,)).tolist()

    for _ in range(6):
        stride = draw(1, 1 if kind == "submanifold" else 3 if axes < 4 else 2)
        extra = (
            [e % s for e, s in zip(draw(0, 2), stride, strict=True)] if kind == "transposed" else 0
        )
        geometry = draw(1, 3), stride, draw(0, 2), draw(1, 2), extra
        assert_matches_dense("cpu", kind, draw(5, 6), *geometry, channels=(2, 3))


@pytest.mark.parametrize(
    ("kind", "shape", "size", "stride", "padding", "dilation", "extra"),
    [
        ("submanifold", (16, 16), (3, 3), (1, 1), (0, 0), (2, 1), 0),
        ("submanifold", (4, 3, 3, 4), (2, 1, 1, 3), (1,) * 4, (0,) * 4, (1,) * 4, 0),
        ("regular", (6, 7, 5), (3, 1, 2), (2, 1, 2), (1, 0, 1), (1, 1, 2), 0),
        ("transposed", (5, 4), (3, 2), (2, 3), (1, 0), (2, 1), (1, 2)),
        ("inverse", (6, 7, 5), (2, 2, 2), (2, 2, 2), (0, 0, 0), (1, 1, 1), 0),
        pytest.param(
            "submanifold",
            (5, 5, 5),
            (5, 5, 3),
            (1,) * 3,
            (0,) * 3,
            (1,) * 3,
            0,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_each_kind_on_both_schedules(device, kind, shape, size, stride, padding, dilation, extra):
    assert_matches_dense(device, kind, shape, size, stride, padding, dilation, extra)


PLAIN = "submanifold", (9, 9), (3, 1), (1, 1), (0, 0), (1, 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_in_several_blocks_of_channels(device, dtype, request):
    if dtype == torch.bfloat16 and device == "cpu" and "kernels" in request.node.name:
        pytest.skip("Triton's interpreter cannot multiply bfloat16")
    channels = (136, 144) if dtype == torch.float16 else (16, 16)
    assert_matches_dense(
        device, *PLAIN, channels=channels, dtype=dtype, tolerance=torch.finfo(dtype).eps
    )


def test_float32_follows_the_tf32_setting(cuda, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert min(assert_matches_dense(cuda, *PLAIN, tolerance=2e-3)[:3]) > 1e-5


def test_many_tiles_in_several_runs(device, monkeypatch):
    monkeypatch.setattr(plans, "RUN_ROWS", 1000)
    assert_matches_dense(device, "submanifold", (90, 90), (1, 1), (1, 1), (0, 0), (1, 1))


def test_a_pointwise_convolution_keeps_its_padding(device):
    site = torch.tensor([[0, 2, 3, 4]], device=device)
    input = ops.SparseConvTensor(torch.ones(1, 5, device=device), site, (6, 6, 6), 1)
    output = sparse.SparseConv3d(5, 7, 1, padding=(2, 0, 1)).to(device)(input)
    assert (output.indices.tolist(), output.spatial_shape) == ([[0, 4, 3, 5]], [10, 6, 8])


def test_a_grid_far_too_large_to_be_dense(device):
    side = 2**20
    sites = torch.tensor(
        [[2, side - 1, 5, side - 1], [2, side - 1, 6, 0], [2, side - 2, 5, side - 1]]
    )
    input = ops.SparseConvTensor(torch.ones(3, 5, device=device), sites.to(device), [side] * 3, 3)
    neighbours = ops.neighbour_map(input.sites, 3, kind="submanifold")
    weight, bias = torch.ones(3, 3, 3, 5, 7, device=device), torch.zeros(7, device=device)
    assert ops.sparse_conv(input, neighbours, weight, bias).features[:, 0].tolist() == [10, 5, 10]


def test_no_sites(device):
    network = sparse.SparseSequential(
        sparse.SubMConv3d(5, 7, 3),
        sparse.SparseConv3d(7, 5, 2, 2, indice_key="down"),
        sparse.SparseInverseConv3d(5, 7, 2, "down"),
        sparse.SparseConvTranspose3d(7, 5, 2, 2),
    ).to(device)
    features = torch.zeros(0, 5, device=device, requires_grad=True)
    output = network(ops.SparseConvTensor(features, features.detach()[:, :4].int(), (4, 4, 4), 1))
    assert output.dense().shape == (1, 5, 8, 8, 8)
    output.dense().sum().backward()
    assert not any(parameter.grad.any() for parameter in network.parameters())


@pytest.mark.parametrize(
    ("indices", "shape", "message"),
    [
        ([[0, 1, 2], [1, 1, 2], [0, 1, 2]], (4, 4), r"distinct, got \[0, 1, 2\]"),
        ([[0, 1, 4]], (4, 4), r"within \[2, 4, 4\], got \[0, 1, 4\]"),
        ([[0, -1, 0]], (4, 4), "within"),
        ([[2, 0, 0]], (4, 4), "within"),
        ([[0, 0, 2**32]], (4, 4), "within"),
        ([[0, 0, 0]], (4, 4, 4), r"indices must be \[M, 4\]"),
        ([[0.0, 0, 0]], (4, 4), "int32 or int64"),
        ([[0, 0, 0]], (4, 4.5), "must be integers"),
        ([[0, 0, 0, 0]], [2**21] * 3, "cells in all"),
    ],
)
def test_bad_sites(indices, shape, message):
    with pytest.raises(ValueError, match=message):
        ops.SparseConvTensor(torch.ones(len(indices), 1), torch.tensor(indices), shape, 2)


def test_a_map_serves_equal_sites_and_no_others():
    indices, weight = random_sites((5, 5)), torch.ones(3, 3, 1, 1)
    first, equal, other = (
        ops.SparseConvTensor(torch.ones(len(indices), 1), sites, (5, 5), 2)
        for sites in (indices, indices.clone(), indices.flip(0))
    )
    neighbours = ops.neighbour_map(first.sites, 3)
    results = [ops.sparse_conv(input, neighbours, weight).features for input in (first, equal)]
    assert torch.equal(*results)
    with pytest.raises(ValueError, match="built for other sites"):
        ops.sparse_conv(other, neighbours, weight)
    with pytest.raises(ValueError, match=r"weight must be \[3, 3, 1, Co\]"):
        ops.sparse_conv(first, neighbours, weight[:2])


def test_dense_and_back():
    indices = random_sites((3, 4, 5))
    features = torch.rand(len(indices), 2, dtype=torch.float64, requires_grad=True) + 1
    tensor = ops.SparseConvTensor(features, indices, (3, 4, 5), 2)
    assert torch.equal(tensor.dense(), to_dense(features, indices, (3, 4, 5)))
    assert torch.equal(ops.SparseConvTensor.from_dense(tensor.dense(False)).dense(), tensor.dense())
    assert torch.autograd.gradcheck(
        lambda f: tensor.replace_feature(f).dense(), features, fast_mode=True
    )
