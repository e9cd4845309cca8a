"""Lookups in given levels, on CUDA: the pyramid's kernels and the lookup's, in planar form."""

from torch import Tensor

from rastergrad.compat.drtk.mipmaps import channels_last
from rastergrad.ops.runtime.definition import Backward, Tensors
from rastergrad.ops.sampling import lookup_kernels, pyramid, pyramid_kernels
from rastergrad.ops.sampling.lookup import Options


def forward(options: Options, grid: Tensor, jacobian: Tensor, *levels: Tensor) -> Tensors:
    packing = pyramid.Options(len(levels), planar=True)
    texels, table = pyramid_kernels.forward(packing, *channels_last(levels))
    color, *_ = lookup_kernels.forward(options, texels, table, grid, jacobian, None, None)
    return color, texels, table


def backward(options: Options, call: Backward) -> Tensors:
    (grid, jacobian, *levels), (grid_needed, _, *levels_needed) = call.inputs, call.needed
    texels, table = call.kept
    needed = any(levels_needed), False, grid_needed, False, False, False
    lookup = Backward(needed, (texels, table, grid, jacobian, None, None), (), call.grads)
    grad_texels, _, grad_grid, *_ = lookup_kernels.backward(options, lookup)
    if grad_texels is None:
        return (grad_grid,)
    packing = Backward(levels_needed, channels_last(levels), [table], [grad_texels])
    found = pyramid_kernels.backward(pyramid.Options(len(levels), planar=True), packing)
    pairs = zip(found, levels, strict=True)
    grad_levels = [grad if grad is None else grad.view(level.shape) for grad, level in pairs]
    return grad_grid, None, *grad_levels
