"""No step reads a device's values, which is seen without a GPU: meta tensors have none to read."""

from contextlib import nullcontext

import pytest
import torch
from trust import calls

from rastergrad import ops
from rastergrad.ops import checks
from rastergrad.ops.runtime.tape import recording


@pytest.fixture
def meta(kernels, monkeypatch):
    monkeypatch.setattr(recording, "shapes_only", True)
    monkeypatch.setattr(checks, "index_range", lambda *_: None)  # as a `Mesh` is built
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it refuses meta
    return "meta"


@pytest.mark.parametrize("call", [*calls.DENSE_OPS, *calls.RENDERERS, *calls.DROP_INS])
def test_a_step_needs_no_values(call, meta):
    tensors = calls.arguments(call, meta)
    _, grads = calls.step(call, tensors)
    assert all(grad.shape == tensors[name].shape for name, grad in grads.items())


def test_a_submanifold_convolution_needs_no_values(meta):
    tensors = calls.sample_tensors()
    sites = ops.SparseConvTensor(tensors["site_features"], tensors["sites"], calls.GRID, 1).sites
    sites = type(sites)(sites.indices.to(meta), calls.GRID, 1, sites.order.to(meta))
    weight = tensors["weight"].to(meta).requires_grad_()
    input = ops.SparseConvTensor.on_sites(tensors["site_features"].to(meta), sites)
    neighbours = ops.neighbour_map(sites, 2, kind="submanifold")
    ops.sparse_conv(input, neighbours.inverse(), weight).dense().sum().backward()
    assert weight.grad.shape == weight.shape
