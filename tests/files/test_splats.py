import gzip
import struct
import zipfile

import numpy as np
import pytest
import torch
import zstandard
from harness import assert_close

import rastergrad as rg
from rastergrad.display.preview import render_file
from rastergrad.files import ply

Y0 = 0.28209479


def assert_first(splats, position, log_scales, opacity, rotation, color):
    found = splats.positions, splats.log_scales, splats.opacities, splats.rotations
    found += (splats.harmonics[:, 0] * Y0 + 0.5,)
    for values, wanted in zip(found, (position, log_scales, opacity, rotation, color), strict=True):
        assert values[0].tolist() == pytest.approx(wanted, abs=4e-3)


def some_splats(terms=4, **options):
    shapes = (3,), (4,), (3,), (), (terms, 3)
    return rg.Gaussians(*(torch.randn(7, *shape) for shape in shapes), **options)


@pytest.mark.parametrize("terms", [1, 25])
def test_a_ply_file_keeps_every_bit(tmp_path, terms):
    splats = some_splats(terms, antialiased=terms > 1)
    rg.save_gaussians(tmp_path / "a.ply", splats)
    loaded = rg.load_gaussians(tmp_path / "a.ply")
    assert all(map(torch.equal, loaded.parameters(), splats.parameters()))
    assert loaded.antialiased == splats.antialiased


def test_a_trainers_file_is_written_back_as_it_was(data, tmp_path):
    splats = rg.load_gaussians(source := data / "splats/train-1000.ply")
    position, log_scales = (2.0959, -0.5998, 1.2192), (-5.6688, -5.0549, -5.1104)
    rotation = splats.rotations[0].tolist()
    assert_first(splats, position, log_scales, 0.0231, rotation, (0.4304, 0.5636, 0.4231))
    assert splats.harmonics[0, 1, 1] == ply.read_ply(source)[0]["vertex"].numbers["f_rest_15"][0]
    rg.save_gaussians(tmp_path / "a.ply", splats)
    assert (tmp_path / "a.ply").read_bytes()[-248_000:] == source.read_bytes()[-248_000:]


def spz(version, count=1):
    position = b"".join(n.to_bytes(3, "little", signed=True) for n in (4096, -2048, 70000))
    # Both are x = -0.6 and w = 0.8.
    rotation = bytes([51, 128, 128]) if version == 2 else struct.pack("<I", 3 << 30 | 946 << 20)
    parts = [position, b"\x33", b"\x99\x80\x66", b"\x90\xa0\xb0", rotation, bytes(range(128, 137))]
    header = struct.pack("<4sIIBBBB", b"NGSP", version, count, 1, 12, 1, 6 * (version == 4))
    if version < 4:
        return gzip.compress(header + b"".join(parts))
    frames = [zstandard.compress(part) for part in parts]
    table = [struct.pack("<QQ", len(f), len(part)) for f, part in zip(frames, parts, strict=True)]
    return b"".join([header, struct.pack("<I12x", 32), *table, *frames])


@pytest.mark.parametrize("version", [2, 3, 4])
def test_spz(tmp_path, version):
    (tmp_path / "a.spz").write_bytes(spz(version))
    splats = rg.load_gaussians(tmp_path / "a.spz")
    assert_first(
        splats, (1, -0.5, 17.09), (-1, 0, 1), 0.2, (0.8, -0.6, 0, 0), (0.688, 0.504, 0.312)
    )
    assert (128 * splats.harmonics[0, 1:]).flatten().tolist() == list(range(9))
    assert splats.antialiased


def test_splat(tmp_path):
    record = struct.pack("<6f8B", 1, 2, 3, 1, np.e, 1, 255, 0, 51, 102, 192, 128, 64, 128)
    (tmp_path / "a.splat").write_bytes(record)
    splats = rg.load_gaussians(tmp_path / "a.splat")
    assert_first(splats, (1, 2, 3), (0, 1, 0), 0.4, (0.5, 0, -0.5, 0), (1, 0, 0.2))


def test_compressed_ply(tmp_path):
    axes = [*"xyz", "scale_x", "scale_y", "scale_z", *"rgb"]
    chunk = {f"{end}_{a}": np.float32([v]) for end, v in (("min", -1), ("max", 1)) for a in axes}
    words = {"position": 2047 << 21, "rotation": 1 << 30 | 946 << 20 | 511 << 10 | 511}
    words |= {"scale": 1023 << 11, "color": 0xFF_CC_99_33}
    vertex = {f"packed_{name}": np.uint32([word]) for name, word in words.items()}
    higher = {f"f_rest_{i}": np.uint8([128 + 8 * i]) for i in range(9)}
    (tmp_path / "a.ply").write_bytes(
        ply.encode_ply({"chunk": chunk, "vertex": vertex, "sh": higher})
    )
    splats = rg.load_gaussians(tmp_path / "a.ply")
    assert_first(splats, (1, -1, -1), (-1, 1, -1), 0.2, (0.6, 0.8, 0, 0), (1, 0.6, 0.2))
    assert splats.harmonics[0, 1].tolist() == pytest.approx([0, 0.75, 1.5], abs=0.02)


def test_sog_loose_and_zipped(data, tmp_path):
    splats = rg.load_gaussians(folder := data / "splats/playbot")
    assert splats.harmonics.shape == (31_000, 9, 3)
    assert_close(
        splats.bounds, torch.tensor([[-1.027, -1.081, -1.034], [1.029, 0.044, 1.036]]), 1e-3
    )
    assert splats.log_scales[0].tolist() == pytest.approx([-5.3868, -5.2307, -7.6586], abs=1e-4)
    assert float(splats.opacities[0]) == pytest.approx(0.898, abs=1e-3)
    with zipfile.ZipFile(tmp_path / "a.sog", "w") as archive:
        for path in folder.iterdir():
            archive.write(path, path.name)
    zipped = rg.load_gaussians(tmp_path / "a.sog")
    assert all(map(torch.equal, zipped.parameters(), splats.parameters()))


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("a.spz", spz(3)[:-12], "truncated"),
        ("a.spz", spz(4)[:-3], "truncated"),
        ("a.spz", spz(4, count=2**25), "cannot hold"),
        ("a.spz", spz(3, count=2**31), "past the limit"),
        ("a.spz", spz(1), "version 1"),
        ("a.splat", bytes(33), "truncated"),
        ("a.sog", b"PK", "not a zip file"),
        ("meta.json", b'{"means": {}}', "version 1"),
        (
            "a.ply",
            ply.encode_ply({"vertex": dict.fromkeys("xyz", np.zeros(1))}),
            "no property rot_0",
        ),
        ("a.obj", b"", "Gaussians are read from"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, contents, cause):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(rg.FileError, match=f"{name}: .*{cause}"):
        rg.load_gaussians(tmp_path / name)


def test_a_preview_shows_splats_in_colour_with_y_down(tmp_path):
    cloud = rg.PointCloud(torch.tensor([[0, -1.0, 0], [0, 1, 0]]), torch.eye(3)[:2], radii=1.0)
    rg.save_gaussians(tmp_path / "a.ply", rg.Gaussians.from_points(cloud, opacity=0.99))
    render_file(tmp_path / "a.ply", tmp_path / "a.png", size=32)
    picture = rg.read_image(tmp_path / "a.png")[..., :3]
    assert picture[10, 16].argmax() == 0
    assert picture[21, 16].argmax() == 1
