"""Time and score `fit_gaussians`, with no options: python -m benchmarks.gaussian_fit FOLDER

FOLDER is a scene of NeRF-synthetic. Reading the photos, and the first step, which compiles, are
not timed. The score is the test views' mean PSNR on white, with no gain.
"""

import argparse
import statistics
import time
from pathlib import Path

import torch

import rastergrad as rg
from rastergrad.files.views import View


def psnr(scene: rg.Scene, view: View) -> float:
    color, alpha = view.read().cuda().split([3, 1], 2)
    photo = rg.linear_to_srgb(color) * alpha + (1 - alpha)
    render = rg.linear_to_srgb(scene.render(view.camera.to(torch.float32)).color[0]).clamp(0, 1)
    return float(-10 * (render - photo).square().mean().log10())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, times = parser.parse_args().folder, []

    def note_time(stage: str, done: int, total: int) -> None:
        if stage == "Training" and done in (1, total):
            torch.cuda.synchronize()
            times.append(time.perf_counter())

    fit = rg.fit_gaussians(folder / "transforms_train.json", progress=note_time)
    print(f"{times[1] - times[0]:.1f} s", fit.summary(), flush=True)
    scene = rg.Scene(splats=fit.gaussians.requires_grad_(False), background=1.0)
    views = rg.load_capture(folder / "transforms_test.json").views
    # By number, since in the order of names every eighth view would be another set.
    views = sorted(views, key=lambda view: int(Path(view.name).stem.removeprefix("r_")))
    scores = [psnr(scene, view) for view in views]
    print(f"All {len(scores)} test views: {statistics.fmean(scores):.2f} dB")
    print(f"Every eighth: {statistics.fmean(scores[::8]):.2f} dB")


if __name__ == "__main__":
    main()
