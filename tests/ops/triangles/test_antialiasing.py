import torch
from harness import assert_schedules_agree

from rastergrad import ops

SIZE = 12, 12


def specks():
    """A triangle in every other pixel, so small that the pixel takes from several neighbours."""
    centres = torch.cartesian_prod(*[torch.arange(0.5, 12, 2)] * 2)[:, None]
    angles = 7 * torch.rand(36, 1) + torch.tensor([0, 2.1, 4.2])
    corners = centres + 0.4 * torch.rand(36, 1, 1) * torch.stack([angles.cos(), angles.sin()], -1)
    depth = torch.rand(36, 1, 1).expand(-1, 3, 1)
    clip = torch.cat([corners / 6 - 1, depth, torch.ones_like(depth)], -1)
    return clip.view(1, -1, 4), torch.arange(108).view(36, 3)


def test_white_on_black_stays_between_the_two(device):
    clip, faces = (each.to(device) for each in specks())
    fragments = ops.rasterize(clip, faces, SIZE)
    white = fragments.mask[..., None].float()
    blended = ops.antialias(white, clip, faces, fragments)
    assert (blended != white).sum() > 20
    assert -1e-6 <= blended.min() <= blended.max() <= 1 + 1e-6


def test_gradients_where_shares_add_up_to_more_than_one():
    clip, faces = specks()
    fragments, color = ops.rasterize(clip, faces, SIZE), torch.rand(1, *SIZE, 2)

    def blend(color, clip):
        seen = ops.Fragments(*(each.to(clip.device) for each in fragments[:3]), None)
        return ops.antialias(color, clip, faces.to(clip.device), seen)

    # A pixel that keeps nothing of its own colour has reached the bound.
    own = torch.func.jacrev(blend)(color[..., :1], clip).view(144, 144).diagonal()
    assert (own.abs() < 1e-6).sum() > 3
    assert_schedules_agree(blend, color, clip)
    leaves = color.double().requires_grad_(), clip.double().requires_grad_()
    assert torch.autograd.gradcheck(blend, leaves, eps=1e-8, fast_mode=True)
