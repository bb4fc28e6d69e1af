"""Updates split.json as objects are added and removed. No object ever changes its split."""

from collections.abc import Collection, Mapping
from pathlib import Path

from ssp3d.data.shape_comparison import find_duplicate_shapes
from ssp3d.data.splits import (
    ObjectKey,
    assign_new_objects,
    describe_leaks,
    read_split,
    update_split,
)
from ssp3d.preparation.manifest import Manifest

SPLIT_FILENAME = "split.json"


def read_assignments(root: Path) -> dict[ObjectKey, str]:
    """Return each object's split name in the dataset's split.json, which may be missing."""
    path = root / SPLIT_FILENAME
    return read_split(path).get_assignments() if path.exists() else {}


def assign_splits(
    manifest: Manifest,
    present: Collection[ObjectKey],
    shapes: Mapping[ObjectKey, bytes],
    paired: Collection[ObjectKey],
    seed: int,
) -> tuple[dict[ObjectKey, str], list[str]]:
    """Add new objects to split.json, and remove the manifest's objects that are not `present`.

    Returns:
        Each listed object's split name, and warnings.
    """
    path, entries = manifest.root / SPLIT_FILENAME, manifest.objects
    previous = read_assignments(manifest.root)
    for key, entry in entries.items():
        if not path.exists():  # deleting the file requests a new split
            entry.split_name, entry.listed = None, False
        if key in previous:
            entry.split_name, entry.listed = previous[key], key in present
    manifest.save()  # first, so that an interruption cannot lose a removed object's split

    removed = {key for key in previous if key in entries and key not in present}
    added = [key for key in present if not entries[key].listed]
    listed = [*(previous.keys() - removed), *added]
    # Removed objects count too, since a renamed mesh is a duplicate of its former object.
    existing = {key: e.split_name for key, e in entries.items() if e.split_name} | previous
    duplicate_groups = find_duplicate_shapes(shapes)
    assignments = assign_new_objects(listed, existing, duplicate_groups, paired, seed)
    if added or removed:
        update_split(path, {key: assignments[key] for key in added}, removed)
    for key in added:
        entries[key].split_name, entries[key].listed = assignments[key], True
    manifest.save()
    leaks = [f"{path}: {leak}" for leak in describe_leaks(assignments, duplicate_groups)]
    return assignments, leaks + _describe_pairing_problems(assignments, paired)


def _describe_pairing_problems(
    assignments: Mapping[ObjectKey, str], paired: Collection[ObjectKey]
) -> list[str]:
    held_out = {key for key in paired if assignments.get(key) in ("val", "test")}
    warnings = [
        f"{'/'.join(key)} is not a test object in {SPLIT_FILENAME}, so its paired photos are not "
        "evaluated"
        for key in sorted((assignments.keys() & paired) - held_out)
    ]
    for category in sorted({category for category, _ in held_out}):
        split_names = [name for key, name in assignments.items() if key[0] == category]
        if 2 * (labelled_count := split_names.count("labelled")) < len(split_names):
            warnings.append(
                f"{category} trains on {labelled_count} of its {len(split_names)} objects, since "
                f"those with paired photos are held out; move some to train in {SPLIT_FILENAME} "
                "before training"
            )
    return warnings
