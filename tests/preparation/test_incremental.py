"""How repeated calls update a dataset's split, objects, photos and masks."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from trimesh.creation import box

import ssp3d
from ssp3d.data.catalog import open_catalog
from ssp3d.data.splits import read_split
from ssp3d.data.validation import find_problems
from ssp3d.images.io import is_predicted_mask


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(5):
        write_mesh(f"meshes/k/{number}.obj", number)


def run_prepare(meshes="meshes", **options):
    defaults = {"resolution": 16, "views": 1, "image_size": 8, "workers": 1, "backend": "builtin"}
    return ssp3d.prepare(meshes, "data", **defaults | options)


def create_parent(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return Path(name)


def write_mesh(name, number, scale=1):
    """Numbers 0 to 6 are boxes of increasing height, and higher numbers are pillars."""
    extents = (16, 2 * number + 2, 16) if number < 7 else (2 * number - 12, 16, 2 * number - 12)
    box(np.multiply(extents, scale)).export(create_parent(name))


def write_photo(name, seed=0, size=(64, 48)):
    pixels = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC).save(create_parent(name))


def read_assignments():
    return {
        "/".join(key): split_name
        for key, split_name in read_split("data/split.json").get_assignments().items()
    }


def read_files(directory):
    """Read all files but the predicted masks."""
    paths = (path for path in Path(directory).rglob("*") if not is_predicted_mask(path))
    return {p.relative_to(directory).as_posix(): p.read_bytes() for p in paths if p.is_file()}


def write_split(**lists):
    Path("data/split.json").write_text(json.dumps([{"taxonomy_id": "k", **lists}]))


def test_edited_split_is_preserved_when_objects_are_added():
    run_prepare()
    write_split(test=["3", "0", "1"], train=["2"], note="4 is a prototype")
    edited, before = Path("data/split.json").read_bytes(), read_assignments()
    run_prepare()
    assert Path("data/split.json").read_bytes() == edited
    write_mesh("meshes/k/5.obj", 5)
    write_mesh("meshes/other/6.obj", 6)
    run_prepare()
    assert read_assignments() == before | {"k/5": "val", "other/6": "labelled"}
    assert "4 is a prototype" in Path("data/split.json").read_text()


def test_restored_mesh_returns_to_its_split_under_any_name():
    run_prepare()
    write_split(test=["0", "1", "2", "3"], train=["4"])
    for name in "01":
        Path(f"meshes/k/{name}.obj").unlink()
    run_prepare()
    assert read_assignments().keys() == {"k/2", "k/3", "k/4"}
    write_mesh("meshes/k/0.stl", 6)
    write_mesh("meshes/k/renamed.obj", 1)
    run_prepare()
    assert read_assignments()["k/0"] == read_assignments()["k/renamed"] == "test"
    before = read_assignments()
    Path("meshes/k").rename("meshes/seat")
    run_prepare()
    assert read_assignments() == {
        key.replace("k/", "seat/"): split_name for key, split_name in before.items()
    }


def test_corrupted_mesh_keeps_its_object():
    run_prepare()
    before = read_assignments()
    Path("meshes/k/0.obj").write_text("")
    assert list(run_prepare().refused) == [Path("meshes/k/0.obj")] and read_assignments() == before


def test_new_file_does_not_take_existing_name():
    run_prepare()
    before = read_files("data/voxels")
    write_mesh("meshes/k/0.glb", 6)
    run_prepare()
    assert read_files("data/voxels").items() > before.items() and "k/0-glb" in read_assignments()


@pytest.mark.parametrize("has_manifest", [True, False])
def test_second_directory_adds_without_overwriting(has_manifest):
    write_photo("photos/a.jpg")
    run_prepare(photos="photos")
    if not has_manifest:
        Path("data/sources.json").unlink()
    before, grids = read_assignments(), read_files("data/voxels")
    write_mesh("more/k/0.obj", 6)
    shutil.copy("meshes/k/1.obj", "more/k")
    write_photo("more photos/a.jpg", 1)
    write_photo("real/k/0.jpg", 2)
    report = run_prepare("more", photos="more photos", paired="real")
    assert "0.obj: is named 0-obj, since k/0" in str(report)
    # Without a manifest, more/k/0.obj cannot be told from an edited meshes/k/0.obj.
    assert read_assignments() == before | {"k/0-obj": "test" if has_manifest else before["k/0"]}
    assert read_files("data/voxels").items() > grids.items()
    assert read_files("data/paired").keys() == {"k/0-obj/0.jpg"}
    assert run_prepare(photos="photos").reused == 6 and len(read_assignments()) == 6
    second = Path("more photos/a.jpg").read_bytes()
    assert read_files("data/photos") == read_files("photos") | {"a-2.jpg": second}


@pytest.mark.parametrize("has_manifest", [True, False])
def test_moving_source_directories_changes_only_manifest(has_manifest):
    write_mesh("meshes/k/0.stl", 6)  # is named 0-stl
    for number, name in enumerate(["photos/a.jpg", "photos/a.png", "real/k/1.jpg"]):
        write_photo(name, number)
    write_photo("real/k/1.mask.png")
    shutil.copy("real/k/1.jpg", "photos/held out.jpg")
    run_prepare(photos="photos", paired="real")
    Path("data/photos/a.mask.png").write_bytes(b"edited")
    before, manifest = read_files("data"), Path("data/sources.json").read_text()
    if not has_manifest:
        Path("data/sources.json").unlink()
    for name in "meshes", "photos", "real":
        Path(name).rename(f"{name}-moved")
        manifest = manifest.replace(f'{name}",', f'{name}-moved",')
    report = run_prepare("meshes-moved", photos="photos-moved", paired="real-moved")
    assert (report.prepared, report.reused, report.photos, report.paired) == (6, 6, 2, 1)
    after = read_files("data")
    assert json.loads(after.pop("sources.json")) == json.loads(manifest)
    del before["sources.json"]
    assert after == before and not report.warnings


def test_changes_are_tracked_after_move_is_recorded():
    for number in range(2):
        write_photo(f"photos/{number}.jpg", number)
    run_prepare(photos="photos")
    before = read_assignments()
    Path("meshes").rename("cad")
    Path("photos").rename("shots")
    run_prepare("cad", photos="shots")
    write_mesh("cad/k/0.obj", 6)
    Path("cad/k/1.obj").unlink()
    Path("shots/1.jpg").unlink()
    assert run_prepare("cad", photos="shots").reused == 3
    assert read_assignments() == {key: name for key, name in before.items() if key != "k/1"}
    assert read_files("data/photos") == read_files("shots")


@pytest.mark.parametrize("split_name", ["test", "val", "labelled"])
def test_changes_made_together_with_move_lose_and_leak_nothing(split_name):
    for number in range(2):
        write_photo(f"photos/{number}.jpg", number)
    run_prepare(photos="photos")
    lists = {"train": ["1", "2"], "val": ["3"], "test": ["4"]}
    lists["train" if split_name == "labelled" else split_name].append("0")
    write_split(**lists)
    before, grids, photos = read_assignments(), read_files("data/voxels"), read_files("photos")
    Path("meshes").rename("cad")
    Path("photos").rename("shots")
    write_mesh("cad/k/0.obj", 6)
    Path("cad/k/1.obj").unlink()
    Path("shots/1.jpg").unlink()
    warnings = "\n".join(run_prepare("cad", photos="shots").warnings)
    for name in "meshes/k/0.obj", "meshes/k/1.obj", "photos/1.jpg":
        assert f"{Path(name).absolute()}: " in warnings
    assert read_assignments() == before | {"k/0-obj": split_name}
    assert read_files("data/voxels").items() > grids.items()
    assert read_files("data/photos") == photos
    assert set(ssp3d.load_cad("data").names) == {"k/0-obj", "k/2", "k/3", "k/4"}
    report = run_prepare("cad", photos="shots")
    assert (report.prepared, report.reused, report.warnings) == (6, 6, ())


def test_photo_changed_together_with_move_is_added_until_old_copy_is_deleted():
    for number, name in enumerate("ab"):
        write_photo(f"photos/{name}.jpg", number)
    run_prepare(photos="photos")
    before = read_files("photos")
    Path("photos").rename("shots")
    write_photo("shots/a.jpg", 2)
    run_prepare(photos="shots")
    assert read_files("data/photos") == before | {"a-2.jpg": Path("shots/a.jpg").read_bytes()}
    Path("data/photos/a.jpg").unlink()
    assert run_prepare(photos="shots").photos == 2
    assert not list(Path("data/photos").glob("a.*"))


def test_deleted_directory_keeps_its_objects_when_another_shares_files():
    run_prepare()
    before, grids = read_assignments(), read_files("data/voxels")
    shutil.copy("meshes/k/1.obj", create_parent("more/k/1.obj"))
    write_mesh("more/k/0.obj", 6)
    shutil.rmtree("meshes")
    run_prepare("more")
    assert read_assignments() == before | {"k/0-obj": before["k/0"]}
    assert read_files("data/voxels").items() > grids.items()


def test_unfinished_object_keeps_its_name_after_move():
    Path("meshes/k/0.obj").write_text("")
    run_prepare()
    Path("meshes").rename("cad")
    write_mesh("cad/k/0.obj", 0)
    run_prepare("cad")
    assert read_assignments().keys() == {f"k/{number}" for number in range(5)}


def test_removed_object_stays_out_of_split_after_move():
    run_prepare()
    write_split(train=["0", "1"], test=["2"])
    Path("meshes").rename("cad")
    run_prepare("cad")
    assert read_assignments().keys() == {"k/0", "k/1", "k/2"}


def test_renumbered_photo_is_not_duplicated_after_move():
    write_photo("photos/a.jpg", 0)
    write_photo("photos/a.png", 1)
    run_prepare(photos="photos")
    Path("photos/a.jpg").unlink()
    run_prepare(photos="photos")
    Path("photos").rename("shots")
    run_prepare(photos="shots")
    assert read_files("data/photos").keys() == {"a-2.png"}


def test_manifest_keys_are_stable():
    write_photo("photos/a.jpg")
    run_prepare(photos="photos")
    manifest = json.loads(Path("data/sources.json").read_text())
    assert list(manifest["objects"]["k/0"]) == ["folder", "source", "place", "listed"]
    expected = ["folder", "source", "sha256", "stamp", "thumbnail", "mask_sha256"]
    assert list(manifest["photos"]["photos/a.jpg"]) == expected


@pytest.mark.parametrize("seed", range(3))
def test_duplicate_meshes_share_split(seed):
    shutil.copytree("meshes/k", "meshes/backup/k")
    for number in range(5):
        write_mesh(f"meshes/k/{number}.stl", number, scale=25.4)
    run_prepare(seed=seed)
    assignments = read_assignments()
    assert all(
        assignments[f"k/{n}"] == assignments[f"k/{n}-stl"] == assignments[f"backup/k-{n}"]
        for n in range(5)
    )
    assert sorted(assignments.values()) == ["labelled"] * 9 + ["test"] * 3 + ["val"] * 3
    write_split(train=["0"], test=["0-stl"])
    assert "k/0-stl in test has the same shape as k/0 in train" in str(run_prepare(seed=seed))


def test_misaligned_mesh_is_reported():
    for number in range(4):
        extents = (16, 6 + 2 * number, 4) if number else (4, 6, 16)
        box(extents).export(create_parent(f"meshes/shelf/{number}.obj"))
    (warning,) = run_prepare().warnings
    assert warning.startswith(f"{Path('meshes/shelf/0.obj')}: is misaligned")


def test_copies_track_source_photos_and_masks():
    for number, name in enumerate(["gone", "unmasked", "changed", "remasked"]):
        write_photo(f"photos/k/{name}.jpg", number)
        write_photo(f"photos/k/{name}.mask.png", number)
    run_prepare(photos="photos")
    for name in "gone.jpg", "gone.mask.png", "unmasked.mask.png", "changed.mask.png":
        Path("photos/k", name).unlink()
    write_photo("photos/k/changed.jpg", 8)
    write_photo("photos/k/remasked.mask.png", 9)
    assert run_prepare(photos="photos").photos == 3
    assert read_files("data/photos") == read_files("photos")
    run_prepare()
    assert read_files("data/photos") == read_files("photos")


def test_mask_is_predicted_once_per_photo_version():
    write_photo("photos/a.jpg")
    assert [run_prepare(photos="photos").masks for _ in range(2)] == [1, 0]
    write_photo("photos/a.jpg", 1, (30, 20))
    assert run_prepare(photos="photos").masks == 1
    assert Image.open("data/photos/a.mask.png").size == (30, 20)


def test_user_edited_masks_are_kept_or_backed_up():
    names = ["kept", "touched", "corrected", "orphaned", "gone", "changed", "outranked"]
    for number, name in enumerate(names):
        write_photo(f"photos/{name}.jpg", number)
    write_photo("photos/corrected.mask.png")
    write_photo("photos/orphaned.mask.png")
    run_prepare(photos="photos")
    for name in names:
        Path(f"data/photos/{name}.mask.png").write_bytes(b"edited")
    write_photo("data/photos/by hand.jpg", 20)
    user_added = {"by hand.jpg": read_files("data/photos")["by hand.jpg"]}
    os.utime("photos/touched.jpg", (0, 0))
    Path("photos/orphaned.mask.png").unlink()
    Path("photos/gone.jpg").unlink()
    write_photo("photos/changed.jpg", 21)
    write_photo("photos/outranked.mask.png")
    run_prepare(photos="photos")
    edited_masks = {f"{name}.mask.png": b"edited" for name in names[:4]}
    assert read_files("data/photos") == read_files("photos") | edited_masks | user_added
    assert read_files("data/removed/photos") == {
        f"{name}.mask.png": b"edited" for name in names[4:]
    }


def test_paired_objects_and_photos_are_held_out():
    write_photo("real/k/0/front.jpg", 0)
    write_photo("real/k/0/front.mask.png", 0)
    write_photo("real/k/0/side.jpg", 1)
    write_photo("real/K/1.png", 2)
    write_photo("real/k/2.jpg", 3)
    shutil.copy("real/k/0/side.jpg", create_parent("photos/k/copy.jpg"))
    write_photo("photos/larger.jpg", 2, (320, 240))
    write_photo("photos/other.jpg", 4)
    assert run_prepare(photos="photos", paired="real").paired == 4
    catalog = open_catalog("data")
    assert {item.name: len(item.images) for item in catalog.paired} == {"0": 2, "1": 1, "2": 1}
    assert [item.name for item in catalog.test] == ["0", "1", "2"]
    assert catalog.paired[0].images[0].mask == Path.cwd() / "data/paired/k/0/front.mask.png"
    assert [item.name for item in catalog.unlabelled] == ["photos/other.jpg"]
    assert find_problems("data") == []


def test_later_pairing_keeps_split_and_removes_photo_from_training():
    write_photo("photos/a.jpg", 0, (320, 240))
    run_prepare(photos="photos")
    before = read_assignments()
    trained = next(key for key, split_name in before.items() if split_name == "labelled")
    write_photo(f"real/{trained}.jpg")
    assert f"{trained} is not a test object" in str(run_prepare(paired="real"))
    catalog = open_catalog("data")
    assert read_assignments() == before and not catalog.paired and not catalog.unlabelled


def test_category_keeps_one_labelled_object():
    for number in range(5):
        write_photo(f"real/k/{number}.jpg", number)
    assert "k trains on 1 of its 5 objects" in str(run_prepare(paired="real"))
    assert sorted(read_assignments().values()) == ["labelled"] + ["test"] * 4


def test_unmatched_paired_name_raises_before_writing():
    write_photo("real/k/00/a.jpg")
    with pytest.raises(ssp3d.InputError, match="00: matches no mesh; the nearest is k/0"):
        run_prepare(paired="real")
    assert not Path("data").exists()


def test_symlink_loops_are_reported():
    for name in "loop", "meshes/k/loop", "meshes/k/loop.obj", "photos/loop":
        create_parent(name).symlink_to(Path(name).absolute())
    Path("meshes/k/up").symlink_to("..")
    assert list(run_prepare().refused) == [Path("meshes/k/loop.obj")]
    for meshes, out, photos in [
        ("loop", "new", None),
        ("meshes", "loop", None),
        ("meshes", "new", "loop"),
        ("meshes", "new", "photos"),
    ]:
        with pytest.raises(ssp3d.InputError, match="loop: "):
            ssp3d.prepare(meshes, out, photos=photos)
