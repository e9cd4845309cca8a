"""Gradients through visibility by DRTK's rules, on CUDA."""

from collections.abc import Sequence

from torch import Tensor

from rastergrad.ops.blocks.copy_kernels import copied
from rastergrad.ops.planar import interpolation, interpolation_kernels
from rastergrad.ops.planar.vertex_kernels import clip_positions
from rastergrad.ops.runtime.op import Tensors
from rastergrad.ops.triangles.silhouettes import Options
from rastergrad.ops.triangles.silhouettes_kernels import add_boundary_gradients


def forward(options: Options, image: Tensor, *others: Tensor) -> Tensors:
    return (copied(image),)


def backward(
    options: Options,
    needed: Sequence[bool],
    inputs: Sequence[Tensor],
    kept: Tensors,
    grads: Tensors,
) -> Tensors:
    (image, _, vertices, faces, face, weights), (grad,) = inputs, grads
    if not (needed[1] or needed[2]):
        return (grad,)
    grad_positions = weights.new_empty(weights.shape)
    clip = clip_positions(vertices, face.shape[1], face.shape[2], for_coverage=False)
    add_boundary_gradients(options, None, grad_positions, grad, image, face, None, clip, faces)
    if needed[1]:
        return grad, grad_positions
    grad_vertices, *_ = interpolation_kernels.backward(
        interpolation.Options(), (True, False, False, False), inputs[2:], (), [grad_positions]
    )
    return grad, None, grad_vertices
