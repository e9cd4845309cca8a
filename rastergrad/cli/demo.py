"""`rastergrad demo`"""

import argparse
from pathlib import Path
from typing import Any

from rastergrad.cli.fits import print_summary
from rastergrad.cli.progress import progress_bars
from rastergrad.fitting.texture.demo import run_demo


def add_to(commands: Any) -> None:
    summary = "Photograph a procedural model, and recover its texture from the photos."
    parser = commands.add_parser("demo", help=summary, description=summary)
    parser.add_argument(
        "-o", "--output", type=Path, default="demo", metavar="DIR", help="default: demo"
    )
    parser.add_argument(
        "--size", type=int, default=512, metavar="N", help="photo side (default: 512)"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    with progress_bars() as progress:
        fit, files = run_demo(arguments.output, size=arguments.size, progress=progress)
    print_summary(fit, files)
