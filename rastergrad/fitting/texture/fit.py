"""From a mesh and a capture to a textured mesh."""

import math
import statistics
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from rastergrad.display.progress import Progress, quietly
from rastergrad.files.captures import Capture, load_capture
from rastergrad.files.errors import FileError, PathLike
from rastergrad.files.meshes import load_geometry
from rastergrad.files.views import View
from rastergrad.fitting.normalized_mesh import NormalizedMesh
from rastergrad.fitting.ranks import Ranks
from rastergrad.fitting.texture.agreement import Agreement, check_agreement, lines_up
from rastergrad.fitting.texture.asset import (
    deformed,
    sheet_of_vertex_colors,
    with_texture,
    with_vertex_colors,
)
from rastergrad.fitting.texture.measurement import measure
from rastergrad.fitting.texture.outputs import Outputs
from rastergrad.fitting.texture.previews import previews
from rastergrad.fitting.texture.refinement.cameras import in_other_world
from rastergrad.fitting.texture.refinement.placement import misplacement
from rastergrad.fitting.texture.refinement.refine import Refinement, refine
from rastergrad.fitting.texture.refinement.verdict import agree_closely
from rastergrad.fitting.texture.results import TextureFit
from rastergrad.fitting.texture.solver import Solver
from rastergrad.fitting.texture.survey import survey
from rastergrad.fitting.unwrapping.atlas import GIVEN, MOST_PAGES, Atlas, make_atlas
from rastergrad.fitting.unwrapping.graphs import segment_reduce
from rastergrad.ops import checks
from rastergrad.render.mesh import Mesh

SMALLEST_SIZE, LARGEST_SIZE = 16, 16384
_LARGEST_DEFAULT_ON_CPU, _LARGEST_DEFAULT = 4096, 8192
# Photos with more pixels than this across a texel are scaled down, which also stops aliasing.
_MOST_PIXELS_PER_TEXEL = 1.6
_POOR_PSNR = 18.0  # of thumbnails, in which rough scans of real scenes reach 22 and more


class _Options(NamedTuple):
    size: int | None
    pages: int | None
    refine_shape: bool
    vertex_colors: bool
    hold_out: int | None

    def checked(self) -> "_Options":
        limits = {"size": (SMALLEST_SIZE, LARGEST_SIZE), "pages": (1, MOST_PAGES)}
        for name, (least, most) in limits.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise ValueError(f"fit_texture: {name} must be from {least} to {most}, got {value}")
        if self.hold_out is not None and self.hold_out < 2:
            raise ValueError(f"fit_texture: hold_out must be at least 2, got {self.hold_out}")
        return self


def fit_texture(
    mesh: Mesh | PathLike,
    capture: Capture | PathLike,
    output: PathLike | None = None,
    *,
    size: int | None = None,
    pages: int | None = None,
    refine_shape: bool = False,
    vertex_colors: bool = False,
    jpeg: bool = False,
    save_cameras: PathLike | None = None,
    hold_out: int | None = None,
    masks: PathLike | None = None,
    device: torch.device | str | None = None,
    group: "dist.ProcessGroup | None" = None,
    progress: Progress | None = None,
) -> TextureFit:
    """Fit a texture to the photos, and correct their cameras. See also `Capture.from_tensors`.

    The texture has `pages` of `size` × `size`, by default as many and as large as the photos
    support. `refine_shape` also moves the vertices, and divides long edges. With `vertex_colors`
    the result has those in place of a texture. `hold_out` leaves the last of every so many photos
    out of the fit, to measure it by. `masks` goes to `load_capture`.

    `output` is a .glb or .obj file to write, with an HTML report beside it, and its texture is a
    PNG unless `jpeg`. `save_cameras` is a folder for the corrected cameras as a COLMAP model.

    `device` defaults to CUDA if there is one. The ranks of `group` share the views, and all get the
    result. Its mesh is on the device of the given one, and no gradient flows through the fit.
    """
    options = _Options(size, pages, refine_shape, vertex_colors, hold_out).checked()
    device = checks.device(
        "fit_texture", device or ("cuda" if torch.cuda.is_available() else "cpu")
    )
    ranks = Ranks(group)
    model, cameras = (None if path is None else Path(path) for path in (output, save_cameras))
    outputs = Outputs(model, cameras, jpeg, vertex_colors)
    outputs.check()  # before a large mesh is read
    mesh, capture, sources = _loaded(mesh, capture, masks)
    outputs.check([*sources, *capture.files], capture.views)
    # Refinement takes gradients of its own, which inference mode would refuse.
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        fit, pictures = _fit(mesh, capture, options, device, ranks, progress or quietly)
        if not ranks.is_first:
            return fit
        return replace(fit, files=outputs.write(fit, pictures() if outputs.model else {}))


