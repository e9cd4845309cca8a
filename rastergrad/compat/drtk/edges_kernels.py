"""Gradients through visibility by DRTK's rules, on CUDA."""

from torch import Tensor

from rastergrad.compat.drtk.rasterization_kernels import clip_positions
from rastergrad.ops.blocks.copy_kernels import copied
from rastergrad.ops.runtime.definition import Backward, Tensors
from rastergrad.ops.triangles import interpolation, interpolation_kernels
from rastergrad.ops.triangles.silhouettes import Options
from rastergrad.ops.triangles.silhouettes_kernels import add_boundary_gradients


def forward(options: Options, image: Tensor, *others: Tensor) -> Tensors:
    return (copied(image),)


def backward(options: Options, call: Backward) -> Tensors:
    (image, _, vertices, faces, face, weights), (grad,) = call.inputs, call.grads
    _, positions_needed, vertices_needed, *_ = call.needed
    if not (positions_needed or vertices_needed):
        return (grad,)
    grad_positions = weights.new_empty(weights.shape)
    clip = clip_positions(vertices, face.shape[1], face.shape[2], for_coverage=False)
    add_boundary_gradients(options, None, grad_positions, grad, image, face, None, clip, faces)
    if positions_needed:
        return grad, grad_positions
    inputs, needed = (vertices, faces, face, weights, None), (True, False, False, False, False)
    call = Backward(needed, inputs, (), (grad_positions, None))
    return grad, None, interpolation_kernels.backward(interpolation.Options(planar=True), call)[0]
