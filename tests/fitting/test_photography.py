import torch

import rastergrad as rg


def test_photos_hold_straight_colour_and_the_silhouette():
    ball = rg.sphere(2)
    cameras, photos, masks = rg.photograph(ball, 3, 24).batch(24, like=ball.vertices)
    image = rg.TextureRenderer()(ball, cameras)
    torch.testing.assert_close((photos * masks, masks), image[:2], atol=1e-4, rtol=0)
