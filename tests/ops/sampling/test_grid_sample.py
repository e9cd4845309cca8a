import itertools

import pytest
import torch
import torch.nn.functional as F
from harness import assert_close, assert_schedules_agree, outputs_and_gradients

from rastergrad import ops

FILTERS, WRAPS = ["nearest", "bilinear", "bicubic"], ["zeros", "border", "reflection", "repeat"]
MODES = list(itertools.product([2, 3], FILTERS, WRAPS, [False, True]))
# Each filter and wrap rule once, as every mode compiles kernels of its own.
SOME_MODES = [
    (2, "nearest", "border", False),
    (2, "bicubic", "reflection", True),
    (3, "bilinear", "repeat", False),
]


def case(axes, channels=3, batch=2):
    sides, points = torch.randint(1, 7, (axes,)).tolist(), torch.randint(3, 6, (axes,)).tolist()
    return torch.randn(batch, channels, *sides), 5 * torch.rand(batch, *points, axes) - 2.5


def reference(input, grid, mode, wrap, aligned):
    """PyTorch's results, extended to the modes that it lacks by identities of those that it has."""
    sides = grid.new_tensor(input.shape[:1:-1])
    if wrap == "repeat":
        texel = (grid + 1) / 2 * (sides - 1) if aligned else ((grid + 1) * sides - 1) / 2
        tiled = input.repeat(1, 1, *[15] * len(sides))
        return reference(
            tiled, (2 * (texel + 7 * sides) + 1) / (15 * sides) - 1, mode, "border", False
        )
    if mode == "bicubic" and len(sides) == 3:
        # The filter is separable: sample every layer, then each point's column of those samples.
        (batch, channels, depth), points = input.shape[:3], grid.flatten(1, 3)[:, :, None]
        layers = F.grid_sample(input.flatten(1, 2), points[..., :2], mode, wrap, aligned)
        columns = layers.view(batch, channels, depth, -1).movedim(3, 1).flatten(0, 1)[:, :, None]
        heights = F.pad(points[..., 2].reshape(-1, 1, 1, 1), (0, 1))
        sampled = F.grid_sample(columns, heights, mode, wrap, aligned)
        return sampled.view(batch, *grid.shape[1:4], channels).movedim(-1, 1)
    return F.grid_sample(input, grid, mode, wrap, aligned)


def assert_matches(device, input, grid, *mode, tolerance=2e-5):
    def expected(input, grid):
        batch = max(len(input), len(grid))
        input, grid = (tensor.expand(batch, *tensor.shape[1:]) for tensor in (input, grid))
        return reference(input, grid, *mode)

    found = outputs_and_gradients(
        lambda *both: ops.grid_sample(*both, *mode), [input, grid], device
    )
    wanted = outputs_and_gradients(expected, [input.double(), grid.double()])
    for got, want in zip(found, wanted, strict=True):
        torch.testing.assert_close(
            got.cpu().double(),
            want,
            rtol=0,
            atol=tolerance * (1 + float(want.detach().abs().max())),
        )


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_portable_code_agrees_with_pytorch(mode):
    with ops.use_schedule("portable"):
        for _ in range(4):
            input, grid = case(mode[0])
            assert_matches("cpu", input.double(), grid.double(), *mode[1:], tolerance=1e-9)


@pytest.mark.parametrize(
    "mode",
    [mode if mode in SOME_MODES else pytest.param(mode, marks=pytest.mark.slow) for mode in MODES],
    ids=str,
)
def test_both_schedules_agree_with_pytorch(device, mode):
    assert_matches(device, torch.randn(2, 3, *[4, 3, 5][-mode[0] :]), case(mode[0])[1], *mode[1:])


@pytest.mark.parametrize("mode", [(2, "bicubic", "zeros", False), (3, "bilinear", "border", True)])
def test_the_default_on_cpu_has_second_derivatives(mode):
    input, grid = case(mode[0], channels=1, batch=1)
    inputs = input.double().requires_grad_(), grid[:, :1].double().requires_grad_()
    assert torch.autograd.gradgradcheck(
        lambda *both: ops.grid_sample(*both, *mode[1:]), inputs, fast_mode=True
    )


@pytest.mark.parametrize(("inputs", "grids"), [(1, 2), (2, 1)])
def test_a_batch_of_one_broadcasts(device, inputs, grids):
    grid = 2.4 * torch.rand(grids, 6, 9, 2) - 1.2
    assert_matches(device, torch.randn(inputs, 3, 3, 4), grid, "bilinear", "zeros", False)


def test_a_smooth_warp_whose_neighbours_share_texels(device):
    x, y = torch.meshgrid(torch.linspace(-1, 1, 70), torch.linspace(-1, 1, 11), indexing="xy")
    grid = torch.stack([1.13 * x + 0.07 * y, 0.31 * y + 0.13 * x + 0.01], -1)[None]
    assert_matches(device, torch.randn(1, 3, 20, 30), grid, "bilinear", "zeros", False)


@pytest.mark.parametrize("channels", [70, pytest.param(3, marks=pytest.mark.slow)])
def test_channels_last_goes_in_and_comes_out(device, channels):
    input = torch.randn(2, 4, 5, channels).movedim(-1, 1)
    grid = 2.4 * torch.rand(2, 2, 3, 2) - 1.2
    assert_matches(device, input, grid, "bilinear", "zeros", False)
    sampled = ops.grid_sample(input.to(device), grid.to(device))
    assert sampled.is_contiguous(memory_format=torch.channels_last)


def test_nearest_rounds_a_tie_to_the_even_texel(device):
    input = torch.arange(24.0).view(1, 3, 1, 8)
    grid = F.pad(torch.linspace(-1, 1, 9).view(1, 1, 9, 1), (0, 1))
    sampled = ops.grid_sample(input.to(device), grid.to(device), "nearest", "border")
    assert sampled[0, 0, 0].tolist() == [0, 0, 2, 2, 4, 4, 6, 6, 7]


