"""Cameras, lenses, photos and masks as the tools write them."""

import json
import math
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import rastergrad as rg
from rastergrad.files.lenses import MODELS

POINT = torch.tensor([[0.3, -0.2, 2.0]])
OPENGL_POSE = np.diag([1.0, -1, -1, 1]).tolist()  # of an OpenCV camera at the origin


def colmap_text(
    folder, camera="PINHOLE 40 30 50 50 20 15", names=("a.png",), size=(30, 40), model="sparse/0"
):
    (folder / model).mkdir(parents=True)
    (folder / model / "cameras.txt").write_text(f"\ufeff# cameras\r\n1 {camera}\r\n", "utf-8")
    lines = [
        f"{k} 1 0 0 0 0 0 0 1 {name}\n" + "1.5 2.5 -1 " * 4 * k for k, name in enumerate(names)
    ]
    (folder / model / "images.txt").write_text("\n".join(lines))
    (folder / model / "points3D.txt").write_text("# points\n7 1 2 3 255 0 0 0.5 1 0\n")
    for name in names:
        rg.write_image(folder / "images" / name, torch.full((*size, 3), 0.5))
    return folder


def transforms(folder, frame, name="transforms.json", **settings):
    frames = [{"transform_matrix": OPENGL_POSE, **frame}]
    (folder / name).write_text(json.dumps({**settings, "frames": frames}))
    return folder


@pytest.mark.parametrize("form", ["text", "binary"])
@pytest.mark.parametrize("model", MODELS)
def test_every_lens_model_projects_as_in_colmap(tmp_path, model, form):
    pycolmap = pytest.importorskip("pycolmap")
    camera = pycolmap.Camera.create_from_model_name(1, model, 50.0, 40, 30)
    camera.params = camera.params + 0.1 * torch.rand(len(camera.params)).numpy()
    reconstruction = pycolmap.Reconstruction()
    reconstruction.add_camera_with_trivial_rig(camera)
    pose = pycolmap.Rigid3d(pycolmap.Rotation3d([0.1, -0.2, 0.3]), [0.1, 0.2, 0.3])
    image = pycolmap.Image(name="a.png", keypoints=np.ones((3, 2)), camera_id=1, image_id=1)
    reconstruction.add_image_with_trivial_frame(image, pose)
    getattr(reconstruction, f"write_{form}")(tmp_path)
    rg.write_image(tmp_path / "images/a.png", torch.rand(30, 40, 3))
    points = torch.rand(20, 3).double() * 2 + torch.tensor([-1, -1, 2])
    (view,) = rg.load_capture(tmp_path).views
    np.testing.assert_allclose(
        view.project(points), camera.img_from_cam(pose * points.numpy()), atol=1e-6
    )


def test_photos_come_undistorted(tmp_path):
    colmap_text(tmp_path, "SIMPLE_RADIAL 40 30 25 20 15 0.3")
    rows, columns = torch.meshgrid(torch.arange(30) + 0.5, torch.arange(40) + 0.5, indexing="ij")
    ramp = torch.stack([columns / 40, rows / 30, rows * 0], -1)
    rg.write_image(tmp_path / "images/a.png", ramp, linear=False)
    (photo,) = rg.load_capture(tmp_path).photos()
    x, y = (34.5 - 20) / 25, (20.5 - 15) / 25
    scale = 1 + 0.3 * (x * x + y * y)
    expected = [(20 + 25 * x * scale) / 40, (15 + 25 * y * scale) / 30]
    assert rg.linear_to_srgb(photo[20, 34, :2]).tolist() == pytest.approx(expected, abs=4e-3)
    assert (photo[20, 34, 3], photo[0, 0, 3]) == (1, 0)


def test_photos_larger_than_their_camera(tmp_path):
    names = "b c.png", "a/1.png", "c.png"
    capture = rg.load_capture(colmap_text(tmp_path, names=names, size=(90, 120)))
    assert [view.name for view in capture.views] == sorted(names)
    assert capture.views[0].project(POINT)[0].tolist() == pytest.approx([82.5, 30])


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize(("camera", "size"), [("40 30", (30, 40)), ("30 40", (40, 30))])
def test_exif_rotation_applies_only_if_the_camera_has_it(tmp_path, camera, size, name):
    colmap_text(tmp_path, f"SIMPLE_PINHOLE {camera} 50 20 15", [name])
    pixels, exif = np.zeros((30, 40, 3), np.uint8), Image.Exif()
    pixels[:10, :10], exif[0x0112] = 255, 6
    Image.fromarray(pixels).save(tmp_path / "images" / name, exif=exif)
    (photo,) = rg.load_capture(tmp_path).photos()
    assert photo.shape[:2] == size
    assert photo[2, 2 if size == (30, 40) else -3, 0] > 0.9


