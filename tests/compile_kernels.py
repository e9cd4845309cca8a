"""Compile the kernels without a GPU: `python tests/compile_kernels.py CAPABILITY [EXERCISE...]`.

Runs the exercises on CPU tensors, with each launch turned into a compilation. With no exercise
named, it fails unless every kernel in the package was compiled.
"""

import importlib
import pkgutil
import sys

import triton
from exercises import EXERCISES
from harness import outputs_and_gradients
from triton.backends.compiler import GPUTarget

from rastergrad import ops
from rastergrad.ops import checks
from rastergrad.ops.runtime import launch
from rastergrad.ops.sampling import replica_kernels


def compile_instead_of_launching(capability):
    """Returns the list that each (kernel, compiled kernel) is appended to."""

    class Driver:
        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

    def compile_only(self, programs, arguments, constants):
        constants = {name: launch._for_compiler(value) for name, value in constants.items()}
        compiled.append(
            (self, self.jitted.warmup(*arguments, grid=(1,), **constants, **self.options))
        )

    compiled = []
    triton.runtime.driver.set_active(Driver())
    launch.Kernel.launch_generic = compile_only
    checks.index_range = lambda *_: None  # kernels that do not run leave garbage behind
    return compiled


def all_kernels():
    names = [module.name for module in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}.")]
    values = [value for name in names for value in vars(importlib.import_module(name)).values()]
    return {value for value in values if isinstance(value, launch.Kernel)}


def main(capability, *names):
    compiled = compile_instead_of_launching(int(capability))
    replica_kernels.LEAST_LOOKUPS = 1  # or only a large call would launch their kernel
    with ops.use_schedule("kernels"):
        for name in names or EXERCISES:
            outputs_and_gradients(*EXERCISES[name]("cpu", 1))
    assert all(f"sm_{capability}" in binary.asm["ptx"] for _, binary in compiled)
    missed = set() if names else all_kernels() - {kernel for kernel, _ in compiled}
    assert not missed, f"no exercise launches {[kernel.jitted.__name__ for kernel in missed]}"


if __name__ == "__main__":
    main(*sys.argv[1:])
