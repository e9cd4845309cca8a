"""Compile the kernels without a GPU: `python tests/compile_kernels.py TARGET [EXERCISE...]`.

Runs the exercises on CPU tensors, with each launch turned into a compilation. With no exercise
named, it fails unless every kernel in the package was compiled. The name "wide" stands for
the largest sparse convolutions. The target "ir" stops at Triton's IR, in a tenth of the time, which
is enough to find what the interpreter accepts and the compiler does not.
"""

import importlib
import pkgutil
import sys

import torch
import triton
from exercises import EXERCISES
from harness import outputs_and_gradients
from triton.backends.compiler import GPUTarget

import rastergrad
from rastergrad import ops
from rastergrad.ops import checks
from rastergrad.ops.runtime import launch
from rastergrad.ops.sampling import replica_kernels

# The shared memory that a program may have, in KiB.
TARGETS = {"sm_75": 64, "sm_80": 163, "sm_90": 227, "sm_120": 99, "gfx942": 64, "gfx1100": 64}


class IrIsValid(Exception):
    pass


def compile_instead_of_launching(target):
    """Returns the list that each (kernel, compiled kernel) is appended to."""
    launch.ON_ROCM = target.startswith("gfx")

    if launch.ON_ROCM:
        torch.version.hip = "any"
        gpu = GPUTarget("hip", target, 64 if target == "gfx942" else 32)
    else:
        gpu = GPUTarget("cuda", int(target.removeprefix("sm_")), 32)

    def compile_only(self, programs, values, constants, options):
        pointers = values[: len(self.signature.pointers)]
        dtypes = tuple(tensor if tensor is None else tensor.dtype for tensor in pointers)
        if (self, variant := launch.Variant(dtypes, (), constants, (*options.items(),))) in seen:
            return
        seen.add((self, variant))
        assert " at 0x" not in repr(variant), f"no later run would find {variant} on disk"
        source, options = self.source(variant)
        try:
            binary = triton.compile(source, gpu, options)
        except IrIsValid:
            binary = None
        compiled.append((self, binary))

    compiled, seen = [], set()
    launch.Kernel.launch_generic = compile_only
    checks.index_range = lambda *_: None  # kernels that do not run leave garbage behind
    return compiled


def all_kernels():
    modules = pkgutil.walk_packages(rastergrad.__path__, "rastergrad.")
    names = [module.name for module in modules if module.name.endswith("_kernels")]
    names = [name for name in names if ".runtime." not in name]  # which only a GPU launches
    values = [value for name in names for value in vars(importlib.import_module(name)).values()]
    return {value for value in values if isinstance(value, launch.Kernel)}


def convolve_widely():
    """These layers take the most shared memory."""
    sites = torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]], dtype=torch.int32)
    for dtype, precision in (torch.half, "ieee"), (torch.float, "ieee"), (torch.float, "tf32"):
        torch.backends.cuda.matmul.fp32_precision = precision
        features = torch.ones(2, 256, dtype=dtype, requires_grad=True)
        layer = rastergrad.sparse.SubMConv3d(256, 256, 3).to(dtype)
        layer(ops.SparseConvTensor(features, sites, (2, 2, 2), 1)).features.sum().backward()


def stop_at_the_ir():
    from triton.backends.nvidia.compiler import CUDABackend

    def stop(*_):
        raise IrIsValid

    CUDABackend.make_ttgir = staticmethod(stop)


def main(target, *names):
    compiled = compile_instead_of_launching("sm_90" if target == "ir" else target)
    if target == "ir":
        stop_at_the_ir()
    replica_kernels.LEAST_LOOKUPS = 1  # or only a large call would launch their kernel
    with ops.use_schedule("kernels"):
        for name in names or EXERCISES:
            if name == "wide":
                convolve_widely()
            else:
                outputs_and_gradients(*EXERCISES[name]("cpu", 1))
    for _, binary in [] if target == "ir" else compiled:
        assert target in binary.asm["amdgcn" if launch.ON_ROCM else "ptx"]
        assert binary.metadata.shared <= 1024 * TARGETS[target], (
            binary.name,
            binary.metadata.shared,
        )
    missed = set() if names else all_kernels() - {kernel for kernel, _ in compiled}
    assert not missed, f"no exercise launches {[kernel.function.__name__ for kernel in missed]}"


if __name__ == "__main__":
    main(*sys.argv[1:])
