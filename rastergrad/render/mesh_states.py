"""Opening the `state_dict`s that version 0.1 stored of loaded models.

Its readers kept vertices split at seams, read no normals, and gave each material its own texture.
"""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from rastergrad.render.parameters import Fields


def migrate_state(mesh: Any, state: Fields, prefix: str) -> None:
    """Give a `Mesh` the layout of `state`, and `state` the fields that it lacks."""
    faces = state.get(f"{prefix}faces")
    if faces is None or faces.shape != mesh.faces.shape:
        return
    vertices = state.get(
        f"{prefix}vertices", state.get(f"{prefix}parametrizations.vertices.0.rest")
    )
    colors = state.get(f"{prefix}colors")
    if vertices is not None and (
        vertices.shape[-2] != mesh.vertices.shape[-2]
        or (colors is not None and (mesh.colors is None or mesh.color_faces is not None))
    ):
        _split(mesh, faces.to(mesh.faces.device), vertices.shape[-2], colors)
    _unshare_textures(mesh, state, prefix)
    added = "normal", "tangent", "opacities", "rest_vertices", "color_faces"
    for name, tensor in mesh.state_dict().items():
        if name.startswith(added) or (name == "colors" and mesh.color_faces is not None):
            state.setdefault(prefix + name, tensor)


def _split(mesh: Any, faces: Tensor, count: int, colors: Tensor | None) -> None:
    def at_vertices(values: Tensor, indices: Tensor | None) -> Tensor:
        corners = values.detach()[mesh.faces if indices is None else indices]
        return corners.new_zeros(count, values.shape[1]).index_put((faces,), corners)

    shape = mesh.vertices if mesh.rest_vertices is None else mesh.rest_vertices
    fields = {"vertices": at_vertices(shape, None), "faces": faces, "uv_faces": mesh.uv_faces}
    for name in "normal", "tangent":
        if (values := getattr(mesh, f"{name}s")) is not None:
            indices = getattr(mesh, f"{name}_faces")
            fields |= {
                f"{name}s": values,
                f"{name}_faces": mesh.faces if indices is None else indices,
            }
    if colors is not None:
        fields |= {"colors": colors.detach().clone(), "color_faces": None}
        if mesh.opacities is not None:
            fields["opacities"] = at_vertices(mesh.opacities, mesh.color_faces)
    before = dict(mesh.named_parameters(recurse=False))
    mesh.update(**fields)
    # An optimiser may hold the parameters already.
    for name, parameter in before.items():
        if isinstance(resized := getattr(mesh, name), nn.Parameter):
            parameter.data = resized.data
            mesh.register_parameter(name, parameter)


def _unshare_textures(mesh: Any, state: Fields, prefix: str) -> None:
    images: dict[nn.Module, Tensor] = {}
    for index, material in enumerate(mesh.materials):
        for name, texture in list(material.named_children()):
            image = state.get(f"{prefix}materials.{index}.{name}.image")
            if image is not None and not torch.equal(images.setdefault(texture, image), image):
                setattr(material, name, deepcopy(texture))
