"""Synthetic photos, to fit a model to."""

import torch

from rastergrad.files.captures import Capture
from rastergrad.render.mesh import Mesh
from rastergrad.render.texture_renderer import TextureRenderer
from rastergrad.scenes.framing import cameras_around


def photograph(mesh: Mesh, views: int = 24, size: int = 256) -> Capture:
    """Unlit, square photos from all sides. Their masks are the mesh's silhouettes."""
    cameras, render = cameras_around(mesh.vertices, views, size), TextureRenderer()
    with torch.no_grad():
        images = (render(mesh, cameras[view]) for view in range(views))
        # A photo's colour is not premultiplied.
        photos = [torch.cat([i.color / i.alpha.clamp(min=1e-6), i.alpha], -1) for i in images]
    return Capture.from_tensors(cameras, torch.cat(photos).cpu())
