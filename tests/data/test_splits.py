import json
from dataclasses import replace

import pytest

from ssp3d.data.splits import (
    CategorySplit,
    Split,
    assign_new_objects,
    create_seeded_split,
    read_split,
    write_split,
)
from ssp3d.errors import InputError

ENTRIES = [
    {"taxonomy_id": "02", "taxonomy_name": "café", "train": ["b", "a"], "test": ["é"]},
    {"taxonomy_id": "01", "baseline": {"1-view": 0.5}, "unlabel": ["a"], "val": ["v"]},
]
EXPECTED = Split(
    (
        CategorySplit("01", "01", unlabelled=("a",), val=("v",)),
        CategorySplit("02", "café", labelled=("a", "b"), test=("é",)),
    )
)


def make_names(count):
    return [f"object {number}" for number in range(count)]


def count_objects(category):
    return tuple(map(len, (category.labelled, category.unlabelled, category.val, category.test)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("accent", ["\u00e9", "e\u0301"])
def test_read_split_handles_encodings_and_unicode_forms(tmp_path, encoding, accent):
    text = json.dumps(ENTRIES, indent=1, ensure_ascii=False).replace("é", accent)
    (tmp_path / "s.json").write_text(text, encoding, newline="\r\n")
    assert read_split(tmp_path / "s.json") == EXPECTED


def test_write_split_uses_paper_keys_and_round_trips(tmp_path):
    write_split(tmp_path / "s.json", EXPECTED)
    assert json.loads((tmp_path / "s.json").read_text())[0] == {
        **{"taxonomy_id": "01", "taxonomy_name": "01"},
        **{"train": [], "unlabel": ["a"], "val": ["v"], "test": []},
    }
    assert read_split(tmp_path / "s.json") == EXPECTED


def test_digest_depends_only_on_membership():
    first, second = EXPECTED.categories
    assert (
        Split((replace(second, labelled=("b", "a")), first)).compute_digest()
        == EXPECTED.compute_digest()
    )
    moved = replace(second, labelled=("a",), unlabelled=("b",))
    assert Split((first, moved)).compute_digest() != EXPECTED.compute_digest()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"train": []}, "not a split file"),
        ([], "not a split file"),
        ([{"taxonomy_id": 2691156, "train": []}], 'entry 1 needs a "taxonomy_id"'),
        ([{"taxonomy_id": "a", "train": "x"}], "'train' must be a list"),
        ([{"taxonomy_id": "a", "test": [412]}], "'test' must be a list"),
        ([{"taxonomy_id": "a", "unlabeled": ["x"]}], "unknown list 'unlabeled'"),
        ([{"taxonomy_id": "a"}], "none of the lists"),
        ([{"taxonomy_id": "a", "train": []}] * 2, "'a' more than once"),
        ({"images": []}, "needs 'train' or 'test' in its name"),
    ],
)
def test_malformed_split_file_is_rejected(tmp_path, content, message):
    (tmp_path / "s.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=rf"s\.json: .*{message}"):
        read_split(tmp_path / "s.json")


def test_read_split_handles_mesh_rcnn_files(tmp_path):
    def write_coco_file(path, *photos):
        path.write_text(json.dumps({"images": [{"file_name": f"img/{name}"} for name in photos]}))

    train, test = tmp_path / "pix3d_s1_train.json", tmp_path / "pix3d_s1_test.json"
    write_coco_file(test, "bed/0002.jpeg")
    with pytest.raises(InputError, match="both are missing"):
        read_split(test)

    photos = ["bed/0001.png", "bed/0002.jpeg", "bed/0003.png", "tool/0002.tiff"]
    (tmp_path / "pix3d.json").write_text(json.dumps([{"img": f"img/{name}"} for name in photos]))
    assert read_split(test).categories == (
        CategorySplit("bed", "bed", labelled=("0001", "0003"), test=("0002",)),
        CategorySplit("tool", "tool", labelled=("0002",)),
    )

    write_coco_file(train, "bed/0003.png")
    expected = Split((CategorySplit("bed", "bed", labelled=("0003",), test=("0002",)),))
    assert read_split(train) == read_split(test) == expected

    test.unlink()
    with pytest.raises(InputError, match=r"pix3d_s1_test\.json: missing"):
        read_split(train)


@pytest.mark.parametrize(
    ("count", "ratio", "expected"),
    [
        (1000, 1, (700, 0, 100, 200)),
        (1000, 0.35, (245, 455, 100, 200)),  # 0.35 * 700 falls just short in floating point
        (1000, 0.011, (7, 693, 100, 200)),
        (10, 0.01, (1, 6, 1, 2)),
        (5, 1, (3, 0, 1, 1)),
        (2, 0.01, (1, 0, 0, 1)),
        (1, 0.01, (1, 0, 0, 0)),
    ],
)
def test_seeded_split_sizes(count, ratio, expected):
    (category,) = create_seeded_split(
        {"a": make_names(count), "none": []}, labelled_ratio=ratio
    ).categories
    assert count_objects(category) == expected
    assigned = category.labelled + category.unlabelled + category.val + category.test
    assert sorted(assigned) == sorted(make_names(count))


def test_seeded_split_depends_only_on_seed_and_category():
    (first,) = create_seeded_split({"a": make_names(100)}).categories
    assert (
        create_seeded_split({"b": make_names(7), "a": make_names(100)[::-1]}).categories[0] == first
    )
    assert create_seeded_split({"a": make_names(100)}, seed=1).categories[0].test != first.test


def test_seeded_split_digest_is_stable():
    objects = {"a": make_names(37), "b": make_names(5), "c": make_names(1)}
    assert (
        create_seeded_split(objects, labelled_ratio=0.5, seed=3).compute_digest()
        == "4a15fb688d098d2d"
    )


def test_incremental_assignment_is_stable_and_keeps_fractions():
    assignments = {}
    for name in make_names(100):
        extended = assign_new_objects([*assignments, ("a", name)], assignments)
        assert extended.items() >= assignments.items()
        assignments = extended
    assert count_objects(Split.from_assignments(assignments).categories[0]) == (70, 0, 10, 20)


@pytest.mark.parametrize("seed", range(5))
def test_duplicates_leave_every_category_a_labelled_object(seed):
    groups = [[("backup", name), (name, "only")] for name in make_names(10)]
    objects = [key for group in groups for key in group]
    assert set(assign_new_objects(objects, duplicate_groups=groups, seed=seed).values()) == {
        "labelled"
    }


def test_larger_ratio_only_adds_labels():
    few, more = (
        create_seeded_split({"a": make_names(200)}, labelled_ratio=r).categories[0]
        for r in (0.1, 0.5)
    )
    assert set(few.labelled) < set(more.labelled)
    assert (few.val, few.test) == (more.val, more.test)


@pytest.mark.parametrize("ratio", [0, 5, -0.1, float("nan")])
def test_out_of_range_ratio_is_rejected(ratio):
    with pytest.raises(InputError, match="labelled_ratio"):
        create_seeded_split({"a": make_names(3)}, labelled_ratio=ratio)
