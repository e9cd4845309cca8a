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
    image: Tensor,
    vertices: Tensor,
    faces: Tensor,
    face: Tensor,
    weights: Tensor,
    positions: Tensor | None,
    limit: float,
) -> Tensor:
    """`edge_grad_estimator`. The gradient goes by way of the `positions` [N, 3, H, W], if any.

    `limit` caps it where surfaces cut at a flat angle.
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
    image, positions = image.movedim(1, -1), positions.movedim(1, -1).flatten(0, 2)
    (result,) = silhouettes.portable(options, clip, faces, face, None, image, positions=positions)
    return (result.permute(0, 3, 1, 2).contiguous(),)


_edges = Op("planar_edge_gradients", Options, portable, f"{__name__}_kernels")
