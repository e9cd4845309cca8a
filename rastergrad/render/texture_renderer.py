"""The renderer of textured meshes."""

import torch
from torch import Tensor, nn

from rastergrad import ops
from rastergrad.render.camera import Camera
from rastergrad.render.mesh import Mesh
from rastergrad.render.rendering import Rendering


class TextureRenderer(nn.Module):
    """Draws a mesh unlit, with mipmapped, anisotropically filtered textures."""

    def forward(self, mesh: Mesh, cameras: Camera) -> Rendering:
        cameras = cameras.to(mesh.vertices.device)
        texture = mesh.materials[0].texture
        # Float64 positions far from the origin are needed only until they are projected.
        clip = cameras.project(mesh.vertices).to(
            torch.promote_types(texture.image.dtype, torch.float32)
        )
        near, far = cameras.depth_bounds
        if mesh.uv is not None and mesh.face_materials is None and mesh.colors is None:
            color, alpha, depth, _ = ops.rasterize_textured(
                clip,
                mesh.faces,
                cameras.size,
                texture.image,
                mesh.uv.to(clip.dtype),
                mesh.uv_faces,
                sampler=texture.sampler,
                bias=texture.bias,
                near=near,
                far=far,
                cull="none" if mesh.materials[0].double_sided else "back",
            )
            return Rendering(color, alpha, cameras.view_depth(depth))
        fragments = ops.rasterize(
            clip, mesh.faces, cameras.size, near=near, far=far, derivatives=mesh.uv is not None
        )
        alpha = fragments.mask[..., None].to(clip.dtype)
        return Rendering(
            _surface_color(mesh, fragments), alpha, cameras.view_depth(fragments.depth)
        )


def _surface_color(mesh: Mesh, fragments: ops.Fragments) -> Tensor:  # [B, H, W, C]
    if mesh.uv is None or mesh.uv_faces is None:
        uv, derivatives = torch.zeros_like(fragments.barycentrics), None
    else:
        uv, derivatives = ops.interpolate_with_derivatives(mesh.uv, mesh.uv_faces, fragments)
    material = fragments.face.clamp(max=0)
    if mesh.face_materials is not None:
        material = mesh.face_materials[fragments.face].where(fragments.mask, -1)
    color = sum(
        m.texture(uv, derivatives, mask=material == i) for i, m in enumerate(mesh.materials)
    )
    assert isinstance(color, Tensor)
    if mesh.colors is not None:
        color = color * ops.interpolate(mesh.colors, mesh.faces, fragments)
    return color
