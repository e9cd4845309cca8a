import re
import runpy
from pathlib import Path

import pytest
import synthetic
import torch

import rastergrad

ROOT = Path(__file__).parents[2]


@pytest.fixture
def gain_of(monkeypatch, capsys, tmp_path):
    """Runs an example, and gives the decibels by which it reports to have improved."""

    def run(name, *arguments):
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments), "-o", str(tmp_path / "out")])
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        assert len(list((tmp_path / "out").glob("*.png"))) == 1
        before, after = map(float, re.findall(r"(\S+) dB", capsys.readouterr().out))
        return after - before

    return run


def test_the_u_net_learns_a_colour_that_the_cloud_lacks(gain_of, tmp_path):
    ball, cameras = rastergrad.sphere(3), synthetic.cameras(4, 32)
    red = rastergrad.Mesh(
        ball.vertices, ball.faces, colors=torch.tensor(synthetic.RED).repeat(642, 1)
    )
    capture = synthetic.write_capture(
        tmp_path / "capture", cameras, synthetic.photograph(red, cameras)
    )
    rastergrad.save_points(tmp_path / "grey.ply", rastergrad.PointCloud(ball.vertices))
    assert (
        gain_of("neural_points.py", tmp_path / "grey.ply", capture, "--steps=40", "--reduce=1") > 1
    )


def test_the_volume_learns_the_marble(gain_of):
    assert gain_of("feature_volume.py", "--steps=16", "--size=32") > 1


@pytest.mark.parametrize("page", ["grid-sample.md", "sparse.md"])
def test_the_manual_runs(page):
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL
    )
    assert blocks
    exec("\n".join(blocks), {})
