"""Small models as tools write them, made without the package's own writers."""

import base64
import io
import json

import numpy as np
import torch

import rastergrad as rg

QUAD = np.array([[-1, -1, 0], [1, -1, 0], [1, 1, 0], [-1, 1, 0]], float)  # faces +z
QUAD_FACES = np.array([[0, 1, 2], [0, 2, 3]])
QUAD_UV = np.array([[0, 1], [1, 1], [1, 0], [0, 0]], float)  # origin top left
CUBE = np.array([[x, y, z] for x in (-1, 1) for y in (-1, 1) for z in (-1, 1)], float)
CUBE_SIDES = {  # outward normal: corners, counter-clockwise
    (1, 0, 0): (4, 6, 7, 5),
    (-1, 0, 0): (0, 1, 3, 2),
    (0, 1, 0): (2, 3, 7, 6),
    (0, -1, 0): (0, 4, 5, 1),
    (0, 0, 1): (1, 5, 7, 3),
    (0, 0, -1): (0, 2, 6, 4),
}
CUBE_FACES = np.array([*CUBE_SIDES.values()])[:, QUAD_FACES].reshape(-1, 3)
FRONT = rg.Camera.look_at((0, 0, 5), size=(32, 32), extent=2.0)
OBLIQUE = rg.Camera.look_at((3, 2.5, 4), size=(32, 32), extent=4.0)


def lines(keyword, rows):
    return "".join(f"{keyword} {' '.join(map(str, row))}\n" for row in np.asarray(rows).tolist())


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_plain_image(path, color):
    from PIL import Image

    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (4, 4), color).save(path)


def text_ply(vertex_names, vertices, faces=(), face_names=""):
    head = f"ply\nformat ascii 1.0\nelement vertex {len(vertices)}\n"
    head += "".join(f"property float {name}\n" for name in vertex_names.split())
    head += f"element face {len(faces)}\nproperty list uchar int vertex_indices\n"
    head += "".join(f"property uchar {name}\n" for name in face_names.split())
    return f"{head}end_header\n{lines('', vertices)}{lines('3', faces)}"


def globe(around=24, rings=12):
    """A unit sphere whose meridian at the UV seam, facing +z, is doubled, give or take rounding."""
    u, v = np.meshgrid(np.linspace(0, 1, around + 1), np.linspace(0, 1, rings + 1))
    angle, tilt = 2 * np.pi * u, np.pi * v
    points = np.stack(
        [np.sin(tilt) * np.sin(angle), np.cos(tilt), np.sin(tilt) * np.cos(angle)], -1
    )
    index = np.arange(u.size).reshape(u.shape)
    a, b, c, d = index[:-1, :-1], index[1:, :-1], index[1:, 1:], index[:-1, 1:]
    faces = np.concatenate([np.stack([a, b, c], -1)[:-1], np.stack([a, c, d], -1)[1:]])
    return points.reshape(-1, 3), faces.reshape(-1, 3), np.stack([u, v], -1).reshape(-1, 2)


def split_cube():
    """24 vertices, faces, and normals."""
    points = CUBE[np.ravel([*CUBE_SIDES.values()])]
    faces = (4 * np.arange(6)[:, None, None] + QUAD_FACES).reshape(-1, 3)
    return points, faces, np.repeat([*CUBE_SIDES], 4, 0).astype(float)


def mesh_of(points, faces, **arrays):
    """Arrays become tensors, and all else is passed on."""

    def converted(value):
        if not isinstance(value, np.ndarray):
            return value
        return torch.tensor(value, dtype=torch.float32 if value.dtype.kind == "f" else None)

    return rg.Mesh(
        converted(points), converted(faces), **{n: converted(v) for n, v in arrays.items()}
    )


def colors_seen(mesh, camera=FRONT):  # [H, W, 3]
    return rg.Scene(it=mesh).render(camera).color[0].detach()


def normals_seen(mesh, camera=OBLIQUE):  # [H, W, 3]
    return rg.Scene(it=mesh).render(camera, normals=True).normals[0].detach()


def assert_near(found, wanted, tolerance=1e-2):
    found = found.detach() if isinstance(found, torch.Tensor) else found
    np.testing.assert_allclose(np.asarray(found), np.asarray(wanted), atol=tolerance, rtol=0)


def assert_is_a_hard_cube(mesh):
    assert len(mesh.vertices) == 8
    flat = mesh_of(CUBE, CUBE_FACES, smooth=False)
    assert_near(normals_seen(mesh), normals_seen(flat), 1e-4)


class Gltf:
    def __init__(self):
        self.root = {"asset": {"version": "2.0"}, "accessors": [], "bufferViews": []}
        self.blob = b""

    def view(self, data):
        view = {"buffer": 0, "byteOffset": len(self.blob), "byteLength": len(data)}
        self.blob += data + bytes(-len(data) % 4)
        self.root["bufferViews"].append(view)
        return len(self.root["bufferViews"]) - 1

    def data(self, values, dtype="<f4"):
        values = np.asarray(values).astype(dtype).reshape(len(values), -1)
        accessor = {
            "bufferView": self.view(values.tobytes()),
            "componentType": {"<f4": 5126, "<u4": 5125, "<u2": 5123}[dtype],
            "type": {1: "SCALAR", 2: "VEC2", 3: "VEC3", 4: "VEC4", 16: "MAT4"}[values.shape[1]],
            "count": len(values),
        }
        self.root["accessors"].append(accessor)
        return len(self.root["accessors"]) - 1

    def primitive(self, points, faces, material=None, **more):
        attributes = {"POSITION": self.data(points)}
        for name, values in more.items():
            attributes[name] = self.data(values, "<u2" if name.startswith("JOINTS") else "<f4")
        primitive = {"attributes": attributes, "indices": self.data(np.ravel(faces), "<u4")}
        return primitive if material is None else primitive | {"material": material}

    def texture(self, pixels, **options):
        from PIL import Image

        png = io.BytesIO()
        Image.fromarray(pixels).save(png, "png", **options)
        images = self.root.setdefault("images", [])
        images.append({"bufferView": self.view(png.getvalue()), "mimeType": "image/png"})
        self.root["textures"] = [{"source": index} for index in range(len(images))]
        return {"index": len(images) - 1}

    def text(self, primitives, nodes=({"mesh": 0},), **more):
        uri = "data:application/octet-stream;base64," + base64.b64encode(self.blob).decode()
        parts = {
            "buffers": [{"uri": uri, "byteLength": len(self.blob)}],
            "meshes": [{"primitives": primitives}],
            "nodes": list(nodes),
            "scenes": [{"nodes": [0]}],
        }
        return json.dumps(self.root | parts | more)

    def write(self, folder, *parts, **more):
        return write(folder / "model.gltf", self.text(*parts, **more))

    def load(self, folder, *parts, **more):
        return rg.load_mesh(self.write(folder, *parts, **more))
