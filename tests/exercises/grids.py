import torch

from rastergrad import ops


def grid_sample(device, scale):
    # So many reads of each texel that the planes are packed into rows.
    return ops.grid_sample, [
        torch.rand(1, 3, scale + 2, 4),
        2.4 * torch.rand(2, 3 * scale, 9, 2) - 1.2,
    ]


def sparse_conv(device, scale):
    indices = (torch.rand(2, 3 * scale, 4, 4) < 0.5).nonzero().to(device)
    empty = ops.SparseConvTensor(
        torch.zeros(len(indices), 1, device=device), indices, (3 * scale, 4, 4), 2
    )
    neighbours = ops.neighbour_map(empty.sites, 3, kind="submanifold")

    def call(features, weight, bias):
        return ops.sparse_conv(empty.replace_feature(features), neighbours, weight, bias).features

    return call, [torch.randn(len(indices), 5), torch.randn(3, 3, 3, 5, 7), torch.randn(7)]


EXERCISES = [grid_sample, sparse_conv]
