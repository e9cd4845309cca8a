import torch
import torch.nn.functional as F
from exercises import EXERCISES
from harness import outputs_and_gradients

from rastergrad import ops


def test_blinn_phong_is_the_textbook_formula(device):
    def plain(color, normal, to_camera, to_light, specular, shininess):
        cosine = (normal * F.normalize(to_camera + to_light, dim=-1)).sum(-1, True).clamp(min=1e-6)
        return (color + specular * cosine**shininess) * (normal * to_light).sum(-1, True).relu()

    _, inputs = EXERCISES["blinn_phong"]("cpu", 4)
    found = [t.cpu() for t in outputs_and_gradients(ops.blinn_phong, inputs, device)]
    torch.testing.assert_close(found, outputs_and_gradients(plain, inputs))


def test_unit_vectors_keep_zeros_and_turn_to_the_viewer(device):
    vectors = torch.tensor([[0.0, 0, 0], [3e-9, 4e-9, 0], [0, 0, 2]])
    side = torch.tensor([[1.0, 0, 0], [1, 0, 0], [-1, 0, 0]], device=device)
    unit, grad = outputs_and_gradients(
        lambda vectors: ops.unit_vectors(vectors, (side, side.abs())), [vectors], device
    )
    torch.testing.assert_close(unit.cpu(), torch.tensor([[0.0, 0, 0], [0.6, 0.8, 0], [0, 0, -1]]))
    assert grad[0].tolist() == [0, 0, 0]
