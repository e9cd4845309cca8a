"""Triangle meshes."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from rastergrad.ops import checks
from rastergrad.render.parameters import Holder, hold
from rastergrad.render.texture import Material, Texture

DEFAULT_GREY = 0.6


class Mesh(Holder):
    """Triangles with their UVs and materials. A surface's colour is its texture times `colors`.

    Give one `texture`, or `materials` with each face's index among them. With neither, the mesh
    shows its `colors`, or else grey. Textures and `colors` are trainable. Geometry is frozen until
    `mesh.vertices.requires_grad_()`. `uv_faces` defaults to `faces`. Normals blend across the
    vertices that faces share, unless `smooth` is false.
    """

    vertices: Tensor  # [V, 3], or [B, V, 3] with one shape for each view
    faces: Tensor  # [F, 3] int32
    uv: Tensor | None  # [T, 2]
    uv_faces: Tensor | None  # [F, 3] int32
    colors: Tensor | None  # [V, C] linear light
    face_materials: Tensor | None  # [F] int32; None with one material

    def __init__(
        self,
        vertices: Tensor,
        faces: Tensor,
        *,
        uv: Tensor | None = None,
        uv_faces: Tensor | None = None,
        texture: Texture | Tensor | None = None,
        materials: Sequence[Material] | None = None,
        face_materials: Tensor | None = None,
        colors: Tensor | None = None,
        smooth: bool = True,
    ) -> None:
        super().__init__()
        self.smooth = smooth
        vertices = checks.geometry("Mesh", "vertices", vertices, ("V", 3), ("B", "V", 3))
        hold(self, "vertices", vertices, trainable=False)
        self._hold_indices("faces", faces, ("F", 3), vertices.shape[-2])

        if uv is not None:
            uv = checks.geometry("Mesh", "uv", uv, ("T", 2))
            uv_faces = faces if uv_faces is None else uv_faces
        elif uv_faces is not None:
            raise ValueError("Mesh: uv_faces needs uv, got None")
        hold(self, "uv", uv, trainable=False)
        self._hold_indices("uv_faces", uv_faces, (len(faces), 3), 0 if uv is None else len(uv))

        if colors is not None:
            checks.floating("Mesh", "colors", colors, (vertices.shape[-2], "C"))
        hold(self, "colors", colors, trainable=True)

        if materials is None:
            materials = [Material(self._sole_texture(texture))]
        elif texture is not None:
            raise ValueError("Mesh: give texture or materials, got both")
        self.materials = cast(Sequence[Material], nn.ModuleList(materials))
        self.check_materials()
        if face_materials is None and len(materials) > 1:
            raise ValueError(f"Mesh: {len(materials)} materials need face_materials, got None")
        self._hold_indices("face_materials", face_materials, (len(faces),), len(materials))
        if len(materials) == 1:
            self.face_materials = None

    @property
    def texture(self) -> Texture:
        """The texture of a mesh with one material. It can be assigned to."""
        return self._sole_material().texture

    def __setattr__(self, name: str, value: Any) -> None:
        # `nn.Module` would register a module under this name instead of calling a setter.
        if name == "texture":
            self._sole_material().texture = self._sole_texture(value).to(self.vertices.device)
            self.check_materials()
        else:
            super().__setattr__(name, value)

    @property
    def channels(self) -> int:
        return self.materials[0].texture.channels

    @property
    def bounds(self) -> Tensor:  # [2, 3] least and greatest corner
        return bounding_box(self.vertices)

    def extra_repr(self) -> str:
        return f"{self.vertices.shape[-2]} vertices, {len(self.faces)} faces"

    def _hold_indices(
        self, name: str, indices: Tensor | None, shape: tuple[int | str, ...], count: int
    ) -> None:
        if indices is not None:
            checks.integer("Mesh", name, indices, shape)
            checks.index_range("Mesh", name, indices, count)
            indices = indices.to(self.vertices.device, torch.int32).contiguous()
        self.register_buffer(name, indices)

    def _sole_material(self) -> Material:
        if len(self.materials) != 1:
            raise ValueError(
                f"Mesh: texture needs one material, got {len(self.materials)}; use materials"
            )
        return self.materials[0]

    def _sole_texture(self, texture: Texture | Tensor | None) -> Texture:
        if texture is not None:
            return texture if isinstance(texture, Texture) else Texture(texture)
        if self.colors is None:
            return Texture.constant([DEFAULT_GREY] * 3).to(self.vertices.device)
        white = Texture.constant([1.0] * self.colors.shape[1])
        return white.to(self.vertices.device).requires_grad_(False)

    def check_materials(self) -> None:
        channels = {material.texture.channels for material in self.materials}
        if self.colors is not None:
            channels.add(self.colors.shape[1])
        if len(channels) != 1 or not self.materials:
            raise ValueError(
                f"Mesh: textures and colors must have one channel count, got {sorted(channels)}"
            )
        textures = [module for module in self.modules() if isinstance(module, Texture)]
        if self.uv is None and not all(texture.is_constant for texture in textures):
            raise ValueError("Mesh: a texture that is not one constant texel needs uv, got None")


def bounding_box(points: Tensor) -> Tensor:
    """The least and greatest corner [2, 3] of the finite ones of `points` [..., 3]."""
    points = points.detach().reshape(-1, 3)
    points = points[points.isfinite().all(1)]
    return torch.stack(points.aminmax(dim=0)) if len(points) else points.new_zeros(2, 3)
