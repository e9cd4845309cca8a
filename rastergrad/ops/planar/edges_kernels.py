"""Gradients through visibility by DRTK's rules, on CUDA."""

from collections.abc import Sequence

from torch import Tensor

from rastergrad.ops.core.copy_kernels import copied
from rastergrad.ops.core.launch import empty_if
from rastergrad.ops.core.op import Tensors
from rastergrad.ops.planar.vertex_kernels import clip_positions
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
    (image, positions, vertices, faces, face), (grad,) = inputs, grads
    grad_positions = empty_if(needed[1], positions)
    clip = clip_positions(vertices, face.shape[1], face.shape[2], for_coverage=False)
    add_boundary_gradients(options, None, grad_positions, grad, image, face, None, clip, faces)
    return grad, grad_positions
