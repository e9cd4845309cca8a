import pytest
import torch

import rastergrad
from rastergrad import ops, sparse


def test_each_voxel_holds_the_mean_of_its_points():
    positions = torch.tensor([[-0.1, 0.2], [-0.4, 0.3], [0.6, 1.2], [-0.1, 0.2]])
    features, batch = torch.tensor([[1.0], [3], [5], [7]]), torch.tensor([0, 0, 0, 1])
    cloud = ops.voxelize(positions, features, 0.5, batch=batch)
    assert cloud.voxels.indices.tolist() == [[0, 0, 0], [0, 2, 2], [1, 0, 0]]
    assert (cloud.voxels.spatial_shape, cloud.voxels.batch_size) == ([3, 3], 2)
    assert cloud.origin.tolist() == [-0.5, 0]
    assert cloud.to_points(cloud.voxels).flatten().tolist() == [2, 2, 5, 7]


def test_linear_mode_reads_the_voxels_centres_back_as_the_positions():
    positions = torch.randn(50, 3)
    cloud = ops.voxelize(positions, positions, 0.3, mode="linear")
    centres = cloud.origin + 0.3 * (cloud.voxels.indices[:, 1:] + 0.5)
    torch.testing.assert_close(cloud.to_points(cloud.voxels.replace_feature(centres)), positions)


def test_gradients_reach_features_and_positions():
    layer = sparse.SubMConv3d(2, 2, 3).double()

    def there_and_back(positions, features):
        cloud = ops.voxelize(positions, features, 0.5, mode="linear")
        return cloud.to_points(layer(cloud.voxels))

    inputs = [torch.rand(9, n, dtype=torch.float64, requires_grad=True) for n in (3, 2)]
    assert torch.autograd.gradcheck(there_and_back, inputs, fast_mode=True)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_no_points(mode):
    cloud = ops.voxelize(torch.zeros(0, 3), torch.zeros(0, 2, requires_grad=True), 1, mode=mode)
    features = cloud.to_points(cloud.voxels)
    features.sum().backward()
    assert features.shape == (0, 2)


@pytest.mark.parametrize(
    ("far", "size", "message"),
    [
        (torch.nan, 1, "finite"),
        (torch.inf, 1, "finite"),
        (1e12, 1, "each side"),
        (1, 0, "positive"),
    ],
)
def test_bad_clouds(far, size, message):
    with pytest.raises(ValueError, match=message):
        ops.voxelize(torch.tensor([[0.0, 0, 0], [0, far, 0]]), torch.ones(2, 1), size)


def test_features_on_other_sites_do_not_go_back():
    cloud = ops.voxelize(torch.rand(20, 3), torch.rand(20, 1), 0.2)
    with pytest.raises(ValueError, match="other sites"):
        cloud.to_points(sparse.SparseConv3d(1, 1, 2, 2)(cloud.voxels))


def test_a_lidar_scan_keeps_every_point(data):
    positions = rastergrad.load_points(data / "points" / "lidar_scan.ply").positions
    cloud = ops.voxelize(positions, positions, 0.1)
    assert (cloud.to_points(cloud.voxels) - positions).abs().max() < 0.1