def _loaded(
    mesh: Mesh | PathLike, capture: Capture | PathLike, masks: PathLike | None
) -> tuple[Mesh, Capture, list[Path]]:
    sources: list[Path] = []
    if not isinstance(mesh, Mesh):
        mesh, sources = load_geometry(mesh)
    if mesh.batched or not len(mesh.faces):
        raise ValueError(f"fit_texture: mesh must be one shape with faces, got {mesh.extra_repr()}")
    if not isinstance(capture, Capture):
        capture = load_capture(capture, masks=masks)
    elif masks is not None:
        raise ValueError("fit_texture: masks needs a capture's path; a Capture has its own")
    if not capture.views:
        raise ValueError("fit_texture: the capture has no photos")
    return mesh, capture, sources


def _fit(
    mesh: Mesh,
    capture: Capture,
    options: _Options,
    device: torch.device,
    ranks: Ranks,
    progress: Progress,
) -> tuple[TextureFit, Callable[[], dict[str, Tensor]]]:
    """The result, and what draws its pictures."""
    geometry = NormalizedMesh(mesh, device)
    agreement = ranks.once(lambda: check_agreement(geometry, capture))
    views, hold_out = _agreeing_views(capture, agreement), options.hold_out
    held_out = set(views[hold_out - 1 :: hold_out] if hold_out else ())
    faults, density = survey(geometry, views, held_out, ranks, progress)
    unusable = _unusable(capture, views, faults, held_out)
    given = [view for view, fault in zip(views, faults, strict=True) if not fault]

    progress("Laying out the texture", 0, 1)
    largest = _LARGEST_DEFAULT_ON_CPU if device.type == "cpu" else _LARGEST_DEFAULT
    layout = partial(make_atlas, mesh, geometry, density, options.size, options.pages, largest)
    atlas = ranks.once(lambda: layout().to("cpu")).to(device)
    if mesh.uv is not None and atlas.origin != GIVEN and not options.vertex_colors:
        warnings.warn(f"the mesh is {atlas.origin}", stacklevel=3)
    progress("Laying out the texture", 1, 1)

    fitted = [view for view in given if view not in held_out]
    refined = refine(
        mesh, geometry, atlas, fitted, density, ranks, progress, wants_shape=options.refine_shape
    )
    shape = refined.shape.geometry() if options.refine_shape else refined.shape.rest
    distance = misplacement(mesh, refined.world_from_mesh)

    def is_aligned() -> bool:
        return lines_up(shape, refined.views) or agree_closely(refined.atlas, shape, refined.views)

    # Photos that lined up, and that nothing has moved, need no second look.
    is_proven = agreement.is_convincing and refined.is_unchanged
    if not (refined.is_placed and (is_proven or ranks.once(is_aligned))):
        warnings.warn(
            "the photos line up poorly on the mesh even after their alignment; it may be too far "
            "out of place, or the poses wrong",
            stacklevel=3,
        )
    elif distance:
        moved = "it is moved there" if options.refine_shape else "the cameras are moved to it"
        warnings.warn(
            f"the mesh stands {distance:.1%} of its size off the photos; {moved}", stacklevel=3
        )
    scale = _photo_scale(geometry, atlas, density)
    solver = Solver(shape, refined.atlas, ranks.share(refined.views), scale, ranks)
    sheet, seen = solver.solve(largest, progress)

    if options.refine_shape:
        offsets = refined.shape.offsets * shape.unit
        mesh, atlas = deformed(refined.mesh, offsets, refined.world_from_mesh), refined.atlas
        geometry = NormalizedMesh(mesh, device)
    else:
        seen = segment_reduce(seen, refined.parents, "mean")
    given, views = _in_results_world(given, fitted, refined, moves_mesh=options.refine_shape)
    if options.vertex_colors:
        painted = with_vertex_colors(mesh, geometry, atlas, sheet)
        sheet = sheet_of_vertex_colors(painted, geometry, atlas)  # so that those are measured
    else:
        painted = with_texture(mesh, geometry, atlas, sheet)
    photos = measure(geometry, atlas, sheet, ranks.share(views), ranks.share(given), progress)
    fit = TextureFit(
        painted,
        ranks.collect(photos),
        capture.skipped | unusable,
        float((seen * geometry.areas).nansum() / geometry.areas.nansum()),
        atlas.origin,
        Capture(views),
        distance,
    )
    psnr = statistics.fmean(photo.coarse_psnr for photo in fit.photos if not photo.held_out)
    if psnr < _POOR_PSNR and not options.vertex_colors:  # which a coarse mesh cannot hold
        warnings.warn(
            f"renders match the photos poorly ({psnr:.1f} dB even in small); is the mesh in the "
            "cameras' frame and scale?",
            stacklevel=3,
        )
    return fit, partial(previews, geometry, atlas, sheet, seen, views)


