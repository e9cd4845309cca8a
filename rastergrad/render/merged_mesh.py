"""Any number of placed meshes as one, which is what gets rasterized."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from rastergrad.render.mesh import Mesh, face_normals, vertex_normals


class Attribute(NamedTuple):
    values: Tensor  # [N, C] or [B, N, C]
    faces: Tensor  # [F, 3]


class MergedMesh:
    """Lives for one render. Each property is joined when it is first needed."""

    def __init__(self, meshes: Sequence[Mesh], vertices: Sequence[Tensor]) -> None:
        """`vertices` are those of the meshes, in world space."""
        self.meshes = meshes
        self.parts = [Attribute(v, mesh.faces) for v, mesh in zip(vertices, meshes, strict=True)]
        self.vertices, self.faces = _joined(self.parts)
        self.materials = [material for mesh in meshes for material in mesh.materials]
        self._by_material: dict[tuple[int, ...], Tensor] = {}
        self.is_translucent = any(material.opacity is not None for material in self.materials)

    @property
    def batched(self) -> list[Tensor]:
        """The tensors that differ from view to view."""
        textures = [t for m in self.materials for t in (m.texture, m.opacity) if t is not None]
        images = [image for texture in textures if (image := texture.image).dim() == 4]
        return [self.vertices, *images] if self.vertices.dim() == 3 else images

    @cached_property
    def uv(self) -> Attribute:
        return _joined(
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
        return _joined(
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
        return Attribute(face_normals(self.vertices, self.faces), numbers[:, None].expand(-1, 3))

    @cached_property
    def normals(self) -> Attribute:
        smooth = Attribute(vertex_normals(self.vertices, self.faces), self.faces)
        if all(mesh.smooth for mesh in self.meshes):
            return smooth
        values, faces = _joined([smooth, self.flat_normals])
        is_smooth = self._per_face([mesh.smooth for mesh in self.meshes])
        smooth_faces, flat_faces = faces.tensor_split(2)
        return Attribute(values, smooth_faces.where(is_smooth[:, None] > 0, flat_faces))

    @cached_property
    def face_materials(self) -> Tensor:  # [F] into `materials`
        firsts = list(accumulate((len(mesh.materials) for mesh in self.meshes), initial=0))
        own = [
            torch.zeros_like(mesh.faces[:, 0])
            if mesh.face_materials is None
            else mesh.face_materials
            for mesh in self.meshes
        ]
        return torch.cat(own) + self._per_face(firsts[:-1])

    @cached_property
    def face_objects(self) -> Tensor:  # [F] into `meshes`
        return self._per_face(range(len(self.meshes)))

    def by_material(self, values: Sequence[int]) -> Tensor:  # [F] int32
        """Each face's entry in `values`, which has one for each material."""
        if (key := tuple(values)) not in self._by_material:
            # Filled on the device, because a copy from the host would wait for it.
            table = torch.stack([self.faces.new_full((), value) for value in values])
            self._by_material[key] = table[self.face_materials]
        return self._by_material[key]

    def _per_face(self, values: Sequence[int]) -> Tensor:
        pairs = zip(self.meshes, values, strict=True)
        return torch.cat([mesh.faces.new_full((len(mesh.faces),), value) for mesh, value in pairs])


def _everywhere(mesh: Mesh, value: Tensor) -> Attribute:
    return Attribute(value[None], torch.zeros_like(mesh.faces))


def _joined(parts: Sequence[Attribute]) -> Attribute:
    if len(parts) == 1:
        return parts[0]
    firsts = accumulate((part.values.shape[-2] for part in parts), initial=0)
    faces = torch.cat([part.faces + first for part, first in zip(parts, firsts, strict=False)])
    return Attribute(join_rows([part.values for part in parts]), faces)


def join_rows(tensors: Sequence[Tensor]) -> Tensor:
    """Join [N, C] and [B, N, C] along N, repeating those that have no batch if any has one."""
    batch = torch.broadcast_shapes(*(tensor.shape[:-2] for tensor in tensors))
    return torch.cat([tensor.expand(*batch, -1, -1) for tensor in tensors], -2)
