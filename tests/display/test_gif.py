import pytest
import torch
from PIL import Image

import rastergrad as rg


def test_a_gif_holds_its_frames_in_srgb(tmp_path):
    frames = [torch.full((4, 6, 3), value) for value in (0.0, 0.5)]
    rg.write_gif(tmp_path / "new/loop.gif", iter(frames), seconds=1)
    with Image.open(tmp_path / "new/loop.gif") as animation:
        animation.seek(1)
        assert (animation.n_frames, animation.info["duration"]) == (2, 500)
        assert animation.convert("RGB").getpixel((5, 3)) == (188, 188, 188)


@pytest.mark.parametrize(
    ("name", "sides", "message"),
    [("a.gif", [], "needs frames"), ("a.png", [2], "as a .gif"), ("a.gif", [2, 3], "each frame")],
)
def test_a_bad_gif_is_not_written(tmp_path, name, sides, message):
    with pytest.raises(ValueError, match=message):
        rg.write_gif(tmp_path / name, [torch.zeros(side, side, 3) for side in sides])
    assert not list(tmp_path.iterdir())
