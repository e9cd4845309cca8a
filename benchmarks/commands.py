"""Wall time of `rastergrad render`, from start to exit: python -m benchmarks.commands MODEL..."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def seconds(*arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    print(f"import torch alone: {seconds('-c', 'import torch'):.1f} s")
    with tempfile.TemporaryDirectory() as folder:
        for model in args.models:
            for name in "picture.png", "turntable.gif":
                command = "render", str(model), "-o", f"{folder}/{name}", "--device", args.device
                print(f"{model.name} to {name}: {seconds('-m', 'rastergrad.cli', *command):.1f} s")


if __name__ == "__main__":
    main()
