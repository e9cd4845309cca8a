"""Textures, and the materials that are made of them."""

from collections.abc import Sequence

from torch import Tensor

from rastergrad import ops
from rastergrad.ops import checks
from rastergrad.ops.sampling.sampler import Filter, Wrap
from rastergrad.render.parameters import Holder, as_floats, hold


class Texture(Holder):
    """A trainable image in linear light, and how it is sampled. UV (0, 0) is its top left.

    `wrap` is one rule, or one for u and one for v. `anisotropy` is the most taps that a pixel
    takes, and 1 gives trilinear filtering. `bias` is added to the mip level.
    """

    image: Tensor  # [H, W, C], or [B, H, W, C] with one image for each view

    def __init__(
        self,
        image: Tensor,
        *,
        filter: Filter = "bilinear",
        wrap: Wrap | tuple[Wrap, Wrap] = "repeat",
        anisotropy: int = 8,
        bias: float = 0.0,
    ) -> None:
        super().__init__()
        checks.floating("Texture", "image", image, ("H", "W", "C"), ("B", "H", "W", "C"))
        checks.image_size("Texture", "image", image.shape[-3:-1])
        hold(self, "image", image, trainable=True)
        wrap_u, wrap_v = (wrap, wrap) if isinstance(wrap, str) else wrap
        self.sampler = ops.Sampler(filter, wrap_u, wrap_v, anisotropy).checked("Texture")
        self.bias = bias

    @classmethod
    def constant(cls, color: Sequence[float] | Tensor, size: tuple[int, int] = (1, 1)) -> "Texture":
        """A texture of `size` (height, width) that is `color` [C] everywhere."""
        return cls(as_floats(color).repeat(*size, 1))

    @property
    def channels(self) -> int:
        return self.image.shape[-1]

    @property
    def is_constant(self) -> bool:
        """Whether it is one texel that every lookup gives."""
        wraps = self.sampler.wrap_u, self.sampler.wrap_v
        return self.image.shape[:-1].numel() == 1 and "zeros" not in wraps

    def forward(
        self,
        uv: Tensor,  # [B, H, W, 2]
        uv_derivatives: Tensor | None = None,  # [B, H, W, 2, 2]
        *,
        mask: Tensor | None = None,  # [B, H, W] bool
    ) -> Tensor:  # [B, H, W, C]
        return ops.sample_texture(
            self.image, uv, uv_derivatives, sampler=self.sampler, bias=self.bias, mask=mask
        )

    def extra_repr(self) -> str:
        return f"{list(self.image.shape)}, {self.sampler.filter}"


class Material(Holder):
    """What a face is made of: a colour, and optionally a one-channel opacity.

    Colour is not premultiplied here. A material that is not `double_sided` is seen only from the
    side on which its corners run counter-clockwise. Under lights, `specular` is the strength of its
    highlights and `shininess` their Blinn-Phong exponent; both are frozen at first.
    """

    specular: Tensor  # []
    shininess: Tensor  # []

    def __init__(
        self,
        texture: Texture | Tensor,
        *,
        opacity: Texture | Tensor | None = None,
        double_sided: bool = True,
        specular: Tensor | float = 0.0,
        shininess: Tensor | float = 32.0,
        name: str = "",
    ) -> None:
        super().__init__()
        texture = Texture(texture) if isinstance(texture, Tensor) else texture
        opacity = Texture(opacity) if isinstance(opacity, Tensor) else opacity
        if opacity is not None and opacity.channels != 1:
            raise ValueError(f"Material: opacity must have 1 channel, got {opacity.channels}")
        self.texture, self.opacity = texture, opacity
        self.double_sided, self.name = double_sided, name
        for field, value in ("specular", specular), ("shininess", shininess):
            value = checks.geometry("Material", field, as_floats(value), ())
            hold(self, field, value.to(texture.image.device), trainable=False)

    def extra_repr(self) -> str:
        return f"name={self.name!r}, double_sided={self.double_sided}"
