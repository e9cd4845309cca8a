"""Differentiable rendering of textured meshes and point clouds for PyTorch."""

from rastergrad import ops
from rastergrad.render.camera import Camera
from rastergrad.render.mesh import Mesh
from rastergrad.render.point_cloud import PointCloud
from rastergrad.render.rendering import Rendering
from rastergrad.render.texture import Material, Texture
from rastergrad.render.texture_renderer import TextureRenderer

__all__ = [
    "Camera",
    "Material",
    "Mesh",
    "PointCloud",
    "Rendering",
    "Texture",
    "TextureRenderer",
    "ops",
]
