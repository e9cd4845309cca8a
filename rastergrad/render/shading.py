"""From fragments of a merged mesh to what its materials and a shader make of them."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from rastergrad import ops
from rastergrad.ops.formulas import xp
from rastergrad.render.camera import Camera
from rastergrad.render.lights import Surface
from rastergrad.render.merged_mesh import Attribute, MergedMesh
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
        if colors is None:
            return self._textured(textures)
        if len(textures) == 1 and textures[0].is_constant:
            tinted = colors.values.to(self.dtype) * textures[0].image.flatten()
            return self._interpolated(Attribute(tinted, colors.faces))
        return self._textured(textures) * self._interpolated(colors)

    @cached_property
    def alpha(self) -> Tensor:  # [B, H, W, 1]
        if not self.mesh.is_translucent:
            return self.mask[..., None].to(self.dtype)
        return xp.clamp(self._textured([m.opacity for m in self.mesh.materials]), 0.0, 1.0)

    @cached_property
    def normal(self) -> Tensor:  # [B, H, W, 3]
        # These two are cached, so they must not be made under `no_grad`.
        flat_normals, to_camera = self.mesh.flat_normals, self.to_camera
        with torch.no_grad():
            facing = self._interpolated(flat_normals), to_camera
        return ops.unit_vectors(self._interpolated(self.mesh.normals), facing)

    @cached_property
    def to_camera(self) -> Tensor:  # [B, H, W, 3]
        """Along the pixel's ray, so it does not depend on where the ray is stopped."""
        rays = self.cameras.rays()[0].to(self.dtype)
        return ops.unit_vectors(-rays).expand(*self.fragments.face.shape, 3)

    @cached_property
    def uv(self) -> tuple[Tensor, Tensor]:  # [B, H, W, 2], [B, H, W, 2, 2]
        values, faces = self.mesh.uv
        return ops.interpolate_with_derivatives(values.to(self.dtype), faces, self.fragments)

    def surface(self) -> Surface:
        specular = self._number([material.specular for material in self.mesh.materials])
        shininess = self._number([material.shininess for material in self.mesh.materials])
        position = ops.interpolate(self.mesh.vertices, self.mesh.faces, self.fragments)
        geometry = position, self.normal, self.to_camera
        return Surface(self.color, *geometry, specular, shininess, *self.uv, self.mask)

    def per_pixel(self, per_face: Tensor) -> Tensor:  # [F] -> [B, H, W]; -1 where empty
        return F.pad(per_face, (0, 1), value=-1)[self.fragments.face]

    def _interpolated(self, attribute: Attribute) -> Tensor:
        return ops.interpolate(attribute.values.to(self.dtype), attribute.faces, self.fragments)

    def _number(self, per_material: list[Tensor]) -> Tensor:  # each [] -> [B, H, W, 1]
        if len(per_material) == 1:
            return per_material[0].to(self.dtype).expand(*self.mask.shape, 1)
        return self._constant(torch.stack(per_material)[:, None])

    def _constant(self, per_material: Tensor) -> Tensor:  # [M, C] -> [B, H, W, C]
        faces = self.mesh.face_materials[:, None].expand(-1, 3)
        return self._interpolated(Attribute(per_material, faces))

    def _textured(self, textures: Sequence[Texture | None]) -> Tensor:
        """Each pixel's lookup in its material's entry of `textures`. None stands for 1."""
        some = next(texture for texture in textures if texture is not None)
        if len(textures) == 1 and not some.is_constant:
            pyramid = self.mesh.pyramid(some)
            return ops.sample_texture(
                pyramid, *self.uv, sampler=some.sampler, bias=some.bias, mask=self.mask
            )
        zeros = some.image.new_zeros(some.channels)
        constants: list[Tensor] = []
        # One lookup serves all the textures that are sampled alike.
        alike: dict[tuple[ops.Sampler, float], dict[Texture, int]] = defaultdict(dict)
        for texture in textures:
            if texture is None or texture.is_constant:
                constants.append(zeros + 1 if texture is None else texture.image.flatten())
            else:
                constants.append(zeros)
                layers = alike[texture.sampler, texture.bias]
                layers.setdefault(texture, len(layers))
        images = []
        if any(constant is not zeros for constant in constants):
            images.append(self._constant(torch.stack(constants)))
        for (sampler, bias), layers in alike.items():
            array = self.mesh.texture_array(tuple(layers))
            numbers = [-1 if texture is None else layers.get(texture, -1) for texture in textures]
            layer = self.per_pixel(self.mesh.by_material(numbers))
            images.append(
                ops.sample_texture(array, *self.uv, sampler=sampler, bias=bias, layer=layer)
            )
        return sum(images[1:], images[0])