def test_blender_transforms_with_alpha(tmp_path):
    image = torch.ones(30, 40, 4)
    image[:, 20:, 3] = 0
    rg.write_image(tmp_path / "train/r_0.png", image)
    frame = {"file_path": "./train/r_0"}
    capture = rg.load_capture(
        transforms(tmp_path, frame, "transforms_train.json", camera_angle_x=2 * math.atan(0.4))
    )
    assert capture.views[0].project(POINT)[0].tolist() == pytest.approx([27.5, 10])
    torch.testing.assert_close(capture.photos()[0, ..., 3], image[..., 3])


@pytest.mark.parametrize("fisheye", [{"camera_model": "OPENCV_FISHEYE"}, {"is_fisheye": True}])
def test_per_frame_intrinsics_fisheye_and_mask(tmp_path, fisheye):
    rg.write_image(tmp_path / "images/a.exr", torch.full((30, 40, 3), 2.0))
    rg.write_image(
        tmp_path / "masks/a.png", (torch.arange(30) < 15).float()[:, None].expand(30, 40)
    )
    frame = {"file_path": "images\\a.exr", "mask_path": "masks/a.png", "fl_x": 50, "fl_y": 50}
    capture = rg.load_capture(
        transforms(tmp_path, frame, fl_x=1, w=40.0, h=30.0, k1=0.1, **fisheye)
    )
    angle = math.atan(0.5)
    pixel = capture.views[0].project(torch.tensor([[1.0, 0, 2]]))[0]
    assert pixel.tolist() == pytest.approx([20 + 50 * angle * (1 + 0.1 * angle**2), 15])
    photo = capture.photos()[0]
    assert photo[5, 20].tolist() == pytest.approx([2, 2, 2, 1], rel=1e-4)
    assert photo[25, 20, 3] == 0


@pytest.mark.parametrize(("name", "white"), [("a.jpg.png", 255), ("a.PNG", 1)])
def test_masks_from_a_folder(tmp_path, name, white):
    colmap_text(tmp_path, names=["a.jpg"])
    mask = np.zeros((30, 40), np.uint8)
    mask[:, :10] = white
    (tmp_path / "m").mkdir()
    Image.fromarray(mask).save(tmp_path / "m" / name)
    found = rg.load_capture(tmp_path, masks=tmp_path / "m").photos()[0, ..., 3]
    torch.testing.assert_close(found, torch.from_numpy(mask > 0).float())
    with pytest.raises(rg.FileError, match="sparse: holds no mask"):
        rg.load_capture(tmp_path, masks=tmp_path / "sparse")


def test_missing_and_misshapen_photos_are_skipped_aloud(tmp_path):
    colmap_text(tmp_path, names=["a.png", "b.png", "c.png"])
    (tmp_path / "images/b.png").unlink()
    rg.write_image(tmp_path / "images/c.png", torch.rand(30, 30, 3))
    with pytest.warns(UserWarning, match="is skipped"):
        capture = rg.load_capture(tmp_path)
    assert "does not exist" in capture.skipped["b.png"]
    assert "30×30" in capture.skipped["c.png"]
    (tmp_path / "images/a.png").unlink()
    with pytest.raises(rg.FileError, match=r"no photo can be used: .*a\.png does not exist"):
        rg.load_capture(tmp_path)


