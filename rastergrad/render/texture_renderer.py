"""The renderer of textured meshes."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rastergrad import ops
from rastergrad.ops import checks
from rastergrad.ops.runtime.upload import is_capturing
from rastergrad.ops.triangles.fragments import just_behind
from rastergrad.ops.triangles.visibility import Cull
from rastergrad.render.camera import Camera
from rastergrad.render.draw_options import DrawOptions, drawing_cameras
from rastergrad.render.lights import Shader
from rastergrad.render.merged_mesh import MergedMesh
from rastergrad.render.mesh import Mesh
from rastergrad.render.rendering import Layer, Rendering, finished, stacked
from rastergrad.render.shading import SurfaceImages

# Draws whatever else lies from one clip z/w [B, H, W] to another; None is the camera's own plane.
DrawBetween = Callable[[Tensor | None, Tensor | None], Layer]


class TextureRenderer(nn.Module):
    """Draws a mesh with mipmapped, anisotropically filtered textures; unlit without a `shader`.

    Where geometry or camera requires grad, the images have the gradients of moving outlines.
    Materials with an opacity are peeled until nothing shows through, which waits for the device at
    each layer; a number of `layers` does not wait, and leaves out those behind.
    """

    def __init__(
        self, shader: Shader | None = None, *, supersample: int = 1, layers: int | None = None
    ) -> None:
        super().__init__()
        self.shader, self.supersample, self.layers = shader, supersample, layers

    def forward(self, mesh: Mesh, cameras: Camera, *, normals: bool = False) -> Rendering:
        merged = MergedMesh([mesh], mesh.vertices)
        options = DrawOptions(self.shader, self.layers, self.supersample, normals)
        cameras = drawing_cameras(cameras, options, merged.faces.device, merged.batched)
        return draw_mesh(merged, cameras, options)


class _Peeled(NamedTuple):
    layer: Layer
    face: Tensor
    depth: Tensor  # clip z/w
    shows_through: Tensor | None  # `depth`, but infinite where opaque; None if opaque everywhere


def draw_mesh(
    mesh: MergedMesh, cameras: Camera, options: DrawOptions, between: DrawBetween | None = None
) -> Rendering:
    """`cameras` come from `drawing_cameras`."""
    # Float64 positions far from the origin are needed only until they are projected.
    dtype = torch.promote_types(mesh.materials[0].texture.image.dtype, torch.float32)
    clip = cameras.project(mesh.vertices).to(dtype)
    is_one_layer = between is None and not mesh.is_translucent
    if not _is_one_opaque_texture(mesh, options) or 1:
        peeled = list(_peel(mesh, clip, cameras, options))
    near, far = cameras.depth_bounds

    *in_fronts, last = None, *(each.shows_through for each in peeled)
    behind = between(just_behind(last), None) if between and last is not None else None
    for (layer, face, depth, _), in_front in zip(peeled[::-1], in_fronts[::-1], strict=True):
        images = [image for image in (layer.depth, layer.color, layer.alpha, layer.normals) if image is not None]
        distance, color, alpha, *normals = ops.with_motion_gradients(
            images, clip, mesh.faces, face, near=near, far=far, linear_depth=cameras.linear_depth, silhouettes=is_one_layer
        )
        layer = Layer(color, alpha, distance * alpha if mesh.is_translucent else distance, normals[0] if normals else None, layer.object_id)
        if is_one_layer:
            return finished(layer, options.supersample)
        layer = layer if behind is None else stacked(layer, behind)
        if between:
            layer = stacked(
                between(None if in_front is None else just_behind(in_front), depth), layer
            )
        # All that changes when this layer's outline moves is now in the image.
        images = [image for image in layer[:4] if image is not None]
        color, alpha, depth, *normals = ops.with_silhouette_gradients(
            images, clip, mesh.faces, face, near=near, far=far, in_front=in_front
        )
        behind = Layer(color, alpha, depth, normals[0] if normals else None, layer.object_id)
    assert behind is not None
    return finished(behind, options.supersample)


def _peel(
    mesh: MergedMesh, clip: Tensor, cameras: Camera, options: DrawOptions
) -> Iterator[_Peeled]:
    near: float | Tensor
    (near, far), near_face, cull = cameras.depth_bounds, None, _cull(mesh)
    if mesh.is_translucent and options.layers is None and is_capturing(clip.device):
        raise ValueError("render: in a CUDA graph, materials with an opacity need layers, got None")
    has_uv = options.shader is not None or any(part.uv is not None for part in mesh.meshes)
    for _ in count() if options.layers is None else range(options.layers):
        fragments = ops.rasterize(
            *(clip.detach(), mesh.faces, cameras.size),
            near=near,
            far=far,
            cull=cull,
            near_face=near_face,
            derivatives=has_uv,
        )
        images, shows_through = SurfaceImages(mesh, fragments, cameras), None
        if mesh.is_translucent:
            # Behind an opacity of 1 nothing shows, but that opacity's gradient depends on it.
            has_opacity, goes_on = [m.opacity is not None for m in mesh.materials], images.mask
            if not all(has_opacity):
                goes_on = images.per_pixel(mesh.by_material(has_opacity)) > 0
            if not images.alpha.requires_grad:
                goes_on = goes_on & (images.alpha[..., 0] < 1)
            goes_on = torch.nn.functional.max_pool2d(goes_on.float(), 3, 1, 1) > 0
            if options.layers is not None or goes_on.any():
                shows_through = fragments.depth.detach().where(goes_on, torch.inf)
        yield _Peeled(_shaded(images, options), fragments.face, fragments.depth, shows_through)
        if shows_through is None:
            return
        near, near_face = shows_through, fragments.face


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


def _draw_fused(mesh: MergedMesh, clip: Tensor, cameras: Camera, whole: bool) -> ops.TexturedImage:
    """If this is the `whole` picture, the op also gives it linear depth and moving outlines."""
    (near, far), texture, (uv, uv_faces) = cameras.depth_bounds, mesh.materials[0].texture, mesh.uv
    return ops.rasterize_textured(
        *(clip, mesh.faces, cameras.size, texture.image, uv.to(clip.dtype), uv_faces),
        sampler=texture.sampler,
        bias=texture.bias,
        near=near,
        far=far,
        cull=_cull(mesh),
        linear_depth=cameras.linear_depth if whole else None,
        silhouettes=whole,
    )


def _shaded(images: SurfaceImages, options: DrawOptions) -> Layer:
    mesh, fragments = images.mesh, images.fragments
    color, normals = images.color, images.normal if options.normals else None
    if options.shader is not None:
        color = options.shader(images.surface())
        checks.floating("render", "the shader's result", color, (*fragments.face.shape, "C"))
        color = color.where(images.mask[..., None], 0.0)
    depth = images.cameras.view_depth(fragments.depth)[..., None]
    if mesh.is_translucent:
        color = color * images.alpha
        normals = None if normals is None else normals * images.alpha
    object_id = images.per_pixel(mesh.face_objects) if options.object_ids else None
    return Layer(color, images.alpha, depth, normals, object_id)
