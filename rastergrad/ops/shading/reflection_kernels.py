"""Reflection on CUDA."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rastergrad.ops.blocks.row_blocks import block_programs, load_vector, own_rows, store_vector
from rastergrad.ops.runtime.definition import Backward, NoOptions, Tensors
from rastergrad.ops.runtime.launch import Pointer, empty_like, kernel
from rastergrad.ops.shading.directions_kernels import formulas
from rastergrad.ops.shading.formulas import Incidence


class Pixels(NamedTuple):
    """The op's inputs, or their gradients."""

    color: Pointer
    normal: Pointer
    to_camera: Pointer
    to_light: Pointer
    specular: Pointer
    shininess: Pointer


def forward(options: NoOptions, *inputs: Tensor) -> Tensors:
    pixels = Pixels(*inputs)
    result, count = empty_like(pixels.color), pixels.specular.numel()
    _reflect(block_programs(1, count), result, pixels, count, pixels.color.shape[-1])
    return (result,)


def backward(options: NoOptions, call: Backward) -> Tensors:
    pixels, result = Pixels(*call.inputs), Pixels(*map(empty_like, call.wanted))
    count, channels = pixels.specular.numel(), pixels.color.shape[-1]
    _reflect_backward(block_programs(1, count), result, *call.grads, pixels, count, channels)
    return result


@triton.jit
def _load_incidence(pixels: Pixels, row: tl.tensor, mask: tl.tensor) -> Incidence:
    return Incidence(
        load_vector(pixels.normal, row, mask),
        load_vector(pixels.to_camera, row, mask),
        load_vector(pixels.to_light, row, mask),
        tl.load(pixels.specular + row, mask, other=0.0),
        tl.load(pixels.shininess + row, mask, other=0.0),
    )


@kernel
def _reflect(result: Pointer, pixels: Pixels, count: tl.int64, channels: int) -> None:
    row, exists = own_rows(count)
    gloss, lit = formulas.reflection(_load_incidence(pixels, row, exists))
    for channel in range(channels):
        offset = row * channels + channel
        tl.store(result + offset, (tl.load(pixels.color + offset, exists) + gloss) * lit, exists)


@kernel
def _reflect_backward(
    result: Pixels, grad_result: Pointer, pixels: Pixels, count: tl.int64, channels: int
) -> None:
    row, exists = own_rows(count)
    at = _load_incidence(pixels, row, exists)
    gloss, lit = formulas.reflection(at)
    grad_gloss, grad_lit = tl.zeros_like(lit), tl.zeros_like(lit)
    for channel in range(channels):
        offset = row * channels + channel
        upstream = tl.load(grad_result + offset, exists, other=0.0)
        grad_gloss += upstream * lit
        grad_lit += upstream * (tl.load(pixels.color + offset, exists, other=0.0) + gloss)
        if result.color is not None:
            tl.store(result.color + offset, upstream * lit, exists)
    grad = formulas.reflection_vjp(at, grad_gloss, grad_lit)
    store_vector(result.normal, row, grad.normal, exists)
    store_vector(result.to_camera, row, grad.to_camera, exists)
    store_vector(result.to_light, row, grad.to_light, exists)
    if result.specular is not None:
        tl.store(result.specular + row, grad.specular, exists)
    if result.shininess is not None:
        tl.store(result.shininess + row, grad.shininess, exists)
