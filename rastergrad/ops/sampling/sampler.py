"""The settings of a texture lookup."""

from typing import Literal, NamedTuple

from rastergrad.ops import checks

Filter = Literal["nearest", "bilinear", "bicubic"]
Wrap = Literal["zeros", "border", "reflection", "repeat"]
FootprintRule = Literal["ellipse", "screen", "point"]

MAX_ANISOTROPY = 16
# How many texels a filter reads along each axis.
SUPPORT = {"nearest": 1, "bilinear": 2, "bicubic": 4}


class Sampler(NamedTuple):
    """How a texture is read. Each distinct sampler is compiled once on CUDA.

    `anisotropy` is the most taps that a pixel takes; 1 gives trilinear filtering. `footprint` says
    where they go. "ellipse" follows the pixel's true shape in the texture and changes continuously.
    "screen" is DRTK's rule, which follows the longer screen axis, changes in steps, and gives the
    derivatives no gradient. "point" ignores the derivatives, so the level is the bias.
    """

    filter: Filter = "bilinear"
    wrap_u: Wrap = "repeat"
    wrap_v: Wrap = "repeat"
    anisotropy: int = 8
    footprint: FootprintRule = "ellipse"
    blend_levels: bool = True  # or read only the finer of the two nearest levels
    align_corners: bool = False  # UV 0 and 1 are the outer texels' centres, not their edges
    all_taps: bool = False  # "screen" only: always take `anisotropy` taps
    shorten_taps: bool = False  # "screen" only: draw taps in where the pyramid ends too soon
    apron: bool = False  # each level has a ring of texels outside UV 0 to 1, as cube faces do

    def checked(self, where: str) -> "Sampler":
        checks.choice(where, "filter", self.filter, Filter)
        checks.choice(where, "wrap", self.wrap_u, Wrap)
        checks.choice(where, "wrap", self.wrap_v, Wrap)
        checks.choice(where, "footprint", self.footprint, FootprintRule)
        if not isinstance(self.anisotropy, int) or not 1 <= self.anisotropy <= MAX_ANISOTROPY:
            raise ValueError(
                f"{where}: anisotropy must be an integer from 1 to {MAX_ANISOTROPY}, "
                f"got {self.anisotropy!r}"
            )
        return self


DEFAULT_SAMPLER = Sampler()
