"""A chair with known geometry, a rendering of it, and a model that returns the ground truth."""

import csv
import math

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image

import ssp3d
from ssp3d.geometry.mesh_files import read_mesh
from ssp3d.images.crop import OBJECT_MARGIN
from ssp3d.images.segmenter import Segmenter
from ssp3d.inference.serialization import ModelConfig, TrainedSplit
from ssp3d.rendering.ray_caster import MeshCamera, MeshRenderer
from ssp3d_layers import Camera

# The bounds of each part in voxels of a 32³ grid, and its color. The mirror axis is z.
PARTS = [
    ([[6, 12, 8], [26, 16, 24]], (220, 30, 30)),
    ([[6, 16, 8], [10, 32, 24]], (30, 30, 220)),
    *(([[x, 0, z], [x + 4, 12, z + 4]], (30, 220, 30)) for x in (6, 22) for z in (8, 20)),
]
VIEW = MeshCamera(azimuth=35, elevation=25, distance=2.2, roll=8, lens=1.5)


class OracleModel(ssp3d.Model):
    def __init__(self, grid, camera):
        super().__init__()
        self.logits, self.camera = 10 * (grid - 0.5), camera

    def forward(self, images, categories):
        cameras = None if self.camera is None else self.camera.expand(len(images), -1)
        return ssp3d.ModelOutput(self.logits.expand(len(images), -1, -1, -1), cameras)

    def infer(self, images, categories, mirror_axes):
        return super().infer(images, categories, ())


@pytest.fixture(scope="session")
def known_chair(tmp_path_factory):
    """The chair's mesh file."""
    parts = [trimesh.creation.box(bounds=np.divide(bounds, 32) - 0.5) for bounds, _ in PARTS]
    for part, (_, color) in zip(parts, PARTS, strict=True):
        part.visual.vertex_colors = color
    path = tmp_path_factory.mktemp("known") / "chair.ply"
    trimesh.util.concatenate(parts).export(path)
    return path


@pytest.fixture(scope="session")
def known_photo(known_chair):
    """A wide RGBA image, with the chair far from its center."""
    photo = Image.new("RGBA", (500, 320), (255, 255, 0, 0))
    photo.paste(Image.fromarray(MeshRenderer(read_mesh(known_chair)).render(VIEW, 256)), (230, 40))
    photo.save(path := known_chair.with_suffix(".png"))
    return path


@pytest.fixture(scope="session")
def make_oracle(known_chair):
    def make_predictor(predicts_cameras=True, mask_channel=False):
        grid = torch.zeros(32, 32, 32)
        for bounds, _ in PARTS:
            grid[tuple(map(slice, *bounds))] = 1
        angles = [math.radians(angle) for angle in (VIEW.azimuth, VIEW.elevation, VIEW.roll)]
        camera = Camera.from_tensor(
            torch.tensor([[*angles[:2], 0.5 / VIEW.distance, 1, 0, 0, angles[2]]])
        )
        projected, _ = camera.project(2 * torch.tensor(read_mesh(known_chair).vertices.T))
        crop_camera = camera.fit_framing(
            projected.amin(2), projected.amax(2), OBJECT_MARGIN
        ).to_tensor()
        preprocessing = ssp3d.Preprocessing(
            32, ssp3d.Framing(32, "object"), mask_channel=mask_channel
        )
        config = ModelConfig(
            32, ("chair",), preprocessing, None, 2, TrainedSplit("", None, 0), False
        )
        network = OracleModel(grid, crop_camera if predicts_cameras else None)
        return ssp3d.Predictor(network, config, torch.device("cpu"), bfloat16=False)

    return make_predictor


@pytest.fixture
def segmenter_calls(monkeypatch):
    """The image size and box of each call to a segmenter that selects all non-white pixels."""
    calls = []

    def predict_mask(self, photo, box=None):
        calls.append((self.image_size, box))
        return photo.convert("L").point(lambda level: 255 * (level < 255))

    monkeypatch.setattr(Segmenter, "predict_mask", predict_mask)
    return calls


@pytest.fixture
def write_photo():
    """Write an opaque image of a rectangle on white. Its width depends on `variant`."""

    def write_rectangle(path, variant=0):
        photo = Image.new("RGB", (64, 64), "white")
        photo.paste("brown", (16, 8, 32 + 8 * variant, 56))
        path.parent.mkdir(parents=True, exist_ok=True)
        photo.save(path)
        return path

    return write_rectangle


def read_table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.fixture(scope="session")
def cad_dataset(tmp_path_factory, known_chair):
    """Three CAD models, one of them the known chair, but wider and with a higher seat."""
    root, chair = tmp_path_factory.mktemp("cad"), trimesh.load_mesh(known_chair)
    chair.vertices[:, 1] = np.interp(
        chair.vertices[:, 1], [-0.5, -0.125, 0, 0.5], [0, 0.5, 0.62, 1]
    )
    chair.vertices[:, 2] *= 1.4
    ball, slab = trimesh.creation.icosphere(1), trimesh.creation.box([1, 0.3, 1])
    for name, mesh in ("chair/=wide", chair), ("chair/ball", ball), ("other/slab", slab):
        (root / "meshes" / name).parent.mkdir(parents=True, exist_ok=True)
        mesh.vertices = mesh.vertices[:, [0, 2, 1]] * (1, -1, 1)  # z up
        mesh.export(root / "meshes" / f"{name}.stl")
    ssp3d.prepare(root / "meshes", root / "data", up="z", views=1, image_size=8, workers=1)
    return root / "data"
