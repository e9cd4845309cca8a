import pytest
import torch
import torch.nn.functional as F
from dense_convolution import at_sites, random_sites
from torch import nn

from rastergrad import sparse


def tensor(channels=3, shape=(6, 6, 6)):
    indices = random_sites(shape)
    return sparse.SparseConvTensor(torch.randn(len(indices), channels), indices, shape, 2)


def test_a_u_net_returns_to_its_sites_and_builds_each_map_once():
    network = sparse.SparseSequential(
        sparse.SubMConv3d(3, 4, 3),
        nn.BatchNorm1d(4),
        sparse.SparseConv3d(4, 8, 3, 2, 1, indice_key="down"),
        nn.ReLU(),
        sparse.SparseInverseConv3d(8, 4, 3, "down"),
        last=sparse.SubMConv3d(4, 3, 3, padding=1),
    )
    input = tensor()
    first, maps = network(input), dict(input.known_maps)
    assert first.sites is input.sites
    assert torch.equal((input + network(input)).features, input.features + first.features)
    assert len(maps) == 2
    assert input.known_maps == maps
    assert not input.indice_dict
    assert {"0.weight", "0.bias", "last.weight"} < set(network.state_dict())


def test_a_transposed_layer_has_the_size_of_the_dense_one():
    input, options = tensor(), {"stride": 2, "padding": 1, "dilation": 2, "output_padding": 1}
    layer = sparse.SparseConvTranspose3d(3, 2, 3, bias=False, **options)
    dense = F.conv_transpose3d(input.dense(), layer.weight.permute(3, 4, 0, 1, 2), **options)
    torch.testing.assert_close(layer(input).dense(), dense)


def test_the_inverse_of_a_submanifold_layer_is_its_transpose():
    input, layer = tensor(), sparse.SparseInverseConv3d(3, 2, 3, "key", bias=False)
    mapped = sparse.SubMConv3d(3, 3, 3, indice_key="key")(input).replace_feature(input.features)
    dense = F.conv_transpose3d(input.dense(), layer.weight.permute(3, 4, 0, 1, 2), padding=1)
    torch.testing.assert_close(layer(mapped).features, at_sites(dense, input.indices))


def test_autocast_halves_the_features_but_not_the_weights_gradient():
    input, layer = tensor(), sparse.SubMConv3d(3, 4, 3)
    with torch.autocast("cpu", torch.bfloat16):
        features = layer(input).features
    features.sum().backward()
    assert (features.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(features.float(), layer(input).features, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda: sparse.SubMConv3d(3, 3, 3, indice_key="down"), "'down' was built for other sites"),
        (lambda: sparse.SubMConv3d(3, 3, 5, indice_key="coarse"), "'coarse' was built for Window"),
        (lambda: sparse.SparseInverseConv3d(3, 3, 2, "up"), "must be one of"),
        (lambda: sparse.SparseInverseConv3d(3, 3, 3, "down"), "has kernel_size"),
        (lambda: sparse.SparseInverseConv3d(3, 3, 3, "fine"), "built for other sites"),
        (lambda: sparse.SubMConv3d(4, 3, 3), "4 channels"),
        (lambda: sparse.SubMConv2d(3, 3, 3), "2 axes"),
        (lambda: sparse.SubMConv3d(3, 3, 3, stride=2), "stride must be 1"),
        (lambda: sparse.SparseConv3d(3, 3, 5), "output: .* each side must be"),
        (lambda: sparse.SparseConv3d(3, 3, (3, 3)), "kernel_size must be 1 or 3 integers"),
        (lambda: sparse.SparseConv3d(3, 3, 17), "may span 4096"),
        (lambda: sparse.SparseConv3d(3, 3, 3, groups=3), "groups must be 1"),
    ],
)
def test_bad_layers(second, message):
    coarse = sparse.SparseSequential(
        sparse.SubMConv3d(3, 3, 3, indice_key="fine"),
        sparse.SparseConv3d(3, 3, 2, 2, indice_key="down"),
        sparse.SubMConv3d(3, 3, 3, indice_key="coarse"),
    )(tensor())
    with pytest.raises(ValueError, match=message):
        second()(coarse)


STORED = {"mmcv": (2, 3, 4, 1, 0), "spconv": (0, 2, 3, 4, 1), "spconv-native": (2, 3, 4, 0, 1)}


@pytest.mark.parametrize(
    ("source", "channels", "named"),
    [("mmcv", 4, False), ("spconv", 4, False), *((source, 3, True) for source in STORED)],
)
def test_weights_of_other_libraries(source, channels, named):
    input, weight = tensor(channels), torch.randn(channels, channels, 3, 3, 3)
    network = sparse.SparseSequential(sparse.SubMConv3d(channels, channels, 3, bias=False))
    state = {"0.weight": weight.permute(STORED[source])}
    if named:
        with pytest.raises(ValueError, match="say which"):
            network.load_state_dict(state)
        sparse.load_weights(network, state, source)
    else:
        network.load_state_dict(state)
    network.load_state_dict(network.state_dict())
    dense = F.conv3d(input.dense(), weight, padding=1)
    torch.testing.assert_close(network(input).features, at_sites(dense, input.indices))


@pytest.mark.parametrize("stride", [1, 2])
def test_spconv_reshapes_a_pointwise_weight_unless_it_is_strided(stride):
    layer, weight = sparse.SparseConv2d(3, 4, 1, stride, bias=False), torch.randn(4, 1, 1, 3)
    layer.load_state_dict({"weight": weight})
    assert torch.equal(layer.weight[0, 0], weight.view(3, 4) if stride == 1 else weight[:, 0, 0].T)


def test_a_map_built_for_inference_serves_training(device):
    indices = random_sites((4, 4, 4)).to(device)
    input = sparse.SparseConvTensor(
        torch.ones(len(indices), 5, device=device), indices, (4, 4, 4), 2
    )
    layer = sparse.SubMConv3d(5, 7, 3).to(device)
    with torch.inference_mode():
        layer(input)
    layer(input).features.sum().backward()
    assert layer.bias.grad.tolist() == [len(indices)] * 7
