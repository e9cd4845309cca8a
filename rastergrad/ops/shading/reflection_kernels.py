"""Reflection on CUDA."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.row_blocks import block_programs, load_vector, own_rows, store_vector
from rastergrad.ops.runtime.launch import Pointer, empty_if, kernel
from rastergrad.ops.runtime.op import Tensors
from rastergrad.ops.shading.directions_kernels import formulas
from rastergrad.ops.shading.formulas import Incidence
from rastergrad.ops.shading.reflection import Options


def forward(options: Options, *inputs: Tensor) -> Tensors:
    result, count = inputs[0].new_empty(inputs[0].shape), inputs[4].numel()
    _reflect(block_programs(1, count), result, *inputs, count, result.shape[-1])
    return (result,)


def backward(
    options: Options,
    needed: Sequence[bool],
    inputs: Sequence[Tensor],
    kept: Tensors,
    grads: Tensors,
) -> Tensors:
    results, count = list(map(empty_if, needed, inputs)), inputs[4].numel()
    programs, channels = block_programs(1, count), inputs[0].shape[-1]
    _reflect_backward(programs, *results, grads[0], *inputs, count, channels)
    return results


@triton.jit
def _load_incidence(arrays: tl.tuple, row: tl.tensor, mask: tl.tensor) -> Incidence:
    return Incidence(
        load_vector(arrays[0], row, mask),
        load_vector(arrays[1], row, mask),
        load_vector(arrays[2], row, mask),
        tl.load(arrays[3] + row, mask, other=0.0),
        tl.load(arrays[4] + row, mask, other=0.0),
    )


@kernel
def _reflect(
    result: Pointer,
    color: Pointer,
    normal: Pointer,
    to_camera: Pointer,
    to_light: Pointer,
    specular: Pointer,
    shininess: Pointer,
    count: tl.int64,
    channels: tl.int32,
) -> None:
    row, exists = own_rows(count)
    at = _load_incidence((normal, to_camera, to_light, specular, shininess), row, exists)
    gloss, lit = formulas.reflection(at)
    for channel in range(channels):
        offset = row * channels + channel
        tl.store(result + offset, (tl.load(color + offset, exists) + gloss) * lit, exists)


@kernel
def _reflect_backward(
    grad_color: Pointer,
    grad_normal: Pointer,
    grad_to_camera: Pointer,
    grad_to_light: Pointer,
    grad_specular: Pointer,
    grad_shininess: Pointer,
    grad_result: Pointer,
    color: Pointer,
    normal: Pointer,
    to_camera: Pointer,
    to_light: Pointer,
    specular: Pointer,
    shininess: Pointer,
    count: tl.int64,
    channels: tl.int32,
) -> None:
    row, exists = own_rows(count)
    at = _load_incidence((normal, to_camera, to_light, specular, shininess), row, exists)
    gloss, lit = formulas.reflection(at)
    grad_gloss, grad_lit = tl.zeros_like(lit), tl.zeros_like(lit)
    for channel in range(channels):
        offset = row * channels + channel
        upstream = tl.load(grad_result + offset, exists, other=0.0)
        grad_gloss += upstream * lit
        grad_lit += upstream * (tl.load(color + offset, exists, other=0.0) + gloss)
        if grad_color is not None:
            tl.store(grad_color + offset, upstream * lit, exists)
    grad = formulas.reflection_vjp(at, grad_gloss, grad_lit)
    if grad_normal is not None:
        store_vector(grad_normal, row, grad.normal, exists)
    if grad_to_camera is not None:
        store_vector(grad_to_camera, row, grad.to_camera, exists)
    if grad_to_light is not None:
        store_vector(grad_to_light, row, grad.to_light, exists)
    if grad_specular is not None:
        tl.store(grad_specular + row, grad.specular, exists)
    if grad_shininess is not None:
        tl.store(grad_shininess + row, grad.shininess, exists)
