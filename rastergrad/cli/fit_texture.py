"""`rastergrad fit-texture`"""

import argparse
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rastergrad.cli.progress import progress_bars
from rastergrad.fitting.texture.fit import fit_texture
from rastergrad.fitting.texture.results import TextureFit


def add_to(commands: Any) -> None:
    summary = "Texture a mesh from photos and their cameras."
    parser = commands.add_parser("fit-texture", help=summary, description=summary)
    add = parser.add_argument
    add("mesh", type=Path, metavar="MESH", help="a model's file, in the cameras' frame")
    add("capture", type=Path, metavar="CAPTURE", help="folder with sparse/0 or transforms.json")
    add("-o", "--output", type=Path, required=True, metavar="OUT.glb", help="or OUT.obj")
    add("--size", type=int, metavar="N", help="texture side (default: what the photos support)")
    add("--hold-out", type=int, metavar="N", help="measure on the last of every N photos")
    add("--masks", type=Path, metavar="DIR", help="images that are black where a photo is unusable")
    add("--device", metavar="D", help="such as cpu or cuda:1 (default: cuda if there is one)")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    with _torchrun_group(arguments.device) as group, progress_bars() as progress:
        speaks = group is None or group.rank() == 0
        fit = fit_texture(
            arguments.mesh,
            arguments.capture,
            arguments.output,
            size=arguments.size,
            hold_out=arguments.hold_out,
            masks=arguments.masks,
            device=arguments.device,
            group=group,
            progress=progress if speaks else None,
        )
    if speaks:
        print_summary(fit, fit.files)


def print_summary(fit: TextureFit, files: Sequence[Path]) -> None:
    for label, value in fit.summary().items():
        print(f"{label + ':':<24}{value}")
    print(f"{'Wrote:':<24}{', '.join(map(str, files))}")


@contextmanager
def _torchrun_group(device: str | None) -> Iterator["dist.ProcessGroup | None"]:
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
