"""The files that a fit writes, none of which replaces an input or another model's."""

from collections.abc import Sequence
from pathlib import Path

from rastergrad.files.atomic import check_writable, write_files
from rastergrad.files.errors import FileError
from rastergrad.files.meshes import encode_mesh
from rastergrad.files.obj_writer import usual_side_files
from rastergrad.fitting.reports import report_path
from rastergrad.fitting.texture.report import report_page
from rastergrad.fitting.texture.results import TextureFit


def check_output(model: Path, inputs: Sequence[Path] = ()) -> None:
    if model.suffix.lower() not in (".glb", ".obj"):
        raise FileError(model, "a textured mesh is written as .glb or .obj")
    sides = usual_side_files(model, [".mtl", ".png"]) if model.suffix.lower() == ".obj" else []
    check_writable([model, *sides], inputs)


def write_fit(model: Path, fit: TextureFit) -> list[Path]:
    """Gives what was written: the model, its report, and whatever else it consists of."""
    files = {report_path(model): report_page(fit, model.name), **encode_mesh(model, fit.mesh)}
    write_files(files)
    return list(dict.fromkeys([model, *files]))
