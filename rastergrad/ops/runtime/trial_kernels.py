"""A tiny kernel that shows whether Triton works here, and whether a way to launch it does."""

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["step"])
def _add(sums: tl.tensor, absent: tl.tensor, step: tl.int32, FACTOR: tl.constexpr) -> None:
    at = sums + tl.program_id(0)
    tl.store(at, tl.load(at) + step * FACTOR)


class Trial:
    """One launch on the current device, by Triton's own route. It raises if that fails."""

    programs = 2

    def __init__(self) -> None:
        self.sums = torch.zeros(self.programs, dtype=torch.int32, device="cuda")
        self.compiled = _add[(self.programs,)](self.sums, None, 3, FACTOR=5)
        self.raw_arguments = self.sums.data_ptr(), None, 4, None

    def is_repeated(self) -> bool:
        """Whether there was a second launch, with `raw_arguments`."""
        sums = self.sums.to("cpu", non_blocking=True)
        # Unlike a plain read, this passes where a user has made waiting for the device an error.
        torch.cuda.current_stream().record_event().synchronize()
        return sums.tolist() == [(3 + 4) * 5] * self.programs
