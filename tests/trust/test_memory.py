"""The portable code's peak memory follows its inputs and results, not the work between them."""

import weakref

import pytest
import torch
from harness import cloud, quad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from trust import calls

from rastergrad import ops
from rastergrad.ops.portable import chunks

SIZE = 96, 96


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.sizes, self.peak = {}, [], 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        given = {id(t.untyped_storage()) for t in tree_leaves(arguments) if torch.is_tensor(t)}
        for storage in [t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t)]:
            if id(storage) not in given and id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                self.sizes.append(storage.nbytes())
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CPU_CHUNK", 2048)


def allocations(call, tensors):
    with Allocations() as made:
        calls.step(call, tensors)
    return made


def layers(work):
    clip, faces, _ = quad()
    return lambda clip: ops.rasterize(clip, faces.repeat(work, 1), SIZE), {"clip": clip}


def crowded_pixels(work):
    return lambda clip: ops.rasterize_points(clip, 9 * work**0.5, SIZE, 2), {"clip": cloud(100)}


def texture_taps(work):
    def call(texture, uv, slopes):
        return ops.sample_texture(texture, uv, slopes, sampler=ops.Sampler(anisotropy=2 * work))

    slopes = torch.tensor([[0.9, 0], [0, 0.001]]).repeat(1, *SIZE, 1, 1)
    return call, {"texture": torch.rand(32, 32, 3), "uv": torch.rand(1, *SIZE, 2), "slopes": slopes}


def grid_taps(work):
    def call(volume, grid):
        return ops.grid_sample(volume, grid, "bicubic" if work > 1 else "bilinear", "repeat")

    return call, {"volume": torch.rand(1, 4, 8, 8, 8), "grid": torch.rand(1, 1, *SIZE, 3)}


@pytest.mark.parametrize("case", [layers, crowded_pixels, texture_taps, grid_taps])
def test_eight_times_the_work_takes_no_more_memory(case):
    assert allocations(*case(8)).peak < 1.25 * allocations(*case(1)).peak


@pytest.mark.parametrize("case", [texture_taps, grid_taps])
def test_chunks_share_one_gradient_of_a_large_table(case):
    call, tensors = case(1)
    name = next(iter(tensors))
    shape = (512, 512, 4) if name == "texture" else (1, 4, 64, 64, 64)
    tensors[name] = torch.rand(shape)

    def large_allocations():
        return sum(size >= tensors[name].nbytes for size in allocations(call, tensors).sizes)

    few_chunks = large_allocations()
    chunks.CPU_CHUNK //= 4
    assert large_allocations() == few_chunks
