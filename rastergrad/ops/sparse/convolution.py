"""Sparse convolution along a neighbour map."""

from typing import NamedTuple

import torch
from torch import Tensor

from rastergrad.ops import checks
from rastergrad.ops.portable.chunks import chunk_size, even_slices, map_chunks
from rastergrad.ops.portable.rows import add_rows, take
from rastergrad.ops.runtime.op import Op
from rastergrad.ops.sparse.neighbours import NeighbourMap
from rastergrad.ops.sparse.plans import Wiring
from rastergrad.ops.sparse.tensor import SparseConvTensor


class Options(NamedTuple):
    outputs: int
    tf32: bool


def sparse_conv(
    input: SparseConvTensor, neighbours: NeighbourMap, weight: Tensor, bias: Tensor | None = None
) -> SparseConvTensor:
    """A dense convolution's result at the map's output sites, computed only there.

    `weight` is [*kernel_size, Ci, Co] and `bias` [Co]. The result has the dtype of the input's
    features. Sums are float32 at least. Float32 products on CUDA use TF32 if PyTorch's matrix
    products may. Differentiable in the features, `weight` and `bias`.
    """
    where, channels = "sparse_conv", input.features.shape[-1]
    input.require_sites(where, neighbours.inputs, "the neighbour map")
    checks.floating(where, "features", input.features, (len(input.sites), "Ci"))
    checks.floating(where, "weight", weight, (*neighbours.window.kernel_size, channels, "Co"))
    if bias is not None:
        checks.floating(where, "bias", bias, weight.shape[-1:])
    features = convolve(input.features, weight, bias, neighbours.wiring)
    return input.on_sites(features, neighbours.outputs, input)


def convolve(features: Tensor, weight: Tensor, bias: Tensor | None, wiring: Wiring) -> Tensor:
    """`sparse_conv` on checked tensors: [M, Ci] to [`wiring.outputs`, Co]."""
    plans = *wiring.forward, *(wiring.backward or (None, None, None))
    if torch.compiler.is_compiling():  # which compiles again when the setting changes
        from rastergrad.ops.runtime.registration import constant

        tf32 = constant(_allows_tf32)
    else:
        tf32 = _allows_tf32()
    options = Options(wiring.outputs, tf32 and features.dtype == torch.float32)
    (result,) = _convolve(options, features, weight.flatten(0, -3), bias, *plans)
    return result


def _allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def portable(
    options: Options,
    features: Tensor,  # [M, Ci]
    weight: Tensor,  # [Q, Ci, Co]
    bias: Tensor | None,
    results: Tensor,
    sources: Tensor,
    *for_kernels: Tensor | None,
) -> tuple[Tensor]:
    dtype = torch.promote_types(features.dtype, torch.float32)
    rows, matrices = features.to(dtype), weight.to(features.dtype).to(dtype)
    table = sources.flatten(1)[:, : options.outputs]

    def convolved(part: slice, rows: Tensor, matrices: Tensor) -> Tensor:
        neighbours = table[:, part]
        present = neighbours >= 0
        offset, place = present.nonzero(as_tuple=True)
        gathered = take(rows, neighbours[offset, place].long()).split(present.sum(1).tolist())
        products = torch.cat([*map(torch.mm, gathered, matrices)])
        return add_rows(rows.new_zeros(present.shape[1], weight.shape[2]), place, products)

    chunk = 32 * chunk_size(features) // (len(table) * max(*weight.shape[1:], 8))
    arranged = map_chunks(convolved, even_slices(options.outputs, chunk), rows, matrices)
    result = take(arranged, results.flatten()[: options.outputs].argsort())
    return ((result if bias is None else result + bias).to(features.dtype),)


_convolve = Op("sparse_conv", Options, portable, f"{__name__}_kernels")
