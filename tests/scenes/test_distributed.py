import subprocess
import sys

import torch
from torch.nn.parallel import DistributedDataParallel

import rastergrad as rg


def check_on_this_rank(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    cameras = rg.Camera.look_at([(0, 1, 4), (4, 1, 0)], size=(16, 16))

    def gradients(wrap, views):
        scene = rg.Scene(
            ball=rg.sphere(1), lights=[rg.DirectionalLight((1, 1, 1))]
        ).requires_grad_()
        model = wrap(scene)
        for _ in range(2):
            model(cameras[views]).color.square().mean().backward()
        return [parameter.grad for parameter in scene.parameters()]

    shared = gradients(DistributedDataParallel, rank)
    torch.testing.assert_close(shared, gradients(lambda scene: scene, slice(None)))
    torch.distributed.destroy_process_group()


def test_two_ranks_get_the_gradient_of_all_views(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    commands = [[sys.executable, __file__, str(rank), tmp_path / "store"] for rank in range(2)]
    ranks = [subprocess.Popen(command) for command in commands]
    assert [rank.wait(120) for rank in ranks] == [0, 0]


if __name__ == "__main__":
    check_on_this_rank(int(sys.argv[1]), sys.argv[2])