def _unusable(
    capture: Capture, views: Sequence[View], faults: Sequence[str], held_out: set[View]
) -> dict[str, str]:
    """The `faults` by the photos' names, if enough photos have none."""
    unusable = {view.name: fault for view, fault in zip(views, faults, strict=True) if fault}
    usable = [view for view, fault in zip(views, faults, strict=True) if not fault]
    # One or two of many cameras can catch a mesh by chance.
    if held_out.issuperset(usable) or len(usable) < min(len(views) / 4, 3):
        causes = " or ".join(sorted(set(unusable.values())))
        count = f"{len(unusable)} of {len(views)}"
        raise _disagreement(
            capture, f"in {count} photos {causes}; is it in the cameras' frame and scale?"
        )
    for name, cause in unusable.items():
        warnings.warn(f"{name} is skipped: {cause}", stacklevel=4)
    return unusable


def _in_results_world(
    given: Sequence[View], fitted: Sequence[View], refined: Refinement, *, moves_mesh: bool
) -> tuple[list[View], list[View]]:
    """The `given` views, and the same with the corrections of those that were `fitted`."""
    if moves_mesh:
        before = list(given)
        after = [in_other_world(view, refined.world_from_mesh.inverse()) for view in refined.views]
    else:
        before = [in_other_world(view, refined.world_from_mesh) for view in given]
        after = refined.views
    corrected = dict(zip(fitted, after, strict=True))
    return before, [corrected.get(view, moved) for view, moved in zip(given, before, strict=True)]


def _agreeing_views(capture: Capture, agreement: Agreement) -> Sequence[View]:
    """The views in the mesh's world."""
    world_from_mesh, fault, _ = agreement
    if fault:
        raise _disagreement(capture, fault)
    if world_from_mesh is None:
        return capture.views
    return [in_other_world(view, world_from_mesh) for view in capture.views]


def _disagreement(capture: Capture, cause: str) -> ValueError:
    if capture.sources:
        return FileError(capture.sources[-1], cause)
    return ValueError(f"fit_texture: {cause}")


def _photo_scale(geometry: NormalizedMesh, atlas: Atlas, density: Tensor) -> float:
    """By how much the photos can be scaled down before the texture would notice."""
    seen = density > 0
    texels = float(atlas.areas[seen].sum()) * atlas.size**2
    pixels = float((geometry.areas * density**2).sum())
    return min(_MOST_PIXELS_PER_TEXEL * math.sqrt(texels / pixels), 1.0)
