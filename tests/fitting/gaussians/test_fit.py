import commands
import pytest
import synthetic
import torch

import rastergrad as rg
from rastergrad.cli import main
from rastergrad.fitting.gaussians.population import Population
from rastergrad.fitting.gaussians.training import Exposures
from rastergrad.fitting.ranks import Ranks

BRIEFLY = "--steps", "4", "--budget", "64", "--size", "16", "--device", "cpu"


@pytest.fixture
def scan():
    cameras = synthetic.cameras(8, 16)
    return cameras, synthetic.photograph(synthetic.sphere(synthetic.pattern()), cameras)


@pytest.fixture
def capture(workspace, scan):
    synthetic.write_capture(workspace / "capture", *scan)
    return "capture"


def test_a_fit_learns_views_that_it_was_not_shown(scan):
    capture = rg.Capture.from_tensors(*scan)
    first, last = (
        rg.fit_gaussians(capture, steps=steps, budget=200, hold_out=8, device="cpu")
        for steps in (1, 60)
    )
    assert last.psnr(held_out=True) > first.psnr(held_out=True) + 5
    assert len(first.gaussians.positions) < len(last.gaussians.positions) <= 200


def test_what_is_masked_has_no_effect(scan):
    (cameras, photos), masks = scan, torch.ones(8, 16, 16)
    masks[:, :6] = 0
    spoiled = photos.where(masks[..., None] > 0, torch.rand_like(photos))
    fits = [
        rg.fit_gaussians(
            rg.Capture.from_tensors(cameras, each, masks), steps=3, budget=64, device="cpu"
        )
        for each in (photos, spoiled)
    ]
    assert all(map(torch.equal, *(fit.gaussians.parameters() for fit in fits)))


def test_gains_find_the_exposures_and_keep_their_mean():
    exposures, truth = Exposures(2, torch.device("cpu"), Ranks()), torch.tensor([1.1, 1 / 1.1])
    for step in range(300):
        (exposures.gain(step % 2) - 1.02 * truth[step % 2]).square().sum().backward()
        exposures.step()
    assert exposures.logs.exp()[:, 0].tolist() == pytest.approx(truth.tolist(), abs=0.03)
    assert exposures.logs.sum(0).abs().max() < 1e-6


def test_refining_drops_the_faint_and_doubles_the_pulled_within_the_budget():
    cloud = rg.PointCloud(torch.randn(5, 3), radii=torch.tensor([0.001, 0.2, 0.001, 0.2, 0.2]))
    start = rg.Gaussians.from_points(cloud)
    start.opacity_logits[4] = -9
    population = Population(start, 1.0, 1.0, Ranks())
    sum(0 * field.sum() for field in population.fields.values()).backward()
    population.step(0.0)
    pulls = torch.tensor([0.5, 0.4, 0.3, 0, 0.9])[:, None].expand(5, 2)
    population.note_gradients(pulls, torch.ones(5, dtype=torch.bool), (2, 2))
    population.refine(budget=6)
    scales = population.gaussians().scales[:, 0].sort().values
    assert scales.tolist() == pytest.approx([0.0005] * 3 + [0.1 / 1.6] * 2 + [0.1])


def test_the_command_writes_splats_and_a_report(capture, workspace, capsys):
    assert main(["fit-gaussians", capture, "-o", "a.ply", "--hold-out", "4", *BRIEFLY]) == 0
    assert "Held-out photos (2)" in capsys.readouterr().out
    assert rg.load_gaussians("a.ply").degree == 3
    assert (workspace / "a.html").read_text("utf-8").count("<figure>") == 8
    assert main(["fit-gaussians", capture, "-o", "a.spz", *BRIEFLY]) == 1
    assert "written as .ply" in capsys.readouterr().err


def test_an_interruption_keeps_the_earlier_output(capture, workspace):
    def interrupt(step, done, total):
        if step == "Training":
            raise KeyboardInterrupt

    (workspace / "a.ply").write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        rg.fit_gaussians(capture, "a.ply", size=16, budget=64, progress=interrupt)
    assert (workspace / "a.ply").read_text() == "earlier"


@pytest.mark.slow
def test_two_processes_share_the_photos(capture, workspace):
    command = "-m", "rastergrad.cli", "fit-gaussians", capture, "-o", "a.ply", *BRIEFLY
    commands.run("torchrun", "--nproc-per-node", "2", *command)
    assert (workspace / "a.html").read_text("utf-8").count("<td>fitted</td>") == 8
    assert rg.load_gaussians("a.ply").positions.isfinite().all()