CAMERA = struct.pack("<QIIQQ3d", 1, 1, 0, 40, 30, 50, 20, 15)
IMAGE = struct.pack("<I7dI", 1, 1, 0, 0, 0, 0, 0, 0, 1) + b"a.png\0"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "neither transforms.json nor a COLMAP model"),
        ({"transforms.json": b'{"frames": [{'}, "transforms.json: truncated"),
        ({"transforms.json": b"{}"}, "transforms.json: 'frames' is missing"),
        ({"cameras.bin": CAMERA[:-4], "images.bin": b""}, "cameras.bin: truncated"),
        ({"cameras.bin": CAMERA, "images.bin": struct.pack("<Q", 2**60)}, "images.bin: truncated"),
        (
            {
                "cameras.bin": CAMERA,
                "images.bin": struct.pack("<Q", 1) + IMAGE + struct.pack("<Q", 2**60),
            },
            "images.bin: .*cannot hold",
        ),
        ({"cameras.txt": b"1 PINHOLE 40 30 50", "images.txt": b""}, "cameras.txt: .*4 parameters"),
        ({"cameras.txt": b"", "images.txt": b"1 1 0 0 0 0 0 0 7 a"}, "images.txt: .*camera 7"),
        ({"cameras.txt": b"1 EQUIRECTANGULAR 4 2 4 2", "images.txt": b""}, "not supported"),
        ({"model.nvm": b"NVM_V3\n\n1\n"}, "is a VisualSFM NVM file"),
        ({"reconstruction.json": b'[{"cameras": {}, "shots": {}}]'}, "is an OpenSfM"),
        ({"trajectory.json": b'{"class_name": "PinholeCameraTrajectory"}'}, "is an Open3D"),
        ({"trajectory.log": b"0 0 1\n" + b"1 0 0 0\n" * 4}, "is an Open3D"),
    ],
)
def test_bad_capture_names_the_file_and_the_cause(tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(rg.FileError, match=message):
        rg.load_capture(tmp_path)
    if len(files) == 1:
        with pytest.raises(rg.FileError, match=message):
            rg.load_capture(tmp_path / name)


def test_a_batch_is_scaled_down_but_never_up_and_follows_the_geometry():
    cameras = rg.Camera.look_at([(0, 0, 3), (3, 0, 0)], size=(20, 40))
    masks = torch.ones(2, 20, 40)
    masks[1] = 0
    capture = rg.Capture.from_tensors(cameras, torch.full((2, 20, 40, 3), 0.25), masks)
    small, photos, masks = capture.batch(10, like=torch.zeros(1, dtype=torch.float64))
    assert (small.size, small.focal.dtype) == ((5, 10), torch.float64)
    torch.testing.assert_close(small.focal.float(), cameras.focal / 4)
    torch.testing.assert_close(photos, torch.full((2, 5, 10, 3), 0.25))
    torch.testing.assert_close(masks.mean((1, 2, 3)), torch.tensor([1.0, 0.0]))
    assert capture.batch(1000, like=photos)[0].size == (20, 40)


def test_the_largest_of_several_models(tmp_path):
    colmap_text(tmp_path, names=["a.png", "z.png"])
    colmap_text(tmp_path, names=["a.png", "b.png", "c.png"], model="sparse/1")
    for path in tmp_path, tmp_path / "sparse":
        with pytest.warns(UserWarning, match="1 photos are only in the others"):
            assert len(rg.load_capture(path).views) == 3
    for path in "sparse/0", "sparse/0/cameras.txt":
        assert len(rg.load_capture(tmp_path / path).views) == 2


@pytest.mark.parametrize("path", ["", "colmap", "colmap/sparse/0"])
def test_nerfstudios_model_finds_its_photos(tmp_path, path):
    capture = rg.load_capture(colmap_text(tmp_path, model="colmap/sparse/0") / path)
    assert capture.views[0].photo == tmp_path / "images/a.png"
    assert capture.points.positions.tolist() == [[1, 2, 3]]
    assert capture.points.features[0].tolist() == pytest.approx([1, 0, 0])


@pytest.mark.parametrize(
    ("rows", "is_stated"),
    [
        ([[0, 1, 0], [1, 0, 0], [0, 0, -1]], False),
        ([[1, 0, 0], [0, 0, 1], [0, -1, 0]], True),
        ([[1, 0, 0], [0, 1, 0], [0, 0, 1]], False),
    ],
)
def test_points_are_in_the_world_of_nerfstudios_cameras(tmp_path, rows, is_stated):
    matrix = np.eye(4)
    matrix[:3, :3] = rows
    colmap_text(tmp_path, model="colmap/sparse/0")
    frame = {"file_path": "images/a.png", "transform_matrix": (matrix @ OPENGL_POSE).tolist()}
    stated = {"applied_transform": matrix[:3].tolist()} if is_stated else {}
    capture = rg.load_capture(transforms(tmp_path, frame, fl_x=50, **stated))
    assert capture.points.positions.tolist() == [(matrix[:3, :3] @ [1, 2, 3]).tolist()]
    found = capture.world_from_original
    assert (np.eye(4) if found is None else found).tolist() == matrix.tolist()


def test_binary_points_are_colmaps(tmp_path):
    pycolmap = pytest.importorskip("pycolmap")
    model = pycolmap.synthesize_dataset(pycolmap.SyntheticDatasetOptions(num_points3D=9))
    model.write_binary(tmp_path)
    for image in list(model.images.values())[:1]:
        rg.write_image(
            tmp_path / image.name, torch.zeros(image.camera.height // 16, image.camera.width // 16)
        )
    with pytest.warns(UserWarning, match="is skipped"):
        found = rg.load_capture(tmp_path).points.positions
    expected = sorted(point.xyz.tolist() for point in model.points3D.values())
    np.testing.assert_allclose(sorted(found.tolist()), expected, atol=1e-6)


@pytest.mark.parametrize("poses", ["", "transforms.json"])
@pytest.mark.parametrize("mask", ["masks/a.png", "named/x.png", "images/dynamic_mask_a.png"])
def test_a_folders_masks_are_used_whichever_file_gives_the_poses(tmp_path, mask, poses):
    usable = (torch.arange(40) < 10).float().expand(30, 40)
    rg.write_image(tmp_path / mask, 1 - usable if "dynamic" in mask else usable)
    frame = {"file_path": "images/a.png"} | ({"mask_path": mask} if "named" in mask else {})
    capture = rg.load_capture(transforms(colmap_text(tmp_path), frame, fl_x=50) / poses)
    assert torch.equal(capture.photos()[0, ..., 3], usable)
    assert tmp_path / mask in capture.files


@pytest.mark.parametrize("camera", ["PINHOLE 16 16 9 9 8 8", "SIMPLE_RADIAL 16 16 9 8 8 0.2"])
@pytest.mark.parametrize("side", [4, 16])
def test_a_white_object_on_clear_black_is_white_at_its_rim(tmp_path, camera, side):
    colmap_text(tmp_path, camera)
    rg.write_image(
        tmp_path / "images/a.png", (torch.arange(16) < 6).float()[:, None].expand(16, 16, 4)
    )
    photo = rg.load_capture(tmp_path).views[0].read((side, side))
    assert photo[photo[..., 3] > 0.05][:, :3].min() > 0.99
    assert photo[..., 3].mean() == pytest.approx(6 / 16, abs=0.11)


def test_instant_ngps_other_settings(tmp_path):
    colmap_text(tmp_path, model="unused")
    frame = {"file_path": "images/a.png"}
    with pytest.raises(rg.FileError, match="'latlong' is not supported"):
        rg.load_capture(transforms(tmp_path, frame, fl_x=50, latlong=True))
    with pytest.warns(UserWarning, match="without rolling_shutter"):
        capture = rg.load_capture(transforms(tmp_path, frame, x_fov=90, rolling_shutter=[0, 0, 1]))
    assert capture.cameras.focal[0].tolist() == pytest.approx([20, 20])


def test_paths_without_extensions_list_their_folder_once(tmp_path, monkeypatch):
    rg.write_image(tmp_path / "train/0.png", torch.zeros(3, 4))
    for number in range(1, 20):
        (tmp_path / f"train/{number}.png").hardlink_to(tmp_path / "train/0.png")
    frames = [{"file_path": f"train/{k}", "transform_matrix": OPENGL_POSE} for k in range(20)]
    (tmp_path / "transforms.json").write_text(json.dumps({"fl_x": 5, "frames": frames}))
    listed, iterdir = [], Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda folder: listed.append(folder) or iterdir(folder))
    assert len(rg.load_capture(tmp_path).views) == 20
    assert listed.count(tmp_path / "train") == 1


@pytest.mark.parametrize("mask", ["left/a.png.png", "left/a.tif"])
def test_masks_lie_in_subfolders_as_the_photos_do(tmp_path, mask):
    colmap_text(tmp_path, names=["left/a.png"])
    transforms(tmp_path, {"file_path": "images/left/a.png"}, fl_x=50)
    (tmp_path / "masks/left").mkdir(parents=True)
    Image.new("L", (40, 30)).save(tmp_path / "masks" / mask)
    for poses in "sparse", "transforms.json":
        assert not rg.load_capture(tmp_path / poses).photos()[..., 3].any()


def test_intrinsics_may_be_text_or_null(tmp_path):
    colmap_text(tmp_path, model="unused")
    frame = {"file_path": "images/a.png"}
    capture = rg.load_capture(transforms(tmp_path, frame, fl_x="50.5", w="40", h="30", k1=None))
    assert capture.cameras.focal.tolist() == [[50.5, 50.5]]
    with pytest.raises(rg.FileError, match="cx must be a number, got 'n/a'"):
        rg.load_capture(transforms(tmp_path, frame, fl_x=50, cx="n/a"))
