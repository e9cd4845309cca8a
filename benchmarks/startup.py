"""Time the import and the first render of a new process: python -m benchmarks.startup"""

import argparse
import os
import subprocess
import sys
import tempfile

PROGRAM = """
import sys, time, torch
device = sys.argv[1]
torch.ones(1, device=device).sum().item()
times = [time.perf_counter()]
import rastergrad
times.append(time.perf_counter())
ball = rastergrad.sphere(3)
mesh = rastergrad.Mesh(
    ball.vertices, ball.faces, uv=ball.vertices[:, :2], texture=torch.rand(1024, 1024, 3)
)
scene = rastergrad.Scene(ball=mesh).to(device)
cameras = rastergrad.Camera.orbit(mesh.bounds, 1)
times.append(time.perf_counter())
color = scene.render(cameras).color
color.flatten()[0].item()
times.append(time.perf_counter())
color.sum().backward()
mesh.texture.image.grad.flatten()[0].item()
times.append(time.perf_counter())
loading, _, forward, backward = (end - start for start, end in zip(times, times[1:]))
print(f"import {loading:.3f} s, first render {forward:.2f} s, first backward {backward:.2f} s")
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        for state in "cold", "warm", "warm":
            print(f"{state} kernel cache:", end=" ", flush=True)
            command = [sys.executable, "-c", PROGRAM, args.device]
            subprocess.run(command, env={**os.environ, "TRITON_CACHE_DIR": cache}, check=True)


if __name__ == "__main__":
    main()
