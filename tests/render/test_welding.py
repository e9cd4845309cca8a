import numpy as np
import torch
from model_files import assert_near, colors_seen, globe, mesh_of, normals_seen

import rastergrad as rg


def test_a_soup_becomes_the_surface_that_it_was_cut_from():
    ball, colors = rg.sphere(2), torch.rand(162, 3)
    corners = ball.faces.flatten()
    soup = rg.Mesh(ball.vertices[corners], torch.arange(960).view(-1, 3), colors=colors[corners])
    welded = rg.weld(soup)
    assert (len(welded.vertices), len(welded.colors), welded.color_faces) == (162, 162, None)
    assert welded.colors.is_leaf
    assert welded.colors.requires_grad
    assert_near(normals_seen(welded), normals_seen(ball), 1e-5)
    assert_near(colors_seen(welded), colors_seen(soup), 1e-6)
    assert_near(rg.laplacian_loss(welded), rg.laplacian_loss(ball), 1e-7)


def test_attributes_keep_their_seams():
    points, faces, uv = globe()
    mesh = mesh_of(points, faces, uv=uv, texture=torch.rand(4, 4, 3), colors=np.c_[uv, uv[:, 0]])
    welded = rg.weld(mesh)
    assert len(welded.vertices) == 24 * 11 + 2
    assert_near(colors_seen(welded), colors_seen(mesh), 1e-5)
    assert welded.texture is not mesh.texture


def test_small_things_in_a_large_scene_stay_whole():
    ball = rg.sphere(1)
    vertices = torch.cat([1e4 * ball.vertices, 1e-4 * ball.vertices])
    assert len(rg.weld(rg.Mesh(vertices, torch.cat([ball.faces, ball.faces + 42]))).vertices) == 84


def test_a_batch_joins_where_all_views_agree():
    vertices = torch.rand(2, 6, 3)
    vertices[:, 3], vertices[0, 4] = vertices[:, 0], vertices[0, 1]
    welded = rg.weld(rg.Mesh(vertices, torch.arange(6).view(2, 3)))
    assert welded.faces.tolist() == [[0, 1, 2], [0, 3, 4]]
