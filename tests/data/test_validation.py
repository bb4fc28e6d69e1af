import json

import numpy as np
import pytest
from PIL import Image

from ssp3d.data import validation
from ssp3d.data.catalog import open_catalog
from ssp3d.data.validation import find_problems, validate_dataset
from ssp3d.errors import InputError

NOISE = np.random.default_rng(0).integers(1, 256, (24, 32, 3), np.uint8)
LISTS = {"train": ["a", "b", "c"], "unlabel": ["u"], "val": ["v"], "test": ["t"]}


def save_array(path, array, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, array)
    else:
        Image.fromarray(array).save(path, **options)


def make_tower_grid(number):
    """Distinct shapes that are invariant to quarter turns."""
    grid = np.zeros((4, 4, 4), bool)
    grid[1:3, :, 1:3] = True
    grid[:, [bool(number >> level & 1) for level in range(4)]] = True
    return grid


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])


def write_split(root, lists):
    (root / "split.json").write_text(json.dumps([{"taxonomy_id": "k", **lists}]))


def find_causes(root, **options):
    problems = find_problems(root, **options)
    causes = {problem.path.relative_to(root).as_posix(): problem.cause for problem in problems}
    assert len(causes) == len(problems)
    return causes


@pytest.fixture
def root(tmp_path):
    for number, name in enumerate("abcuvt"):
        for view in ("0.png", "1.jpg", "2.webp"):
            save_array(tmp_path / "images/k" / name / view, NOISE)
        save_array(tmp_path / f"voxels/k/{name}.npy", make_tower_grid(number))
    write_split(tmp_path, LISTS)
    return tmp_path


def test_valid_dataset_passes_without_decoding_images(root, monkeypatch):
    (root / "voxels/k/u.npy").write_text("an unlabelled object's grid is never opened")
    assert find_problems(root) == []
    monkeypatch.setattr(validation, "read_image", None)
    assert validate_dataset(open_catalog(root)) == 4


def test_unusual_complete_images_pass(root):
    with (root / "images/k/a/1.jpg").open("ab") as file:
        file.write(b"the video of a motion photo")
    save_array(root / "images/k/a/3.tif", NOISE)
    save_array(root / "images/k/a/4.png", np.zeros((200, 200, 3), np.uint8))
    save_array(root / "images/k/a/0.mask.png", NOISE[::2, ::2, 0])
    assert find_problems(root) == find_problems(root, thorough=False) == []


@pytest.mark.parametrize("thorough", [True, False])
def test_all_problems_are_reported_together(root, thorough):
    images, voxels = root / "images/k", root / "voxels/k"
    for name in ("a/0.png", "a/1.jpg", "u/2.webp"):
        truncate_file(images / name)
    (images / "t/0.png").write_bytes(b"")
    (images / "b/3.png").symlink_to("nowhere")
    save_array(images / "b/0.png", np.zeros((137, 137, 4), np.uint8), compress_level=1)
    save_array(images / "c/0.mask.png", np.zeros((24, 32), np.uint8))
    save_array(images / "c/1.mask.png", NOISE[:, :20, 0])
    (voxels / "a.npy").unlink()
    save_array(voxels / "b.npy", np.ones((8, 8, 8), bool))
    truncate_file(voxels / "c.npy")
    save_array(voxels / "v.npy", np.zeros((4, 4, 4), bool))
    save_array(voxels / "t.npy", np.ones((4, 4, 5), bool))
    expected = {
        "images/k/a/0.png": "truncated",
        "images/k/a/1.jpg": "truncated",
        "images/k/u/2.webp": "truncated",
        "images/k/t/0.png": "not a",
        "images/k/b/3.png": "missing",
        "images/k/b/0.png": "fully transparent",
        "images/k/c/0.mask.png": "is empty",
        "images/k/c/1.mask.png": "is 20×24",
        "voxels/k/a.binvox": "missing",
        "voxels/k/b.npy": "wrong resolution: 8³, but the model needs 4³",
        "voxels/k/c.npy": "truncated",
        "voxels/k/v.npy": "empty grid",
        "voxels/k/t.npy": "wrong resolution: 4×4×5",
    }
    causes = find_causes(root, resolution=4, thorough=thorough)
    assert {name: cause[: len(expected[name])] for name, cause in causes.items()} == expected
    with pytest.raises(InputError, match="13 problems") as error:
        validate_dataset(open_catalog(root), 4)
    assert all(f"{root / name}: {cause}" in str(error.value) for name, cause in expected.items())