@pytest.mark.parametrize(
    ("mode", "wrap", "aligned"),
    [("bilinear", "zeros", False), ("bilinear", "border", True), ("bicubic", "reflection", True)],
)
def test_huge_infinite_and_nan_coordinates(device, mode, wrap, aligned):
    x = torch.tensor([3e38, torch.inf, -torch.inf, torch.nan, -1])
    grid = F.pad(x.view(1, 1, 5, 1), (0, 1))

    def sample(input, grid):
        return ops.grid_sample(input, grid, mode, wrap, aligned)

    sampled, *grads = outputs_and_gradients(sample, [torch.full((1, 3, 3, 3), 5.0), grid], device)
    expected = [0, 0, 0, 2.5, 2.5] if wrap == "zeros" else [5] * 5
    assert sampled[0, 0, 0].tolist() == pytest.approx(expected)
    assert grads[0].isfinite().all()
    assert not grads[1][0, 0, :4, 0].any()
    image = torch.rand(1, 3, 3, 3)
    found = sample(image.to(device), grid.to(device)).cpu()
    with ops.use_schedule("auto"):
        torch.testing.assert_close(found, sample(image, grid))


def test_a_point_outside_does_not_read_the_nan_on_the_border(device):
    input, grid = torch.full((1, 3, 3, 3), torch.nan), torch.full((1, 1, 1, 2), 4.0)
    assert not ops.grid_sample(input.to(device), grid.to(device)).any()


def test_the_border_has_no_gradient_at_the_outer_centres(device):
    input = torch.tensor([10.0, 20, 40], device=device).repeat(1, 3, 3, 1)
    grid = torch.tensor([[[[1.0, 0], [-1, 0]]]], device=device, requires_grad=True)
    sampled = ops.grid_sample(input, grid, "bilinear", "border", True)
    assert sampled[0, 0, 0].tolist() == [40, 10]
    assert not torch.autograd.grad(sampled.sum(), grid)[0].any()


@pytest.mark.parametrize(
    "dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.slow)]
)
def test_half_precision_keeps_the_coordinate(device, dtype):
    input, grid = torch.rand(1, 1, 2, 2048).to(dtype), 2 * torch.rand(1, 4, 16, 2) - 1
    found = outputs_and_gradients(ops.grid_sample, [input, grid], device)
    wanted = outputs_and_gradients(
        lambda *both: reference(*both, "bilinear", "zeros", False), [input.float(), grid]
    )
    assert [tensor.dtype for tensor in found] == [dtype, dtype, torch.float32]
    for got, want in zip(found, wanted, strict=True):
        assert_close(got, want, torch.finfo(dtype).eps)


@pytest.mark.parametrize("asked", [0, 1])
def test_one_gradient_alone(device, asked):
    both = [torch.rand(1, 3, 3, 4), 2 * torch.rand(1, 6, 9, 2) - 1]

    def sample(tensor):
        return ops.grid_sample(
            *(tensor if i == asked else both[i].to(tensor.device) for i in range(2))
        )

    assert_schedules_agree(sample, both[asked])


@pytest.mark.parametrize(
    ("input", "grid"),
    [((0, 3, 4, 4), (0, 2, 2, 2)), ((1, 3, 4, 4), (1, 0, 2, 2)), ((1, 0, 4, 4), (1, 2, 2, 2))],
)
def test_nothing_to_sample(device, input, grid):
    sampled, *grads = outputs_and_gradients(
        ops.grid_sample, [torch.ones(input), torch.zeros(grid)], device
    )
    assert sampled.shape == (*input[:2], *grid[1:3])
    assert not any(grad.any() for grad in grads)


def test_offsets_past_32_bits(cuda):
    input = torch.zeros(1, 3, 2**15, 2**15, dtype=torch.float16, device=cuda)
    input[0, :, -1, -1] = torch.tensor([1, 2, 3])
    grid = torch.ones(1, 1, 1, 2, device=cuda)
    assert ops.grid_sample(input, grid, "nearest", "border").flatten().tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("input", "grid", "options", "message"),
    [
        ((1, 3, 4), (1, 2, 2, 2), {}, "input must be"),
        ((1, 3, 4, 4), (1, 2, 2, 3), {}, r"grid must be \[B, Ho, Wo, 2\]"),
        ((2, 3, 4, 4), (3, 2, 2, 2), {}, "batches must be equal or 1"),
        ((1, 3, 0, 4), (1, 2, 2, 2), {}, "texels"),
        ((1, 1, 2**16, 2**16), (1, 2, 2, 2), {}, "texels"),
        ((1, 3, 4, 4), (1, 2, 2, 2), {"mode": "area"}, "mode must be"),
        ((1, 3, 4, 4), (1, 2, 2, 2), {"padding_mode": "wrap"}, "padding_mode must be"),
    ],
)
def test_bad_arguments(input, grid, options, message):
    with pytest.raises(ValueError, match=message):
        ops.grid_sample(torch.zeros(()).expand(input), torch.zeros(grid), **options)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "axes"), [("bicubic", 2), ("nearest", 2), ("bilinear", 3)])
def test_the_default_on_cpu_has_pytorchs_gradients(mode, axes, padding):
    inputs = torch.rand(2, 3, *[4] * axes), 3 * torch.rand(2, *[3] * axes, axes) - 1.5
    ours, theirs = (
        outputs_and_gradients(lambda *x, f=f: f(*x, mode, padding, True), inputs)
        for f in (ops.grid_sample, torch.nn.functional.grid_sample)
    )
    torch.testing.assert_close(ours, theirs)
