"""Creates, reads and updates the assignment of objects to labelled, unlabelled, val and test."""

import hashlib
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from ssp3d.errors import InputError
from ssp3d.runtime.io import normalize_nfc, read_json, write_json

ObjectKey = tuple[str, str]
"""An object's category and name."""

_VAL_FRACTION, _TEST_FRACTION = 0.1, 0.2
# Each split name, and its key in the paper's split files.
_FILE_KEYS = {"labelled": "train", "unlabelled": "unlabel", "val": "val", "test": "test"}


@dataclass(frozen=True)
class CategorySplit:
    """One category's object names. `id` is its directory name, and `name` its display name."""

    id: str
    name: str
    labelled: tuple[str, ...] = ()
    unlabelled: tuple[str, ...] = ()
    val: tuple[str, ...] = ()
    test: tuple[str, ...] = ()


@dataclass(frozen=True)
class Split:
    categories: tuple[CategorySplit, ...]

    @classmethod
    def from_assignments(cls, assignments: Mapping[ObjectKey, str]) -> "Split":
        """Build a split from each object's split name."""
        grouped: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for (category, name), split_name in assignments.items():
            grouped[category][split_name].append(name)
        return cls(
            tuple(
                CategorySplit(category, category, **{k: _sort_names(v) for k, v in lists.items()})
                for category, lists in sorted(grouped.items())
            )
        )

    def get_assignments(self) -> dict[ObjectKey, str]:
        """Map each object to its split name. Any other listing overrides "unlabelled"."""
        return {
            (category.id, name): split_name
            for category in self.categories
            for split_name in ("unlabelled", "labelled", "val", "test")
            for name in getattr(category, split_name)
        }

    def compute_digest(self) -> str:
        """Hash the membership of each list, independently of order and display names."""
        content = sorted(
            [category.id, *(sorted(getattr(category, split_name)) for split_name in _FILE_KEYS)]
            for category in self.categories
        )
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def create_seeded_split(
    objects: Mapping[str, Iterable[str]], *, labelled_ratio: float = 1.0, seed: int = 0
) -> Split:
    """Split each category's objects 70/10/20 into training, validation and test.

    `labelled_ratio` of the training objects are labelled, and at least one. The ratio does not
    affect validation or test. A category needs two objects for a test object, and five for a
    validation object.
    """
    keys = [
        (normalize_nfc(category), name)
        for category in objects
        for name in _sort_names(objects[category])
    ]
    categories = []
    for category in Split.from_assignments(assign_new_objects(keys, seed=seed)).categories:
        labelled, unlabelled = sample_labelled_objects(
            category.id, category.labelled, labelled_ratio, seed
        )
        categories.append(replace(category, labelled=labelled, unlabelled=unlabelled))
    return Split(tuple(categories))


def assign_new_objects(
    objects: Iterable[ObjectKey],
    existing: Mapping[ObjectKey, str] | None = None,
    duplicate_groups: Iterable[Sequence[ObjectKey]] = (),
    prefer_test: Collection[ObjectKey] = (),
    seed: int = 0,
) -> dict[ObjectKey, str]:
    """Return each object's split name, assigning new ones so that categories approach 70/10/20.

    Args:
        objects: all objects to include in the result.
        existing: assignments that do not change. Keys outside `objects` affect only their
            duplicates.
        duplicate_groups: each group is assigned to one split, and counts as one object.
        prefer_test: new objects to assign to test, as long as their category keeps one labelled.
        seed: determines the order in which new objects are assigned.
    """
    existing, objects = existing or {}, list(objects)
    representatives = {key: group[0] for group in duplicate_groups for key in group}

    def get_representative(key: ObjectKey) -> ObjectKey:
        return representatives.get(key, key)

    # If a group already spans several splits, its new members join the training side.
    assignments = {
        get_representative(key): split_name
        for split_name in reversed(_FILE_KEYS)
        for key in existing
        if existing[key] == split_name
    }
    test_keys = set(map(get_representative, prefer_test))
    names = defaultdict(list)
    for category, name in objects:
        names[category].append(name)
    members_by_category = []
    for category in sorted(names):
        shuffled = _shuffle_names(names[category], f"parts/{seed}/{category}")
        distinct = dict.fromkeys(get_representative((category, name)) for name in shuffled)
        members_by_category.append(sorted(distinct, key=lambda key: key not in test_keys))

    # Reserve a labelled object in every category first, since groups can span categories.
    for members in members_by_category:
        unassigned = [key for key in members if key not in assignments]
        if unassigned and all(assignments.get(key) != "labelled" for key in members):
            assignments[unassigned[-1]] = "labelled"
    assignments = dict.fromkeys(test_keys, "test") | assignments
    for members in members_by_category:
        quota = Counter(
            test=max(math.floor(_TEST_FRACTION * len(members) + 0.5), 1),
            val=math.floor(_VAL_FRACTION * len(members) + 0.5),
        )
        quota.subtract(assignments[key] for key in members if key in assignments)
        for key in members:
            if key not in assignments:
                assignments[key] = next((s for s in ("test", "val") if quota[s] > 0), "labelled")
                quota[assignments[key]] -= 1
    return {key: existing.get(key) or assignments[get_representative(key)] for key in objects}


