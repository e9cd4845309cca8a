"""Lookups in given levels, on CUDA: the pyramid's kernels and the lookup's, in planar form."""

from collections.abc import Sequence

from torch import Tensor

from rastergrad.ops.planar.mipmaps import channels_last
from rastergrad.ops.runtime.op import Tensors
from rastergrad.ops.sampling import lookup_kernels, pyramid, pyramid_kernels
from rastergrad.ops.sampling.lookup import Options


def forward(options: Options, grid: Tensor, jacobian: Tensor, *levels: Tensor) -> Tensors:
    packing = pyramid.Options(len(levels), planar=True)
    texels, table = pyramid_kernels.forward(packing, *channels_last(levels))
    color, *_ = lookup_kernels.forward(options, texels, table, grid, jacobian, None, None)
    return color, texels, table


def backward(
    options: Options,
    needed: Sequence[bool],
    inputs: Sequence[Tensor],
    kept: Sequence[Tensor],
    grads: Tensors,
) -> Tensors:
    grid, jacobian, *levels = inputs
    wanted, arguments = (
        (any(needed[2:]), False, needed[0], False, False),
        (*kept, grid, jacobian, None, None),
    )
    grad_texels, _, grad_grid, *_ = lookup_kernels.backward(options, wanted, arguments, (), grads)  # type: ignore[arg-type]
    if grad_texels is None:
        return (grad_grid,)
    packing = pyramid.Options(len(levels), planar=True)
    found = pyramid_kernels.backward(
        packing, needed[2:], channels_last(levels), kept[1:], [grad_texels]
    )
    pairs = zip(found, levels, strict=True)
    return (
        grad_grid,
        None,
        *(grad if grad is None else grad.view(level.shape) for grad, level in pairs),
    )
