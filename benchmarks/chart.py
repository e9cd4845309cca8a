"""Draw results/breadth_gpu.json as docs/images/breadth.png: python -m benchmarks.chart"""

import json
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
# By the start of an interface's name: its label, colour and marker. The first match counts.
KINDS = {
    "ops.rasterize": ("rasterizing alone", "#8c8c8c", "|"),
    "ops": ("ops", "#0072b2", "o"),
    "compat.nvdiffrast": ("nvdiffrast drop-in", "#009e73", "s"),
    "compat.drtk": ("DRTK drop-in", "#d55e00", "^"),
    "compat.pytorch3d": ("PyTorch3D drop-in", "#cc79a7", "D"),
    "compat.gsplat": ("gsplat drop-in", "#56b4e9", "v"),
    "": ("renderers and Scene.render", "#e69f00", "x"),
}


def main() -> None:
    rows = json.loads((ROOT / "benchmarks/results/breadth_gpu.json").read_text("utf-8"))
    rows = [row for row in rows if "peer" in row]
    cases = list(dict.fromkeys(row["case"] for row in rows))
    figure = Figure((8, 1.3 + 0.2 * len(cases)), layout="constrained")
    axes = figure.subplots()
    for start, (label, color, marker) in KINDS.items():
        own = [row for row in rows if row["interface"].startswith(start)]
        rows = [row for row in rows if row not in own]
        ratios = [row["peer_ms"] / row["ms"] for row in own]
        places = [cases.index(row["case"]) for row in own]
        axes.scatter(ratios, places, 26, color, marker=marker, label=label, zorder=2)
    axes.set(
        xscale="log", ylim=(len(cases), -1), xlabel="the fastest peer's time over ours, on an H200"
    )
    ticks = [0.5, 1, 2, 5, 10, 30, 100, 300]
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.set_yticks(range(len(cases)), cases, fontsize=9)
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=1)
    axes.grid(color="#e6e6e6")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(ROOT / "docs/images/breadth.png", dpi=90)


if __name__ == "__main__":
    main()
