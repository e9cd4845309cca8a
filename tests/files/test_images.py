"""Images of every depth, layout and colour space."""

import struct

import numpy as np
import pytest
import torch
from model_files import QUAD, QUAD_FACES, QUAD_UV, Gltf, assert_near
from PIL import Image, ImageOps

import rastergrad as rg

oiio = pytest.importorskip("OpenImageIO")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

GREEN, GREEN_IN_P3 = (40, 160, 60), (80, 158, 73)


def write_pixels(path, pixels, names=None, attributes=(), **fields):
    kind = pixels.dtype.name.replace("float32", "float")
    spec = oiio.ImageSpec(pixels.shape[1], pixels.shape[0], pixels.shape[2], kind)
    spec.channelnames = names or spec.channelnames
    for name, value in fields.items():
        setattr(spec, name, value)
    for attribute in attributes:
        spec.attribute(*attribute)
    output = oiio.ImageOutput.create(str(path))
    assert output.open(str(path), spec)
    assert output.write_image(pixels)
    output.close()
    return path


def display_p3():
    """An ICC profile from the published primaries, adapted to D50, with sRGB's curve."""

    def fixed(*values):
        return struct.pack(f">{len(values)}i", *(round(value * 65536) for value in values))

    white, curve = (0.9642, 1, 0.8249), fixed(2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
    primaries = (0.5151, 0.2412, -0.0011), (0.292, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)
    tags = {b"wtpt": b"XYZ \0\0\0\0" + fixed(*white)}
    for letter, primary in zip((b"r", b"g", b"b"), primaries, strict=True):
        tags[letter + b"XYZ"] = b"XYZ \0\0\0\0" + fixed(*primary)
        tags[letter + b"TRC"] = b"para\0\0\0\0\0\3\0\0" + curve
    table, body = struct.pack(">I", len(tags)), b""
    for name, data in tags.items():
        table += name + struct.pack(">II", 132 + 12 * len(tags) + len(body), len(data))
        body += data
    header = struct.pack(">I4xI", 128 + len(table + body), 0x04000000) + b"mntrRGB XYZ "
    return (
        (header + bytes(12) + b"acsp" + bytes(28) + fixed(*white)).ljust(128, b"\0") + table + body
    )


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp"])
def test_a_colour_profile_is_converted(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    Image.new("RGB", (8, 8), GREEN_IN_P3).save(
        path, icc_profile=display_p3(), lossless=True, quality=100
    )
    assert_near(255 * rg.read_image(path)[0, 0], GREEN, 4)


def test_a_colour_profile_keeps_the_full_depth(tmp_path):
    pixels = (257 * np.array(GREEN_IN_P3) + 8 * np.arange(16)[:, None]).astype("u2")[None]
    profile = "ICCProfile", f"uint8[{len(display_p3())}]", np.frombuffer(display_p3(), "u1")
    image = rg.read_image(write_pixels(tmp_path / "a.tif", pixels, attributes=[profile]))
    assert_near(255 * image[0, 0], GREEN, 2)
    assert (image[0, :, 1].diff() > 0).all()


def test_a_profile_that_cannot_be_applied_is_named(tmp_path):
    Image.new("RGB", (8, 8), GREEN).save(
        tmp_path / "a.jpg", icc_profile=display_p3().replace(b"rXYZ", b"none")
    )
    with pytest.warns(UserWarning, match="colour profile cannot be applied"):
        assert_near(255 * rg.read_image(tmp_path / "a.jpg")[0, 0], GREEN, 2)


def test_gltf_says_that_profiles_do_not_count(tmp_path):
    gltf = Gltf()
    texture = gltf.texture(np.full((2, 2, 3), GREEN_IN_P3, "u1"), icc_profile=display_p3())
    primitive = gltf.primitive(QUAD, QUAD_FACES, 0, TEXCOORD_0=QUAD_UV)
    mesh = gltf.load(
        tmp_path, [primitive], materials=[{"pbrMetallicRoughness": {"baseColorTexture": texture}}]
    )
    assert_near(255 * rg.linear_to_srgb(mesh.texture.image[0, 0]), GREEN_IN_P3)


def test_tiff_at_full_depth(tmp_path):
    Image.fromarray(np.full((4, 4), 16384, ">u2")).save(tmp_path / "a.tif")
    assert_near(rg.read_image(tmp_path / "a.tif"), np.full((4, 4, 1), 0.25), 1e-5)
    pixels = np.arange(48, dtype="u2").reshape(4, 4, 3)
    assert_near(65535 * rg.read_image(write_pixels(tmp_path / "b.tif", pixels)), pixels)


def test_radiance_panorama(tmp_path):
    pixels = np.full((4, 8, 3), 2, "f4")
    assert_near(rg.read_image(write_pixels(tmp_path / "a.hdr", pixels), linear=True), pixels)


@pytest.mark.parametrize("suffix", [".bmp", ".gif", ".tga", ".webp", ".tif", ".ppm"])
def test_other_formats_are_known_by_their_content(tmp_path, suffix):
    pixels = np.random.default_rng(0).integers(256, size=(3, 5, 3), dtype="u1")
    Image.fromarray(pixels).save(tmp_path / f"a{suffix}", lossless=True)
    assert_near(255 * rg.read_image((tmp_path / f"a{suffix}").rename(tmp_path / "a.null")), pixels)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_in_png(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.arange(18, dtype="u1").reshape(2, 3, 3)).save(tmp_path / "a.png", exif=exif)
    with Image.open(tmp_path / "a.png") as image:
        assert_near(255 * rg.read_image(tmp_path / "a.png"), ImageOps.exif_transpose(image))


@pytest.mark.parametrize(("x", "y"), [(30, 5), (-4, -3), (60, 30), (99, 0)])
def test_exr_has_the_size_of_its_display_window(tmp_path, x, y):
    pixels = np.random.default_rng(0).random((10, 20, 3), "f4")
    window = {"x": x, "y": y, "full_x": 0, "full_y": 0, "full_width": 64, "full_height": 32}
    canvas = np.zeros((150, 200, 3), "f4")
    canvas[50 + y : 60 + y, 50 + x : 70 + x] = pixels
    assert_near(
        rg.read_image(write_pixels(tmp_path / "a.exr", pixels, **window)), canvas[50:82, 50:114], 0
    )


def layers(path, *names):
    pixels = np.tile(np.arange(len(names), dtype="f4") + 1, (2, 2, 1))
    return rg.read_image(write_pixels(path, pixels, names))[0, 0].tolist()


def test_the_picture_among_an_exrs_layers(tmp_path):
    albedo, combined = ([f"View.{name}.{c}" for c in "RGB"] for name in ("Albedo", "Combined"))
    assert layers(tmp_path / "a.exr", *albedo, *combined, "View.Depth.Z") == [4, 5, 6]
    assert layers(tmp_path / "a.exr", "B", "G", "R", "Z", *albedo) == [3, 2, 1]
    assert layers(tmp_path / "a.exr", "Y", "Z") == [1]
    with pytest.raises(rg.FileError, match=r"which of its layers .*left, right"):
        layers(tmp_path / "a.exr", *(f"{eye}.{c}" for eye in ("left", "right") for c in "RGB"))


def test_exr_is_premultiplied(tmp_path):
    stored = np.array([[[0.5, 0.25, 1, 0.5], [0, 0, 0, 0]]], "f4")
    image = rg.read_image(write_pixels(tmp_path / "a.exr", stored))
    assert_near(image[0, 0], [1, 0.5, 2, 0.5], 0)
    rg.write_image(tmp_path / "b.exr", image + torch.tensor([[0, 0, 0, 0], [1, 1, 1, 0]]))
    assert_near(oiio.ImageBuf(str(tmp_path / "b.exr")).get_pixels(), stored, 0)
