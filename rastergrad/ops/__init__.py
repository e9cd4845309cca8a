"""Tensors in, tensors out. Each op runs as Triton kernels on CUDA and as PyTorch code elsewhere."""

from rastergrad.ops.core.op import use_schedule
from rastergrad.ops.sampling.lookup import sample_texture
from rastergrad.ops.sampling.pyramid import Pyramid, mip_pyramid
from rastergrad.ops.sampling.sampler import Sampler
from rastergrad.ops.transforms.transform import transform_points
from rastergrad.ops.triangles.interpolation import interpolate, interpolate_with_derivatives
from rastergrad.ops.triangles.rasterization import Fragments, rasterize
from rastergrad.ops.triangles.textured import TexturedImage, rasterize_textured

__all__ = [
    "Fragments",
    "Pyramid",
    "Sampler",
    "TexturedImage",
    "interpolate",
    "interpolate_with_derivatives",
    "mip_pyramid",
    "rasterize",
    "rasterize_textured",
    "sample_texture",
    "transform_points",
    "use_schedule",
]
