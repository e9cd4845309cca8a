"""Tensors in, tensors out. Each op runs as Triton kernels on CUDA and as PyTorch code elsewhere."""

from rastergrad.ops.core.op import use_schedule
from rastergrad.ops.points.compositing import composite
from rastergrad.ops.points.rasterization import PointFragments, rasterize_points
from rastergrad.ops.points.spacing import point_spacing
from rastergrad.ops.points.splatting import PointImage, splat_points
from rastergrad.ops.sampling.lookup import sample_texture
from rastergrad.ops.sampling.pyramid import Pyramid, mip_pyramid
from rastergrad.ops.sampling.sampler import Sampler
from rastergrad.ops.transforms.transform import transform_points
from rastergrad.ops.triangles.interpolation import interpolate, interpolate_with_derivatives
from rastergrad.ops.triangles.rasterization import Fragments, rasterize
from rastergrad.ops.triangles.textured import TexturedImage, rasterize_textured

__all__ = [
    "Fragments",
    "PointFragments",
    "PointImage",
    "Pyramid",
    "Sampler",
    "TexturedImage",
    "composite",
    "interpolate",
    "interpolate_with_derivatives",
    "mip_pyramid",
    "point_spacing",
    "rasterize",
    "rasterize_points",
    "rasterize_textured",
    "sample_texture",
    "splat_points",
    "transform_points",
    "use_schedule",
]
