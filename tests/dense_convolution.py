"""Dense convolution in 2 to 4 dimensions, as the truth for the sparse kinds."""

import torch
import torch.nn.functional as F


def random_sites(shape, batch=2, fill=0.3):
    """Indices [M, 1 + n] in random order."""
    indices = (torch.rand(batch, *shape) < fill).nonzero()
    return indices[torch.randperm(len(indices))].int()


def to_dense(features, indices, shape, batch=2):  # -> [B, C, *shape]
    zeros = features.new_zeros(batch, *shape, features.shape[1])
    return zeros.index_put(tuple(indices.cpu().long().T), features).movedim(-1, 1)


def at_sites(dense, indices):  # -> [M, C]
    return dense.movedim(1, -1)[tuple(indices.cpu().long().T)]


def convolve(dense, weight, stride, padding, dilation):
    """`weight` is [*kernel_size, Ci, Co]."""
    if dense.dim() < 6:
        conv = F.conv2d if dense.dim() == 4 else F.conv3d
        return conv(dense, weight.movedim((-1, -2), (0, 1)), None, stride, padding, dilation)
    padded = F.pad(dense, (0,) * 6 + (padding[0],) * 2)
    length, total = padded.shape[2] - dilation[0] * (len(weight) - 1), 0
    for k, matrices in enumerate(weight):
        slabs = padded[:, :, k * dilation[0] :][:, :, : length : stride[0]].movedim(2, 1)
        result = convolve(slabs.flatten(0, 1), matrices, stride[1:], padding[1:], dilation[1:])
        total = total + result.unflatten(0, slabs.shape[:2]).movedim(1, 2)
    return total


def convolve_transposed(dense, weight, shape, *geometry):
    """The adjoint of the convolution that takes a grid of `shape` to that of `dense`."""
    source = dense.new_zeros(len(dense), weight.shape[-1], *shape, requires_grad=True)
    return torch.autograd.grad(
        convolve(source, weight.mT, *geometry), source, dense, create_graph=True
    )[0]
