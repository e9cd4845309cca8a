"""Runs a command line as the docs write it, in this process where that can be done."""

import runpy
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

from rastergrad.cli import main

ROOT = Path(__file__).parents[1]


def run(*words):
    match [str(ROOT / word if str(word).startswith("examples/") else word) for word in words]:
        case ["rastergrad", *arguments]:
            assert main(arguments) == 0
        case ["python", "-m", *arguments]:  # these change torch's global settings
            print(
                subprocess.check_output([sys.executable, "-m", *arguments], text=True, timeout=300)
            )
        case ["python", script, *arguments]:
            with patch("sys.argv", [script, *arguments]):
                runpy.run_path(script, run_name="__main__")
        case ["torchrun", *arguments]:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                address = "--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"
            run("python", "-m", "torch.distributed.run", *address, *arguments)
        case _:
            raise AssertionError(f"no way to run {words}")
