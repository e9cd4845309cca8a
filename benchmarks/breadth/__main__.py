"""Time each case beside its peer and its floor: python -m benchmarks.breadth"""

import argparse
import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch

from benchmarks.breadth import (
    batches,
    fragments,
    lookups,
    materials,
    meshes,
    points,
    scenes,
    splats,
)
from benchmarks.breadth.case import Setting
from benchmarks.contest import Step, mebibytes, milliseconds

CASES = {**meshes.CASES, **scenes.CASES, **materials.CASES, **batches.CASES, **fragments.CASES}
CASES |= points.CASES | splats.CASES | lookups.CASES
RESULTS = Path(__file__).parents[1] / "results"
BYTES_PER_MS = 3.0e9  # an H100's copy rate
SHRINK = {"cuda": 1, "cpu": 4}


def measure(case: str, device: str) -> Iterator[dict[str, Any]]:
    @cache
    def peer_results(step: Step) -> tuple[Any, float]:
        return step(), milliseconds(step, device)

    torch.manual_seed(0)
    for interface, contest, reads in CASES[case](Setting(device, SHRINK[device])):
        results = [result for result in contest.ours() if result is not None]
        row = {"case": case, "interface": interface, "ms": milliseconds(contest.ours, device)}
        if device == "cuda":
            row["mib"] = mebibytes(contest.ours, device)
            row["floor_ms"] = sum(tensor.nbytes for tensor in [*reads, *results]) / BYTES_PER_MS
        for name, step in contest.peers.items():
            theirs, time = peer_results(step)
            try:
                contest.check(name, results, theirs)
            except AssertionError as error:
                row["differs"] = f"{name}: {error}"
            if time < row.get("peer_ms", torch.inf):
                row |= {"peer": name, "peer_ms": time}
        yield {key: round(v, 4) if type(v) is float else v for key, v in row.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="parts of their names; default: all")
    parser.add_argument("--device", choices=SHRINK, default="cuda")
    parser.add_argument("-o", "--output", type=Path, help="default: in benchmarks/results")
    args = parser.parse_args()
    output = args.output or RESULTS / f"breadth_{'gpu' if args.device == 'cuda' else 'cpu'}.json"
    if args.device == "cpu":
        torch.set_num_threads(1)
    # Cases that are not timed now keep their earlier results.
    rows = json.loads(output.read_text()) if output.exists() else []
    results = {(row["case"], row["interface"]): row for row in rows}
    for case in CASES:
        if args.cases and not any(part in case for part in args.cases):
            continue
        try:
            for row in measure(case, args.device):
                results[case, row["interface"]] = row
                peer = f"{row['peer_ms'] / row['ms']:6.2f}× {row['peer']}" if "peer" in row else ""
                line = f"{case:26} {row['interface']:18} {row['ms']:9.3f} ms {peer}"
                print(line, row.get("differs", ""), flush=True)
        except FileNotFoundError as error:
            print(f"{case:26} skipped: {error}")
        lines = ",\n".join(json.dumps(row, ensure_ascii=False) for row in results.values())
        output.write_text(f"[\n{lines}\n]\n", "utf-8")


if __name__ == "__main__":
    main()
