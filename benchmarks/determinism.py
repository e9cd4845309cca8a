"""Time steps with and without deterministic gradients: python -m benchmarks.determinism"""

import torch

from benchmarks.contest import mebibytes, milliseconds
from benchmarks.run import TASKS

ROWS = [
    ("texture_step", "small"),
    ("texture_step", "medium"),
    ("geometry_step", "medium"),
    ("geometry_step", "room"),
    ("points_step", "large"),
]


def main() -> None:
    for task, workload in ROWS:
        step, figures = TASKS[task](workload, "cuda").ours, []
        for deterministic in False, True:
            torch.use_deterministic_algorithms(deterministic)
            figures.append(
                f"{milliseconds(step, 'cuda'):7.2f} ms {mebibytes(step, 'cuda'):5.0f} MiB"
            )
        torch.use_deterministic_algorithms(False)
        print(f"{task:14} {workload:7}", " | deterministic".join(figures))


if __name__ == "__main__":
    main()
