"""Compare texture filters on a checkered floor at a grazing angle: python -m benchmarks.filtering

Prints each filter's RMS error against a 16×16 supersampled render, and draws the docs' picture.
"""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import rastergrad
from rastergrad import ops

ROLLS = (0, 20, 45)
SUPERSAMPLING = 16
FILTERS = {
    "trilinear": ops.Sampler(anisotropy=1),
    "DRTK's rule": ops.Sampler(footprint="screen"),
    "ours": ops.Sampler(),
}
PICTURE = Path(__file__).parents[1] / "docs" / "images" / "filtering.png"


def floor(roll: float, size: tuple[int, int], sampler: ops.Sampler) -> Tensor:  # [H, W]
    """The floor fills the view of a camera that is rolled by `roll` degrees."""
    uv = 200 * torch.tensor([[-1.0, -1.0], [1.0, -1.0], [1.0, 1.0], [-1.0, 1.0]])
    vertices, faces = F.pad(uv, (0, 1)), torch.tensor([[0, 1, 2], [0, 2, 3]])
    squares = torch.arange(256) // 16
    texture = ((squares[:, None] + squares) % 2).float()[..., None]
    sine, cosine = math.sin(math.radians(roll)), math.cos(math.radians(roll))
    camera = rastergrad.Camera.look_at(
        (0.03, 0.0, 1.0), (0.03, 5.0, 0.0), up=(sine, 0.0, cosine), size=size, fov=13.0
    )
    clip = camera.project(vertices)
    return ops.rasterize_textured(clip, faces, size, texture, uv / 2, sampler=sampler).color[
        0, ..., 0
    ]


def supersampled(roll: float, size: tuple[int, int]) -> Tensor:
    fine = SUPERSAMPLING * size[0], SUPERSAMPLING * size[1]
    return F.avg_pool2d(floor(roll, fine, ops.Sampler(footprint="point"))[None], SUPERSAMPLING)[0]


def rms(image: Tensor, truth: Tensor) -> float:
    return float((image - truth).square().mean().sqrt())


def main(size: tuple[int, int] = (128, 128)) -> None:
    rows = []
    for roll in ROLLS:
        truth = supersampled(roll, size)
        images = {name: floor(roll, size, sampler) for name, sampler in FILTERS.items()}
        print(f"{roll:2}°", *(f"{name} {rms(image, truth):.4f}" for name, image in images.items()))
        rows.append(torch.cat([F.pad(i, (2,) * 4, value=1) for i in (*images.values(), truth)], 1))
    sheet = torch.cat(rows).repeat_interleave(2, 0).repeat_interleave(2, 1)
    rastergrad.write_image(PICTURE, sheet[..., None])


if __name__ == "__main__":
    main()
