"""From fragments of a merged mesh to what its materials and a shader make of them."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from rastergrad import ops
from rastergrad.ops.formulas import xp
from rastergrad.ops.runtime.schedules import is_differentiated
from rastergrad.render.attributes import Attribute
from rastergrad.render.camera import Camera
from rastergrad.render.cutouts import Cutout, as_cutout, unpremultiplied
from rastergrad.render.lights import Surface
from rastergrad.render.merged_mesh import MergedMesh
from rastergrad.render.texture import Texture


class SurfaceImages:
    """Images of one layer's surface, zero where it is empty. Each is made when first needed."""

    def __init__(self, mesh: MergedMesh, fragments: ops.Fragments, cameras: Camera) -> None:
        self.mesh, self.fragments, self.cameras = mesh, fragments, cameras
        self.dtype = fragments.barycentrics.dtype

    @cached_property
    def mask(self) -> Tensor:  # [B, H, W] bool
        return self.fragments.mask

    @cached_property
    def color(self) -> Tensor:  # [B, H, W, C]
        textures, colors = [material.texture for material in self.mesh.materials], self.mesh.colors
        if colors is not None and len(textures) == 1 and textures[0].is_constant:
            tinted = colors.values.to(self.dtype) * textures[0].image.flatten()
            return self._interpolated(Attribute(tinted, colors.faces))
        if not any(self._cutouts):
            color = self._textured(textures)
        else:
            color = unpremultiplied(self._filtered_cutouts)
            if not all(self._cutouts):
                others = [None if c else t for t, c in zip(textures, self._cutouts, strict=True)]
                color = color + self._textured(others)
        return color if colors is None else color * self._interpolated(colors)

    @cached_property
    def alpha(self) -> Tensor:  # [B, H, W, 1]
        opacities = [material.opacity for material in self.mesh.materials]
        if not any(opacities):
            alpha = self.mask[..., None].to(self.dtype)
        elif all(cutout and cutout.has_exact_opacity for cutout in self._cutouts):
            alpha = self._filtered_cutouts[..., -1:]
            if not is_differentiated(*self.uv, *(each.image for each in opacities if each)):
                alpha = alpha.detach()  # from the colours that were looked up with it
        else:
            alpha = self._textured(opacities, absent=1.0)
        if self.mesh.opacities is not None:
            alpha = alpha * self._interpolated(self.mesh.opacities)
        return xp.clamp(alpha, 0.0, 1.0) if self.mesh.is_translucent else alpha

    @cached_property
    def position(self) -> Tensor:  # [B, H, W, 3]
        return ops.interpolate(self.mesh.vertices, self.mesh.faces, self.fragments)

    @cached_property
    def normal(self) -> Tensor:  # [B, H, W, 3]
        # These two are cached, so they must not be made under `no_grad`.
        flat_normals, to_camera = self.mesh.flat_normals, self._along_rays
        with torch.no_grad():
            facing = self._interpolated(flat_normals), to_camera
        return ops.unit_vectors(self._interpolated(self.mesh.normals), facing)

    @cached_property
    def to_camera(self) -> Tensor:  # [B, H, W, 3]
        """Along the pixel's ray, but differentiated as seen from a point fixed on the surface."""
        cameras, along_rays = self.cameras, self._along_rays
        moving = self.mesh.vertices, cameras.camera_from_world, cameras.focal, cameras.center
        if cameras.projection != "perspective" or not is_differentiated(*moving):
            return along_rays
        offset = (cameras.position[:, None, None] - self.position).to(self.dtype)
        from_surface = ops.unit_vectors(offset)
        return along_rays.detach() + (from_surface - from_surface.detach())

    @cached_property
    def uv(self) -> tuple[Tensor, Tensor]:  # [B, H, W, 2], [B, H, W, 2, 2]
        values, faces = self.mesh.uv
        return ops.interpolate_with_derivatives(values.to(self.dtype), faces, self.fragments)

    def surface(self) -> Surface:
        specular = self._number([material.specular for material in self.mesh.materials])
        shininess = self._number([material.shininess for material in self.mesh.materials])
        uv, uv_derivatives = self.uv
        return Surface(
            color=self.color,
            position=self.position,
            normal=self.normal,
            to_camera=self.to_camera,
            specular=specular,
            shininess=shininess,
            uv=uv,
            uv_derivatives=uv_derivatives,
            mask=self.mask,
        )

    def per_pixel(self, per_face: Tensor) -> Tensor:  # [F] -> [B, H, W]; -1 where empty
        return F.pad(per_face, (0, 1), value=-1)[self.fragments.face]

    @cached_property
    def _along_rays(self) -> Tensor:  # [B, H, W, 3] towards the camera
        rays = self.cameras.rays()[0].to(self.dtype)
        return ops.unit_vectors(-rays).expand(*self.fragments.face.shape, 3)

    @cached_property
    def _cutouts(self) -> list[Cutout | None]:  # for each material
        return [
            self.mesh.once(("cutout", each.texture, each.opacity), partial(as_cutout, each))
            if each.opacity
            else None
            for each in self.mesh.materials
        ]

    @cached_property
    def _filtered_cutouts(self) -> Tensor:  # [B, H, W, C + 1]
        return self._textured(self._cutouts)

    def _interpolated(self, attribute: Attribute) -> Tensor:
        return ops.interpolate(attribute.values.to(self.dtype), attribute.faces, self.fragments)

    def _number(self, per_material: list[Tensor]) -> Tensor:  # each [] -> [B, H, W, 1]
        if len(per_material) == 1:
            return per_material[0].to(self.dtype).expand(*self.mask.shape, 1)
        return self._constant(torch.stack(per_material)[:, None])

    def _constant(self, per_material: Tensor) -> Tensor:  # [M, C] -> [B, H, W, C]
        faces = self.mesh.face_materials[:, None].expand(-1, 3)
        return self._interpolated(Attribute(per_material, faces))

    def _textured(self, textures: Sequence[Texture | Cutout | None], absent: float = 0.0) -> Tensor:
        """Each pixel's lookup in its material's entry of `textures`, or else `absent`."""
        some = next(texture for texture in textures if texture is not None)
        if len(textures) == 1 and not some.is_constant:
            pyramid = self.mesh.once(some, partial(ops.mip_pyramid, some.image))
            return ops.sample_texture(
                pyramid, *self.uv, sampler=some.sampler, bias=some.bias, mask=self.mask
            )
        zeros = some.image.new_zeros(some.image.shape[-1])
        constants: list[Tensor] = []
        # One lookup serves all the textures that are sampled alike.
        alike: dict[tuple[ops.Sampler, float], dict[Texture | Cutout, int]] = defaultdict(dict)
        for texture in textures:
            if texture is None:
                constants.append(zeros + absent if absent else zeros)
            elif texture.is_constant:
                constants.append(texture.image.flatten())
            else:
                constants.append(zeros)
                layers = alike[texture.sampler, texture.bias]
                layers.setdefault(texture, len(layers))
        images = []
        if any(constant is not zeros for constant in constants):
            images.append(self._constant(torch.stack(constants)))
        for (sampler, bias), layers in alike.items():
            join = partial(ops.texture_array, [texture.image for texture in layers])
            array = self.mesh.once(tuple(layers), join)
            numbers = [-1 if texture is None else layers.get(texture, -1) for texture in textures]
            layer = self.per_pixel(self.mesh.by_material(numbers))
            images.append(
                ops.sample_texture(array, *self.uv, sampler=sampler, bias=bias, layer=layer)
            )
        return sum(images[1:], images[0])