def describe_leaks(
    assignments: Mapping[ObjectKey, str], duplicate_groups: Iterable[Sequence[ObjectKey]]
) -> Iterator[str]:
    """Yield a message for each held-out object that has a duplicate in another split."""
    order = list(_FILE_KEYS)
    for group in duplicate_groups:
        members = [key for key in group if key in assignments]
        members.sort(key=lambda key: order.index(assignments[key]))
        for key in members:
            split_name, first_split_name = assignments[key], assignments[members[0]]
            if split_name != first_split_name and split_name in ("val", "test"):
                yield (
                    f"{'/'.join(key)} in {_FILE_KEYS[split_name]} has the same shape as "
                    f"{'/'.join(members[0])} in {_FILE_KEYS[first_split_name]}; "
                    "put them in one list"
                )


def sample_labelled_objects(
    category: str, pool: Iterable[str], labelled_ratio: float, seed: int
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Partition `pool` into (labelled, unlabelled). A larger ratio gives a superset of labels."""
    if not 0 < labelled_ratio <= 1:
        raise InputError(
            f"labelled_ratio: got {labelled_ratio}; it must be above 0 and at most 1 (5% is 0.05)"
        )
    names = _shuffle_names(pool, f"labels/{seed}/{category}")
    # Rounded down, as in the paper's split files.
    count = max(math.floor(labelled_ratio * len(names) + 1e-9), 1)
    return _sort_names(names[:count]), _sort_names(names[count:])


def write_split(path: str | Path, split: Split) -> None:
    """Write a split file in the paper's format."""
    content = [
        {"taxonomy_id": category.id, "taxonomy_name": category.name}
        | {key: getattr(category, split_name) for split_name, key in _FILE_KEYS.items()}
        for category in split.categories
    ]
    write_json(Path(path), content)


def update_split(
    path: Path, added: Mapping[ObjectKey, str], removed: Collection[ObjectKey]
) -> None:
    """Add and remove objects in a file of the paper's format, preserving its other content."""
    content = read_json(path) if path.exists() else []
    entries = {normalize_nfc(entry["taxonomy_id"]): entry for entry in content}
    for category, entry in entries.items():
        for key in entry.keys() & _FILE_KEYS.values():
            entry[key] = [
                name for name in entry[key] or () if (category, normalize_nfc(name)) not in removed
            ]
    for (category, name), split_name in sorted(added.items()):
        if category not in entries:
            entries[category] = {"taxonomy_id": category, "taxonomy_name": category}
            entries[category] |= {key: [] for key in _FILE_KEYS.values()}
        entries[category].setdefault(_FILE_KEYS[split_name], []).append(name)
    write_json(path, [e for e in entries.values() if any(map(e.get, _FILE_KEYS.values()))])


def read_split(path: str | Path, root: Path | None = None) -> Split:
    """Read a split file in the paper's or Mesh R-CNN's format. Overlaps are not resolved.

    If Mesh R-CNN's train file is missing, the training photos are the remainder of the pix3d.json
    in `root`, which defaults to the split file's directory.
    """
    path = Path(path)
    content = read_json(path)
    if isinstance(content, dict) and "images" in content:
        return _read_coco_pair(path, root or path.parent)
    if not isinstance(content, list) or not content:
        raise InputError(
            f"{path}: not a split file, which is a list with one entry for each category: "
            '[{"taxonomy_id": "chair", "train": [...], "val": [...], "test": [...]}]'
        )
    categories = [
        _parse_category(f"{path}: entry {number}", entry) for number, entry in enumerate(content, 1)
    ]
    for names in ([c.id for c in categories], [c.name for c in categories]):
        if repeated := [name for name in names if names.count(name) > 1]:
            raise InputError(f"{path}: lists the category {repeated[0]!r} more than once")
    return Split(tuple(sorted(categories, key=lambda category: category.id)))


def get_pix3d_key(image_path: str) -> ObjectKey:
    """Return a Pix3D photo's key: img/chair/0412.jpg gives ("chair", "0412")."""
    path = PurePosixPath(normalize_nfc(image_path))
    return path.parent.name, path.stem


def _sort_names(names: Iterable[str]) -> tuple[str, ...]:
    """Normalize, deduplicate and sort."""
    return tuple(sorted({normalize_nfc(name) for name in names}))


def _shuffle_names(names: Iterable[str], salt: str) -> list[str]:
    # Hash order is independent of library versions, and a new name preserves the others' order.
    return sorted(names, key=lambda name: hashlib.sha256(ascii((salt, name)).encode()).digest())


def _parse_category(location: str, entry: Any) -> CategorySplit:
    if not isinstance(entry, dict) or not isinstance(entry.get("taxonomy_id"), str):
        raise InputError(
            f'{location} needs a "taxonomy_id": the category\'s directory name, as a string'
        )
    valid_keys = ", ".join(_FILE_KEYS.values())
    for key, value in entry.items():
        if isinstance(value, list) and key not in _FILE_KEYS.values():
            raise InputError(f"{location} has the unknown list {key!r}; expected {valid_keys}")
    lists = {}
    for split_name, key in _FILE_KEYS.items():
        names = [] if entry.get(key) is None else entry[key]
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise InputError(f"{location}: {key!r} must be a list of object names, as strings")
        lists[split_name] = _sort_names(names)
    if not any(key in entry for key in _FILE_KEYS.values()):
        raise InputError(f"{location} has none of the lists {valid_keys}")
    name = str(entry.get("taxonomy_name") or "").strip() or entry["taxonomy_id"]
    return CategorySplit(normalize_nfc(entry["taxonomy_id"]), normalize_nfc(name), **lists)


def _read_coco_pair(path: Path, root: Path) -> Split:
    match = re.fullmatch(r"(.*)(?:train|test)(.*)", path.name)
    if match is None:
        raise InputError(
            f"{path}: a COCO-style split needs 'train' or 'test' in its name, "
            "as in pix3d_s1_test.json"
        )
    train_path, test_path = (path.with_name(key.join(match.groups())) for key in ("train", "test"))
    if not test_path.exists():
        raise InputError(f"{test_path}: missing; it lists the test photos for {path.name}")
    test, index_path = _read_photo_names(test_path), root / "pix3d.json"
    if train_path.exists():
        train = _read_photo_names(train_path)
    elif index_path.exists():
        train = {key: names - test[key] for key, names in _read_photo_names(index_path).items()}
    else:
        raise InputError(
            f"{path}: lists only test photos; the training photos come from {train_path} "
            f"or {index_path}, and both are missing"
        )
    return Split(
        tuple(
            CategorySplit(key, key, _sort_names(train.get(key, ())), test=_sort_names(test[key]))
            for key in sorted({*train, *test})
        )
    )


def _read_photo_names(path: Path) -> dict[str, set[str]]:
    """Map each category to its object names in a COCO-style file or in pix3d.json."""
    content = read_json(path)
    is_coco = isinstance(content, dict)
    field = "file_name" if is_coco else "img"
    names = defaultdict(set)
    try:
        for record in content["images"] if is_coco else content:
            category, name = get_pix3d_key(record[field])
            names[category].add(name)
    except (KeyError, TypeError) as error:
        raise InputError(f"{path}: needs a list of images, each with its {field!r}") from error
    return names
