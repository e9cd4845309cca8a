"""`rastergrad fit-texture`"""

import argparse
from pathlib import Path
from typing import Any

from rastergrad.cli.fits import add_shared_options, print_summary, torchrun_group
from rastergrad.cli.progress import progress_bars
from rastergrad.fitting.texture.fit import fit_texture


def add_to(commands: Any) -> None:
    summary = "Texture a mesh from photos and their cameras."
    parser = commands.add_parser("fit-texture", help=summary, description=summary)
    add = parser.add_argument
    add("mesh", type=Path, metavar="MESH", help="a model's file, in the cameras' frame")
    add("capture", type=Path, metavar="CAPTURE", help="folder with sparse/0 or transforms.json")
    add("-o", "--output", type=Path, required=True, metavar="OUT.glb", help="or OUT.obj")
    add("--size", type=int, metavar="N", help="texture side (default: what the photos support)")
    add_shared_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    with torchrun_group(arguments.device) as group, progress_bars() as progress:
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