def test_only_thorough_check_detects_mid_file_corruption(root):
    truncate_file(root / "images/k/t/1.jpg")
    path = root / "images/k/a/0.png"
    path.write_bytes(path.read_bytes()[:100] + bytes(500) + path.read_bytes()[600:])
    assert find_causes(root).keys() == {"images/k/t/1.jpg", "images/k/a/0.png"}
    assert find_causes(root, thorough=False).keys() == {"images/k/t/1.jpg"}  # an evaluated view


def test_minority_resolution_is_reported(root):
    save_array(root / "voxels/k/a.npy", np.ones((8, 8, 8), bool))
    assert find_causes(root) == {"voxels/k/a.npy": "wrong resolution: 8³, but most grids are 4³"}


def test_split_and_file_problems_are_reported_together(root):
    write_split(root, LISTS | {"unlabel": ["u", "v", "t", "gone"], "val": ["v", "a"]})
    truncate_file(root / "images/k/b/0.png")
    causes = [f"{problem.path.name}: {problem.cause}" for problem in find_problems(root)]
    assert causes[:3] == [
        "split.json: k/a is in both train and val",
        "gone: no images of k gone",
        "split.json: k/t is in both unlabel and test; training excludes it",
    ]
    assert len(causes) == 4 and causes[3].startswith("0.png: truncated")


def test_duplicates_across_splits_are_only_warnings(root):
    for name in "bt":
        save_array(root / f"voxels/k/{name}.npy", make_tower_grid(0))
    assert find_causes(root) == {
        "split.json": "k/t in test has the same shape as k/a in train; put them in one list"
    }
    assert validate_dataset(open_catalog(root)) == 4


def test_paired_photos_are_validated(root):
    for name in ("t/1.jpg", "v.jpg", "nobody.jpg"):
        save_array(root / "paired/k" / name, NOISE[::-1])
    truncate_file(root / "paired/k/t/1.jpg")
    causes = find_causes(root)
    assert causes.keys() == {"paired/k/t/1.jpg", "paired/k/nobody.jpg"}
    assert causes["paired/k/nobody.jpg"] == "is paired with k/nobody, which has no grid"
    with pytest.raises(InputError, match=r"(?s)1 problem.*t/1\.jpg: truncated"):
        validate_dataset(open_catalog(root))


@pytest.mark.parametrize("name", ["images/k/loop", "images/k/a/3.png", "photos/x", "split.json"])
def test_symlink_loop_is_reported(root, name):
    (root / "photos").mkdir()
    (root / name).unlink(missing_ok=True)
    (root / name).symlink_to(root / name)
    with pytest.raises(InputError, match=f"{name}: "):
        find_problems(root)


def test_split_without_labelled_objects_is_reported(root):
    write_split(root, {"unlabel": ["u"]})
    assert find_causes(root) == {".": "the split has no labelled object to train on"}
    with pytest.raises(InputError, match="no labelled"):
        validate_dataset(open_catalog(root))


def test_gap_in_rendering_numbers_is_reported_as_missing(tmp_path):
    views = "ShapeNetRendering/k/a/rendering"
    for name in ("01.png", "03.png"):
        save_array(tmp_path / views / name, NOISE)
    write_split(tmp_path, {"train": ["a"]})
    missing = ["ShapeNetVox32/k/a/model.binvox", f"{views}/00.png", f"{views}/02.png"]
    assert find_causes(tmp_path, thorough=False) == dict.fromkeys(missing, "missing")


def test_error_message_truncates_long_problem_list(root):
    for number in range(25):
        (root / f"images/k/a/bad{number}.png").touch()
    assert len(find_problems(root)) == 25
    with pytest.raises(InputError, match=r"(?s)25 problems.*and 5 more"):
        validate_dataset(open_catalog(root))
