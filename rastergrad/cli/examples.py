"""The command line that the example scripts share."""

import argparse
from pathlib import Path

import torch


def example_parser(
    description: str | None, *inputs: str, steps: int, size: int
) -> argparse.ArgumentParser:
    """Optional paths named `inputs`, and `--output`, `--steps`, `--size` and `--device`."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in inputs:
        parser.add_argument(name, type=Path, nargs="?", metavar=name.upper())
    add, usual = parser.add_argument, "(default: %(default)s)"
    folder = Path("out", Path(parser.prog).stem)
    add("-o", "--output", type=Path, default=folder, metavar="DIR", help=f"results {usual}")
    add("--steps", type=count, default=steps, metavar="N", help=f"optimiser steps {usual}")
    add("--size", type=count, default=size, metavar="N", help=f"the photos' longer side {usual}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    add("--device", default=device, metavar="D", help=f"such as cpu or cuda {usual}")
    return parser


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)
