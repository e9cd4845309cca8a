"""Differentiable rendering of textured meshes and point clouds for PyTorch."""

from rastergrad import ops
from rastergrad.render.camera import Camera
from rastergrad.render.mesh import Mesh
from rastergrad.render.point_cloud import PointCloud
from rastergrad.render.point_renderer import PointRenderer
from rastergrad.render.rendering import Rendering
from rastergrad.render.texture import Material, Texture
from rastergrad.render.texture_renderer import TextureRenderer
from rastergrad.scenes.files.captures import Capture, load_capture
from rastergrad.scenes.files.errors import FileError
from rastergrad.scenes.files.images import read_image, write_image
from rastergrad.scenes.files.meshes import load_mesh, save_mesh
from rastergrad.scenes.files.points import load_points, save_points
from rastergrad.scenes.files.srgb import linear_to_srgb, srgb_to_linear
from rastergrad.scenes.fitting.fit import fit_texture
from rastergrad.scenes.fitting.results import TextureFit

__all__ = [
    "Camera",
    "Capture",
    "FileError",
    "Material",
    "Mesh",
    "PointCloud",
    "PointRenderer",
    "Rendering",
    "Texture",
    "TextureFit",
    "TextureRenderer",
    "fit_texture",
    "linear_to_srgb",
    "load_capture",
    "load_mesh",
    "load_points",
    "ops",
    "read_image",
    "save_mesh",
    "save_points",
    "srgb_to_linear",
    "write_image",
]
