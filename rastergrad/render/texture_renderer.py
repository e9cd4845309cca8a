"""The renderer of textured meshes."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rastergrad import ops
from rastergrad.ops.core import checks
from rastergrad.ops.triangles.visibility import Cull
from rastergrad.render.camera import Camera
from rastergrad.render.lights import Shader
from rastergrad.render.merged_mesh import MergedMesh
from rastergrad.render.mesh import Mesh
from rastergrad.render.rendering import Rendering, downsampled, stacked
from rastergrad.render.shading import SurfaceImages

# Draws whatever else lies from one clip z/w [B, H, W] to another; None is the camera's own plane.
DrawBetween = Callable[[Tensor | None, Tensor | None], Rendering]


class DrawOptions(NamedTuple):
    shader: Shader | None = None
    layers: int | None = None
    normals: bool = False
    object_ids: bool = False


class TextureRenderer(nn.Module):
    """Draws a mesh with mipmapped, anisotropically filtered textures; unlit without a `shader`.

    Where geometry or camera requires grad, colour, alpha and normals have silhouette gradients.
    Materials with an opacity are peeled until nothing shows through, which waits for the device at
    each layer; a number of `layers` does not wait, and leaves out those behind.
    """

    def __init__(
        self, shader: Shader | None = None, *, supersample: int = 1, layers: int | None = None
    ) -> None:
        super().__init__()
        self.shader, self.supersample, self.layers = shader, supersample, layers

    def forward(self, mesh: Mesh, cameras: Camera, *, normals: bool = False) -> Rendering:
        cameras = cameras.to(mesh.faces.device).supersampled(self.supersample)
        options = DrawOptions(self.shader, self.layers, normals)
        image = draw_mesh(MergedMesh([mesh], [mesh.vertices]), cameras, options)
        return downsampled(image, self.supersample)


class _Layer(NamedTuple):
    image: Rendering
    face: Tensor
    depth: Tensor  # clip z/w
    next_near: Tensor | None  # where the next layer starts; None if nothing shows through


def draw_mesh(
    mesh: MergedMesh, cameras: Camera, options: DrawOptions, between: DrawBetween | None = None
) -> Rendering:
    if options.layers is not None and options.layers < 1:
        raise ValueError(f"render: layers must be at least 1, got {options.layers}")
    # Float64 positions far from the origin are needed only until they are projected.
    dtype = torch.promote_types(mesh.materials[0].texture.image.dtype, torch.float32)
    clip = cameras.project(mesh.vertices).to(dtype)
    if between is None and _is_one_opaque_texture(mesh, options):
        return _draw_fused(mesh.meshes[0], clip, cameras, _cull(mesh), options)
    layers = list(_peel(mesh, clip, cameras, options))
    nears = [None, *(layer.next_near for layer in layers)]
    behind = between(nears[-1], None) if between and nears[-1] is not None else None
    for layer, near in zip(layers[::-1], nears[-2::-1], strict=True):
        image = layer.image if behind is None else stacked(layer.image, behind)
        if between:
            image = stacked(between(near, layer.depth), image)
        # All that changes when this layer's outline moves is now in the image.
        color, alpha, *normals = ops.with_silhouette_gradients(
            [tensor for tensor in (image.color, image.alpha, image.normals) if tensor is not None],
            *(clip, mesh.faces, layer.face),
            in_front=near,
        )
        behind = image._replace(color=color, alpha=alpha, normals=normals[0] if normals else None)
    assert behind is not None
    return behind


def _peel(
    mesh: MergedMesh, clip: Tensor, cameras: Camera, options: DrawOptions
) -> Iterator[_Layer]:
    near: float | Tensor
    (near, far), cull = cameras.depth_bounds, _cull(mesh)
    has_uv = options.shader is not None or any(part.uv is not None for part in mesh.meshes)
    for _ in count() if options.layers is None else range(options.layers):
        fragments = ops.rasterize(
            clip, mesh.faces, cameras.size, near=near, far=far, cull=cull, derivatives=has_uv
        )
        images = SurfaceImages(mesh, fragments, cameras)
        next_near = None
        if mesh.is_translucent:
            # Behind an opacity of 1 nothing shows, but that opacity's gradient depends on it.
            has_opacity = mesh.by_material([m.opacity is not None for m in mesh.materials])
            goes_on = images.per_pixel(has_opacity) > 0
            if not images.alpha.requires_grad:
                goes_on &= images.alpha[..., 0] < 1
            if options.layers is not None or goes_on.any():
                next_near = fragments.behind.where(goes_on, torch.inf)
        yield _Layer(_shaded(images, options), fragments.face, fragments.depth, next_near)
        if next_near is None:
            return
        near = next_near


def _cull(mesh: MergedMesh) -> Cull | Tensor:
    one_sided = [not material.double_sided for material in mesh.materials]
    if all(one_sided) or not any(one_sided):
        return "back" if one_sided[0] else "none"
    return mesh.by_material(one_sided)


def _is_one_opaque_texture(mesh: MergedMesh, options: DrawOptions) -> bool:
    if (
        len(mesh.materials) > 1
        or mesh.is_translucent
        or options.shader is not None
        or options.normals
    ):
        return False
    return mesh.meshes[0].colors is None and not mesh.materials[0].texture.is_constant


def _draw_fused(
    mesh: Mesh, clip: Tensor, cameras: Camera, cull: Cull | Tensor, options: DrawOptions
) -> Rendering:
    (near, far), texture, uv = cameras.depth_bounds, mesh.texture, mesh.uv
    assert uv is not None
    color, alpha, depth, face = ops.rasterize_textured(
        *(clip, mesh.faces, cameras.size, texture.image, uv.to(clip.dtype), mesh.uv_faces),
        sampler=texture.sampler,
        bias=texture.bias,
        near=near,
        far=far,
        cull=cull,
    )
    object_id = face.clamp(max=0) if options.object_ids else None
    return Rendering(color, alpha, cameras.view_depth(depth), None, object_id)


def _shaded(images: SurfaceImages, options: DrawOptions) -> Rendering:
    mesh, fragments = images.mesh, images.fragments
    color, normals = images.color, images.normal if options.normals else None
    if options.shader is not None:
        color = options.shader(images.surface())
        checks.floating("render", "the shader's result", color, (*fragments.face.shape, "C"))
        color = color.where(fragments.mask[..., None], 0.0)
    if mesh.is_translucent:
        color, normals = color * images.alpha, None if normals is None else normals * images.alpha
    object_id = images.per_pixel(mesh.face_objects) if options.object_ids else None
    depth = images.cameras.view_depth(fragments.depth)
    return Rendering(color, images.alpha, depth, normals, object_id)
