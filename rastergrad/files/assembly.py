"""From the arrays that a file holds to a checked `Mesh`, and back."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rastergrad.files.images import split_alpha
from rastergrad.ops.sampling.sampler import Filter, Wrap
from rastergrad.render.mesh import Mesh, bounding_box
from rastergrad.render.mesh_fields import DEFAULT_GREY
from rastergrad.render.texture import Material, Texture

WHITE = 1.0, 1.0, 1.0
# float32 will do if it moves no point by more than this share of the model's size.
_ROUNDING_ALLOWED = 1e-5


def positions_tensor(positions: np.ndarray) -> Tensor:  # [V, 3]
    """float32, unless the model is so far from the origin that it would lose its shape."""
    exact = torch.from_numpy(np.ascontiguousarray(positions))
    rounded = exact.float()
    if exact.dtype != torch.float64 or not len(exact):
        return rounded
    low, high = bounding_box(exact)
    lost = (rounded - exact).nan_to_num(posinf=torch.inf).abs().max()
    return exact if lost > _ROUNDING_ALLOWED * (high - low).norm() else rounded


def check_indices(what: str, indices: np.ndarray, count: int, first: int = 0) -> None:
    """`first` is the number that the file's format gives to index 0."""
    wrong = (indices < 0) | (indices >= count)
    if wrong.any():
        raise ValueError(
            f"{what} index {indices[wrong][0] + first} is out of range: there are {count}"
        )


def plain_color(colored_vertices: bool) -> Sequence[float]:
    """The colour of faces without a material."""
    return WHITE if colored_vertices else [DEFAULT_GREY] * 3


def make_material(
    name: str,
    color: Sequence[float],  # [3] linear light
    image: Tensor | None = None,  # [H, W, C] linear light, multiplied by `color`
    opacity: Tensor | None = None,  # [H, W, 1]
    *,
    wrap: Wrap | tuple[Wrap, Wrap] = "repeat",
    filter: Filter = "bilinear",
    double_sided: bool = True,
) -> Material:
    factor = torch.tensor(color, dtype=torch.float32).view(1, 1, 3)
    image = factor if image is None else split_alpha(image)[0] * factor
    if opacity is None or bool((opacity >= 1).all()):
        cover = None
    else:
        cover = Texture(opacity.clone(), wrap=wrap, filter=filter)
    texture = Texture(image, wrap=wrap, filter=filter)
    return Material(texture, opacity=cover, double_sided=double_sided, name=name)


def make_mesh(
    vertices: np.ndarray,  # [V, 3]
    faces: np.ndarray,  # [F, 3]
    materials: Sequence[Material],
    face_materials: np.ndarray,  # [F]
    uv: np.ndarray | None = None,  # [T, 2], origin top left
    uv_faces: np.ndarray | None = None,  # [F, 3]
    colors: Tensor | None = None,  # [V, 3] linear light
) -> Mesh:
    if not len(faces):
        raise ValueError("holds no faces; is it a point cloud, or truncated?")
    if not np.isfinite(vertices).all():
        raise ValueError(f"vertex {np.isfinite(vertices).all(1).argmin()} (from 0) is not finite")

    def indices(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(np.int32))

    mesh = Mesh(
        positions_tensor(vertices),
        indices(faces),
        uv=None if uv is None else torch.from_numpy(uv.astype(np.float32)),
        uv_faces=None if uv_faces is None else indices(uv_faces),
        materials=materials,
        face_materials=indices(face_materials),
        colors=colors,
    )
    if colors is not None and uv is None and len(materials) == 1:
        mesh.texture.requires_grad_(False)  # as in a `Mesh` that is given only colours
    return mesh


def flip_v(uv: np.ndarray) -> np.ndarray:
    """Between our UVs [T, 2] and those of OBJ and PLY, whose origin is the bottom left."""
    return np.stack([uv[:, 0], 1 - uv[:, 1]], 1)


def as_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()


def faces_by_material(mesh: Mesh) -> list[np.ndarray]:
    """The indices of each material's faces."""
    if mesh.face_materials is None:
        return [np.arange(len(mesh.faces))]
    owners = as_array(mesh.face_materials)
    return [np.flatnonzero(owners == index) for index in range(len(mesh.materials))]


def is_constant(texture: Texture) -> bool:
    return texture.image.shape[:2] == (1, 1)
