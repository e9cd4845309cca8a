"""Gradients through visibility, by DRTK's rules."""

from torch import Tensor

from rastergrad.compat.drtk import pixel_space
from rastergrad.compat.drtk.vertices import checked_with_faces, to_clip
from rastergrad.ops import checks
from rastergrad.ops.runtime.op import Op
from rastergrad.ops.runtime.shortcuts import shortcut
from rastergrad.ops.triangles import interpolation, silhouettes
from rastergrad.ops.triangles.silhouettes import Options


@shortcut
def with_edge_gradients(
    image: Tensor,  # [N, C, H, W]
    vertices: Tensor,  # [N, V, 3] column, row and depth
    faces: Tensor,  # [F, 3] or [N, F, 3]
    face: Tensor,  # [N, H, W] as rasterized
    weights: Tensor,  # [N, 3, H, W]
    positions: Tensor | None,  # [N, 3, H, W] `vertices` under `weights`
    limit: float,  # of the gradient where surfaces cut at a flat angle
) -> Tensor:
    """The same `image`, which now gives `vertices` the gradient of moving occlusion boundaries.

    If there are `positions`, it goes by way of them.
    """
    where = "edge_grad_estimator"
    vertices = checks.geometry(where, "v_pix", vertices, ("N", "V", 3))
    vertices, faces = checked_with_faces(where, "v_pix", vertices, faces, face)
    batch, height, width = face.shape
    checks.floating(where, "img", image, (batch, "C", height, width))
    weights = checks.geometry(where, "bary_img", weights, (batch, 3, height, width)).detach()
    vertices = vertices if positions is None else vertices.detach()
    options = Options(limit, drtk=True)
    return _edges(options, image, positions, vertices, faces, face, weights)[0]


def portable(
    options: Options, image: Tensor, positions: Tensor | None, *geometry: Tensor
) -> tuple[Tensor]:
    vertices, faces, face, weights = geometry
    if positions is None:
        planar = interpolation.Options(planar=True)
        positions, _ = interpolation.portable(planar, vertices, faces, face, weights, None)
    clip = to_clip(pixel_space.flat, vertices.detach(), *face.shape[1:])
    (result,) = silhouettes.portable(
        *(options, clip, faces, face, None, image.permute(0, 2, 3, 1)),
        positions=positions.permute(0, 2, 3, 1).flatten(0, 2),
    )
    return (result.permute(0, 3, 1, 2).contiguous(),)


_edges = Op("planar_edge_gradients", Options, portable, f"{__name__}_kernels")
