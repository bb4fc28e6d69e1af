import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ssp3d
from ssp3d.data.catalog import open_catalog
from ssp3d.errors import InputError
from ssp3d.images.io import ImageRecord

CAR, CHAIR = "02958343", "03001627"


def create_files(root, *names):
    """The content is arbitrary, since listing opens no file."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"content")


def write_split(path, **lists_by_category):
    entries = [{"taxonomy_id": key, **lists} for key, lists in lists_by_category.items()]
    path.write_text(json.dumps(entries))
    return path


def describe_splits(catalog):
    return [
        " ".join(f"{record.category}:{record.name}" for record in records)
        for records in (catalog.labelled, catalog.unlabelled, catalog.val, catalog.test)
    ]


@pytest.fixture
def r2n2(tmp_path):
    root = tmp_path / "shape net"
    for category in (CAR, CHAIR):
        for name in "abcdef":  # names repeat across categories, as ShapeNet's do
            views = f"ShapeNetRendering/{category}/{name}/rendering"
            create_files(
                root, *(f"{views}/{n}" for n in ("01.png", "00.png", "._00.png", "renderings.txt"))
            )
            create_files(root, f"ShapeNetVox32/{category}/{name}/model.binvox")
    create_files(root, "ShapeNetRendering/.DS_Store", f"ShapeNetRendering/{CAR}/Thumbs.db")
    lists = {"train": ["a"], "unlabel": ["a", "b", "c", "d", "e", "f"], "val": ["e"], "test": ["f"]}
    write_split(root / "paper.json", **{CHAIR: lists | {"taxonomy_name": "seat"}, CAR: lists})
    return root


def test_r2n2_with_split_file(r2n2):
    shutil.rmtree(r2n2 / "ShapeNetVox32" / CAR / "b")
    catalog = open_catalog(r2n2, Path("paper.json"))
    assert catalog.categories == ("car", "seat")
    assert describe_splits(catalog) == ["0:a 1:a", "0:b 0:c 0:d 1:b 1:c 1:d", "0:e 1:e", "0:f 1:f"]
    assert {record.voxels for record in catalog.unlabelled} == {None}
    record, views = catalog.test[1], r2n2 / "ShapeNetRendering" / CHAIR / "f" / "rendering"
    assert record.voxels == r2n2 / "ShapeNetVox32" / CHAIR / "f" / "model.binvox"
    assert list(record.images) == [ImageRecord(views / "00.png"), ImageRecord(views / "01.png")]
    assert pickle.loads(pickle.dumps(catalog)) == catalog


def test_r2n2_without_split_file(r2n2):
    shutil.rmtree(r2n2 / "ShapeNetVox32" / CAR / "b")
    catalog = open_catalog(r2n2)
    assert catalog.categories == ("car", "chair")
    assert describe_splits(catalog)[1] == "0:b"
    assert [len(records) for records in (catalog.labelled, catalog.val, catalog.test)] == [7, 2, 2]
    assert len(open_catalog(r2n2, labelled_ratio=0.01).labelled) == 2
    assert open_catalog(r2n2, seed=1).split_hash != catalog.split_hash


def test_labelled_ratio_samples_training_objects_with_grids(r2n2):
    half = open_catalog(r2n2, "paper.json", labelled_ratio=0.5)
    assert [len(half.labelled), len(half.unlabelled)] == [4, 4]
    assert {record.name for record in (*half.labelled, *half.unlabelled)} == set("abcd")
    assert describe_splits(half)[2:] == ["0:e 1:e", "0:f 1:f"]
    assert half.split_hash != open_catalog(r2n2, "paper.json").split_hash

    shutil.rmtree(r2n2 / "ShapeNetVox32" / CAR / "b")
    assert describe_splits(open_catalog(r2n2, "paper.json", labelled_ratio=1))[1] == "0:b"


def test_only_unpublished_car_may_be_missing(r2n2):
    split = write_split(
        r2n2 / "s.json", **{CAR: {"train": ["a", "f9c1d7748c15499c6f2bd1c4e9adb41"]}}
    )
    assert describe_splits(open_catalog(r2n2, split))[0] == "0:a"
    write_split(split, **{CAR: {"train": ["a", "gone"]}, "04": {"train": ["x", "y"]}})
    with pytest.raises(InputError, match=r"(?s)2 problems.*category '04'.*no images of .* gone"):
        open_catalog(r2n2, split)


@pytest.mark.parametrize("pair", [("train", "val"), ("train", "test"), ("val", "test")])
def test_overlapping_splits_are_rejected(r2n2, pair):
    lists = {"train": ["a"], "val": ["b"], "test": ["c"]}
    split = write_split(r2n2 / "s.json", **{CAR: lists | {p: [*lists[p], "d"] for p in pair}})
    with pytest.raises(InputError, match=f"{CAR}/d is in both {pair[0]} and {pair[1]}"):
        open_catalog(r2n2, split)


def test_digest_depends_on_content_and_not_on_location(r2n2, tmp_path):
    original = open_catalog(r2n2, "paper.json")
    copy = shutil.copytree(r2n2, tmp_path / "elsewhere", copy_function=shutil.copy)
    entries = json.loads((copy / "paper.json").read_text())
    (copy / "paper.json").write_text(json.dumps(entries[::-1], indent=8))
    assert open_catalog(copy, "paper.json").split_hash == original.split_hash
    digests = [open_catalog(copy, "paper.json").compute_digest()]
    assert digests == [original.compute_digest()]
    for name, content in [
        (f"ShapeNetVox32/{CAR}/a/model.binvox", b"CONTENT"),
        (f"ShapeNetRendering/{CAR}/b/rendering/01.png", b"longer content"),
        (f"ShapeNetRendering/{CAR}/b/rendering/02.png", b"content"),
        (f"ShapeNetRendering/{CAR}/f/rendering/00.png", b"longer content"),
    ]:
        (copy / name).write_bytes(content)
        digests.append(open_catalog(copy, "paper.json").compute_digest())
    assert len(set(digests)) == 5


@pytest.fixture
def pix3d(tmp_path):
    records = [
        {
            "img": f"img/chair/{name}",
            "img_size": [40, 30],
            "bbox": [1, 2, 30, 20],
            "mask": "mask/chair/0001.png",
            "voxel": "model/chair/IKEA/voxel_3.mat",
        }
        for name in ("0001.png", "0002.jpeg", "0003.tiff")
    ]
    (tmp_path / "pix3d.json").write_text(json.dumps(records))
    return tmp_path


def test_pix3d_paper_split_has_no_validation_set(pix3d):
    lists = {"train": ["0002"], "unlabel": ["0001"], "val": ["0003"], "test": ["0003"]}
    catalog = open_catalog(pix3d, write_split(pix3d / "s.json", chair=lists))
    assert describe_splits(catalog) == ["0:0002", "0:0001", "", "0:0003"]
    (record,) = catalog.labelled
    assert record.voxels == pix3d / "model/chair/IKEA/voxel_3.mat"
    assert list(record.images) == [ImageRecord(pix3d / "img/chair/0002.jpeg", None, (1, 2, 30, 20))]


def test_pix3d_mesh_rcnn_test_file_in_subdirectory(pix3d):
    split = pix3d / "splits" / "pix3d_s1_test.json"
    split.parent.mkdir()
    split.write_text(json.dumps({"images": [{"file_name": "img/chair/0002.jpeg"}]}))
    assert describe_splits(open_catalog(pix3d, split)) == ["0:0001 0:0003", "", "", "0:0002"]
    assert len(open_catalog(pix3d, split, labelled_ratio=0.5).unlabelled) == 1


def test_pix3d_reports_each_invalid_entry(pix3d):
    records = json.loads((pix3d / "pix3d.json").read_text())
    records[0]["bbox"] = [50, 50, 60, 60]
    del records[2]["img"]
    (pix3d / "pix3d.json").write_text(json.dumps(records))
    with pytest.raises(InputError, match=r"(?s)entry 1 .*covers no pixel.*entry 3 needs"):
        open_catalog(pix3d)


@pytest.fixture
def custom_root(tmp_path):
    create_files(
        tmp_path,
        *(f"images/chair/a/{name}" for name in ("2.png", "1.JPG", "1.mask.png", "cameras.json")),
        *("images/chair/b.v2.jpg", "images/chair/b.v2.mask.png", "images/chair/c.webp"),
        *("voxels/chair/a.binvox", "voxels/chair/b.v2.NPY", "voxels/chair/._a.binvox"),
        "images/lamp/d.png",
        *(
            "photos/chair/deep/e.jpg",
            "photos/f.jpg",
            "photos/f.mask.png",
            "photos/trip/chair/g.png",
        ),
    )
    return tmp_path


@pytest.mark.parametrize("with_split", [False, True])
def test_directory_layout(custom_root, with_split):
    if with_split:
        write_split(custom_root / "split.json", chair={"train": ["a", "b.v2"]})
    catalog = open_catalog(custom_root)
    assert catalog.categories == ("chair",)  # no lamp has a grid
    assert len(catalog.labelled) == 1 + with_split
    assert describe_splits(catalog)[1].split() == [
        *("0:c", "-1:d", "0:photos/chair/deep/e.jpg", "-1:photos/f.jpg"),
        "-1:photos/trip/chair/g.png",
    ]
    a, b = sorted((*catalog.labelled, *catalog.test), key=lambda record: record.name)
    chair = custom_root / "images/chair"
    assert list(a.images) == [
        ImageRecord(chair / "a/1.JPG", chair / "a/1.mask.png"),
        ImageRecord(chair / "a/2.png"),
    ]
    assert list(b.images) == [ImageRecord(chair / "b.v2.jpg", chair / "b.v2.mask.png")]
    assert b.voxels == custom_root / "voxels/chair/b.v2.NPY"
    assert catalog.unlabelled[3].images[0].mask == custom_root / "photos/f.mask.png"


@pytest.mark.parametrize(("e", "other"), [("\u00e9", "e\u0301"), ("e\u0301", "\u00e9")])
def test_names_match_in_nfc_and_nfd(tmp_path, e, other):
    create_files(tmp_path, f"images/canap{e}/{e}.png", f"images/canap{e}/{other}.mask.png")
    create_files(tmp_path, f"voxels/canap{other}/{other}.npy", f"photos/canap{other}/p.png")
    write_split(tmp_path / "split.json", **{f"canap{other}": {"train": [e]}})
    catalog = open_catalog(tmp_path)
    assert catalog.categories == ("canap\u00e9",)
    (record,), (photo,) = catalog.labelled, catalog.unlabelled
    assert record.voxels.exists() and record.images[0].mask.exists() and photo.category == 0


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("voxels/chair/a.npy", "second grid"),
        ("voxels/chair/z.npy", "no images of chair z"),
        ("images/chair/a.png", "same name"),
        ("images/loose.png", "in no category"),
    ],
)
def test_ambiguous_or_misplaced_file_is_rejected(custom_root, name, message):
    create_files(custom_root, name)
    with pytest.raises(InputError, match=message):
        open_catalog(custom_root)


def test_invalid_root_or_split_file_is_rejected(custom_root):
    for arguments, message in [
        ((custom_root / "gone",), "no such directory"),
        ((custom_root / "images",), "not a dataset"),
        ((custom_root, "gone.json"), "no such split file"),
    ]:
        with pytest.raises(InputError, match=message):
            open_catalog(*arguments)
    shutil.rmtree(custom_root / "voxels")
    with pytest.raises(InputError, match=r"no object has a voxel grid.*a\.binvox"):
        open_catalog(custom_root)
    (custom_root / "dataset.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="upgrade"):
        open_catalog(custom_root)


def test_only_prepared_and_r2n2_datasets_are_rendered(custom_root, r2n2):
    assert open_catalog(r2n2).rendered and not open_catalog(custom_root).rendered
    (custom_root / "dataset.json").write_text('{"format_version": 1}')
    assert open_catalog(custom_root).rendered


def test_paired_photos_cover_held_out_objects_and_change_no_hash(custom_root):
    write_split(custom_root / "split.json", chair={"train": ["a"], "test": ["b.v2"]})
    before = open_catalog(custom_root)
    create_files(
        custom_root,
        "paired/chair/a/1.jpg",
        "paired/chair/b.v2/1.jpg",
        "paired/chair/b.v2/1.mask.png",
    )
    for path in custom_root.glob("paired/*/*/1.jpg"):
        path.write_bytes(b"a photo")
    (custom_root / "photos/copy.jpg").write_bytes(b"a photo")
    after, directory = open_catalog(custom_root), custom_root / "paired/chair/b.v2"
    (record,) = after.paired
    assert list(record.images) == [ImageRecord(directory / "1.jpg", directory / "1.mask.png")]
    assert record.voxels == before.test[0].voxels and not before.paired
    assert describe_splits(after) == describe_splits(before)
    assert (after.split_hash, after.compute_digest()) == (
        before.split_hash,
        before.compute_digest(),
    )


def test_validation_does_not_import_torch():
    code = "import sys, ssp3d.data.validation; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(ssp3d.__file__).parents[1], check=True)
