"""Any number of placed meshes as one, which is what gets rasterized."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from rastergrad import ops
from rastergrad.render.joining import integers_on, join_rows, owners_of_rows
from rastergrad.render.mesh import Mesh
from rastergrad.render.texture import Texture


class Attribute(NamedTuple):
    values: Tensor  # [N, C] or [B, N, C]
    faces: Tensor  # [F, 3]


class MergedMesh:
    """Lives for one render. Each property is joined when it is first needed."""

    def __init__(self, meshes: Sequence[Mesh], vertices: Tensor) -> None:
        """`vertices` are those of all the meshes, in world space."""
        self.meshes, self.vertices = meshes, vertices
        self.faces = self._joined_faces([Attribute(mesh.vertices, mesh.faces) for mesh in meshes])
        self.materials = [material for mesh in meshes for material in mesh.materials]
        self._by_material: dict[tuple[int, ...], Tensor] = {}
        self._levels: dict[Texture | tuple[Texture, ...], Any] = {}  # for all peeled layers
        self.is_translucent = any(material.opacity is not None for material in self.materials)

    @property
    def batched(self) -> list[Tensor]:
        """The tensors that differ from view to view."""
        textures = [t for m in self.materials for t in (m.texture, m.opacity) if t is not None]
        images = [image for texture in textures if (image := texture.image).dim() == 4]
        return [self.vertices, *images] if self.vertices.dim() == 3 else images

    @cached_property
    def uv(self) -> Attribute:
        for mesh in self.meshes:
            if mesh.uv is None:
                mesh.check_materials()  # a texture's image may have been replaced
        return self._joined(
            [
                _everywhere(mesh, mesh.faces.new_zeros(2, dtype=torch.float32))
                if mesh.uv is None or mesh.uv_faces is None
                else Attribute(mesh.uv, mesh.uv_faces)
                for mesh in self.meshes
            ]
        )

    @cached_property
    def colors(self) -> Attribute | None:
        if all(mesh.colors is None for mesh in self.meshes):
            return None
        return self._joined(
            [
                _everywhere(mesh, mesh.faces.new_ones(mesh.channels, dtype=torch.float32))
                if mesh.colors is None
                else Attribute(mesh.colors, mesh.faces)
                for mesh in self.meshes
            ]
        )

    @cached_property
    def flat_normals(self) -> Attribute:
        numbers = torch.arange(len(self.faces), device=self.faces.device, dtype=torch.int32)
        return Attribute(
            ops.face_normals(self.vertices, self.faces), numbers[:, None].expand(-1, 3)
        )

    @cached_property
    def normals(self) -> Attribute:
        smooth = Attribute(ops.vertex_normals(self.vertices, self.faces), self.faces)
        if all(mesh.smooth for mesh in self.meshes):
            return smooth
        flat, is_smooth = self.flat_normals, self._by_mesh([mesh.smooth for mesh in self.meshes])
        faces = self.faces.where(is_smooth[:, None] > 0, flat.faces + self.vertices.shape[-2])
        return Attribute(join_rows([smooth.values, flat.values]), faces)

    @cached_property
    def face_materials(self) -> Tensor:  # [F] into `materials`
        if len(self.materials) == len(self.meshes):
            return self.face_objects
        firsts = list(accumulate((len(mesh.materials) for mesh in self.meshes), initial=0))
        own = [
            torch.zeros_like(mesh.faces[:, 0])
            if mesh.face_materials is None
            else mesh.face_materials
            for mesh in self.meshes
        ]
        return torch.cat(own) + self._by_mesh(firsts)

    @cached_property
    def face_objects(self) -> Tensor:  # [F] into `meshes`
        return owners_of_rows(self.vertices.device, [mesh.faces.shape[0] for mesh in self.meshes])

    def by_material(self, values: Sequence[int]) -> Tensor:  # [F] int32
        """Each face's entry in `values`, which has one for each material."""
        if (key := tuple(values)) not in self._by_material:
            self._by_material[key] = integers_on(self.faces.device, values)[self.face_materials]
        return self._by_material[key]

    def pyramid(self, texture: Texture) -> ops.Pyramid:
        if texture not in self._levels:
            self._levels[texture] = ops.mip_pyramid(texture.image)
        return cast(ops.Pyramid, self._levels[texture])

    def texture_array(self, textures: tuple[Texture, ...]) -> ops.TextureArray:
        if textures not in self._levels:
            self._levels[textures] = ops.texture_array([texture.image for texture in textures])
        return cast(ops.TextureArray, self._levels[textures])

    def _by_mesh(self, values: Sequence[int]) -> Tensor:  # [F] int32
        return integers_on(self.vertices.device, values)[self.face_objects]

    def _joined(self, parts: Sequence[Attribute]) -> Attribute:
        """From one part for each mesh."""
        return Attribute(join_rows([part.values for part in parts]), self._joined_faces(parts))

    def _joined_faces(self, parts: Sequence[Attribute]) -> Tensor:
        if len(parts) == 1:
            return parts[0].faces
        firsts = list(accumulate((part.values.shape[-2] for part in parts), initial=0))
        return torch.cat([part.faces for part in parts]) + self._by_mesh(firsts)[:, None]


def _everywhere(mesh: Mesh, value: Tensor) -> Attribute:
    return Attribute(value[None], torch.zeros_like(mesh.faces))
