"""What the commands that fit a model share."""

import argparse
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from rastergrad.fitting.gaussians.results import GaussianFit
from rastergrad.fitting.texture.results import TextureFit


def add_shared_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--hold-out", type=int, metavar="N", help="measure on the last of every N photos")
    add("--masks", type=Path, metavar="DIR", help="images that are black where a photo is unusable")
    add("--device", metavar="D", help="such as cpu or cuda:1 (default: cuda if there is one)")


def print_summary(fit: TextureFit | GaussianFit, files: Sequence[Path]) -> None:
    for label, value in fit.summary().items():
        print(f"{label + ':':<24}{value}")
    print(f"{'Wrote:':<24}{', '.join(map(str, files))}")


@contextmanager
def torchrun_group(device: str | None) -> Iterator["dist.ProcessGroup | None"]:
    """The ranks that torchrun started, each on a GPU of its own if there are enough."""
    if not dist.is_available() or not dist.is_torchelastic_launched():
        yield None
        return
    gpus = torch.cuda.device_count() if device in (None, "cuda") else 0
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()
