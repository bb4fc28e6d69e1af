"""Saved meshes, their cameras and their colors, for a chair whose photo and shape are known."""

import json

import numpy as np
import pytest
import trimesh
from PIL import Image, ImageCms, ImageDraw

import ssp3d
from ssp3d.geometry.mesh_files import read_mesh

RED, GREEN, BLUE = range(3)


@pytest.fixture(scope="module")
def shape(make_oracle, known_photo):
    return make_oracle().reconstruct(known_photo)


def compute_iou(a, b):
    return (a & b).sum() / (a | b).sum()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.glb", {"height": 0.9}),
        ("a.stl", {"size": 120, "up": "z"}),
        ("a.obj", {"up": "-x"}),
        ("a.ply", {}),
    ],
)
def test_saved_camera_projects_saved_mesh_onto_image(shape, known_photo, tmp_path, name, options):
    shape.save(tmp_path / name, 0.5, **options)
    (entry,) = json.loads((tmp_path / f"{name}.json").read_text())["pictures"]
    camera, mesh = entry["camera"], trimesh.load_mesh(tmp_path / name)
    extrinsics = np.array(camera["extrinsics"])
    projected = (mesh.triangles @ extrinsics[:, :3].T + extrinsics[:, 3]) @ np.transpose(
        camera["intrinsics"]
    )
    silhouette = Image.new("1", (entry["width"], entry["height"]))
    for corners in projected[..., :2] / projected[..., 2:]:
        ImageDraw.Draw(silhouette).polygon(corners.ravel().tolist(), fill=1)
    assert compute_iou(np.array(silhouette), np.array(Image.open(known_photo))[..., 3] > 127) > 0.93
    assert (camera["azimuth"], camera["elevation"]) == (35, 25) and mesh.is_volume
    np.testing.assert_allclose(extrinsics[:, :3] @ extrinsics[:, :3].T, np.eye(3), atol=1e-5)
    assert np.linalg.det(extrinsics[:, :3]) > 0 and projected[..., 2].min() > 0


def test_scaled_mesh_rests_on_ground_plane(shape, tmp_path):
    shape.save(tmp_path / "a.stl", 0.5, height=160, up="z")
    bounds = trimesh.load_mesh(tmp_path / "a.stl").bounds
    np.testing.assert_allclose(bounds, [[-50, -40, 0], [50, 40, 160]], atol=0.5)


@pytest.mark.parametrize("suffix", ["glb", "ply", "obj"])
def test_visible_and_occluded_parts_get_their_colors(shape, tmp_path, suffix):
    shape.save(tmp_path / f"a.{suffix}", 0.5)
    mesh = read_mesh(tmp_path / f"a.{suffix}")
    (x, y, _), colors = (32 * mesh.vertices + 16).T, mesh.colors[:, :3]
    for part, channel in (y < 8, GREEN), (y > 20, BLUE), ((y > 15) & (x > 13), RED):
        assert (colors[part].argmax(1) == channel).mean() > 0.9
    np.testing.assert_allclose(colors, shape.colours(shape.mesh(0.5)), atol=0.03)


def test_colors_use_symmetry_and_exclude_background(make_oracle, known_photo):
    pixels = np.array(Image.open(known_photo))
    mask = pixels[..., 3] > 127
    mask[:100] = False  # a yellow object occludes the top of the back
    pixels[..., 3], pixels[~mask, :3] = 255, (255, 255, 0)
    box = Image.open(known_photo).getbbox()
    shape = make_oracle().reconstruct(known_photo)
    occluded = make_oracle().reconstruct(pixels, masks=[mask], boxes=[box])
    mesh = shape.mesh(0.5)
    assert occluded.colours(mesh)[:, :2].min(1).max() < 0.4
    (x, y, z), colors = (32 * mesh.vertices + 16).T, shape.colours(mesh)
    near, far = (np.flatnonzero((abs(z - side) < 0.01) & (x > 11) & (y > 12)) for side in (24, 8))
    near, far = (side[np.lexsort((x[side], y[side]))] for side in (near, far))
    np.testing.assert_allclose(colors[far], colors[near], atol=0.02)


def test_preview_overlays_mesh_on_image(shape, known_photo, tmp_path):
    shape.save(tmp_path / "a.glb", 0.5, preview=tmp_path / "a.png")
    photo, _, overlay = np.split(np.array(Image.open(tmp_path / "a.png"))[:, :192], 3)
    padded = Image.new("L", (500, 500))
    padded.paste(Image.open(known_photo).getchannel("A"), (0, 90))
    assert compute_iou((photo != overlay).any(2), np.array(padded.resize((192, 192))) > 127) > 0.9


def test_model_without_cameras_saves_uncolored_mesh(make_oracle, known_photo, tmp_path):
    shape = make_oracle(predicts_cameras=False).reconstruct([known_photo] * 2)
    shape.save(tmp_path / "a.ply", size=2, preview=tmp_path / "a.png")
    ssp3d.write_shape(tmp_path / "b.ply", shape.probabilities)
    saved, plain = (trimesh.load_mesh(tmp_path / name) for name in ("a.ply", "b.ply"))
    assert shape.cameras is None and not saved.visual.defined
    assert saved.volume == pytest.approx(8 * plain.volume, rel=0.02)
    entries = json.loads((tmp_path / "a.ply.json").read_text())["pictures"]
    assert [entry["camera"] for entry in entries] == [None, None]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.glb", {"up": "z"}, "up: .*z"),
        ("a.npy", {"size": 2}, "npy"),
        ("a.stl", {"size": float("nan")}, "size: got nan"),
        ("a.stl", {"height": "2"}, "height: got '2'"),
        ("a.stl", {"size": 1, "height": 1}, "size, height"),
        ("a.stl", {"up": "Z"}, "up: 'Z'"),
        ("a.stl", {"preview": "a.stl"}, "preview: a.stl"),
        ("a.stl", {"threshold": 0.999}, "0.999"),
        ("a.fbx", {}, "fbx"),
    ],
)
def test_save_validates_arguments_before_writing(shape, tmp_path, name, options, message):
    with pytest.raises(ssp3d.InputError, match=message):
        shape.save(tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_preview_cannot_replace_image_or_mask(shape, known_photo, tmp_path):
    for preview in known_photo, tmp_path / "a.mask.png":
        with pytest.raises(ssp3d.InputError, match="preview: "):
            shape.save(tmp_path / "a.glb", preview=preview)
    assert not list(tmp_path.iterdir())


def test_reconstruct_rejects_nested_directories(make_oracle, known_photo, tmp_path):
    for name in "chair", "bed":
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.png").write_bytes(known_photo.read_bytes())
    with pytest.raises(ssp3d.InputError, match="several directories"):
        make_oracle().reconstruct(tmp_path)
    assert len(make_oracle().reconstruct([tmp_path / "chair", tmp_path / "bed"]).images) == 2


def test_colors_apply_icc_profile(make_oracle, shape, known_photo, tmp_path):
    """The red and blue channels are swapped, and so are the profile's primaries."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
    stored = Image.fromarray(np.array(Image.open(known_photo))[..., [2, 1, 0, 3]])
    stored.save(tmp_path / "a.png", icc_profile=swapped)
    actual = make_oracle().reconstruct(tmp_path / "a.png").colours(shape.mesh())
    np.testing.assert_allclose(actual, shape.colours(shape.mesh()), atol=0.02)
