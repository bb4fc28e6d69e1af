"""Combines a layout and a split into the list of each split's objects and files."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ssp3d.data.layouts import open_layout
from ssp3d.data.layouts.base import Layout, Problem, list_source_files
from ssp3d.data.shape_comparison import (
    find_duplicate_shapes,
    find_misaligned_objects,
    read_coarse_shapes,
)
from ssp3d.data.splits import (
    CategorySplit,
    ObjectKey,
    Split,
    assign_new_objects,
    create_seeded_split,
    describe_leaks,
    read_split,
    sample_labelled_objects,
)
from ssp3d.errors import InputError
from ssp3d.images.io import ImageRecord
from ssp3d.runtime.io import normalize_nfc

_MAX_REPORTED_PROBLEMS = 20


@dataclass(frozen=True, slots=True)
class ObjectRecord:
    """One object's files. `category` is -1 if unknown, and `images[0]` is the test view."""

    category: int
    name: str
    voxels: Path | None
    images: Sequence[ImageRecord]
    surface: Path | None = None  # only for an object prepared from a mesh

    @property
    def is_standalone_photo(self) -> bool:
        return self.name.startswith("photos/")


@dataclass(frozen=True)
class Catalog:
    """Each split's objects, in a deterministic order. Their `category` indexes `categories`."""

    categories: tuple[str, ...]
    labelled: Sequence[ObjectRecord]
    unlabelled: Sequence[ObjectRecord]
    val: Sequence[ObjectRecord]
    test: Sequence[ObjectRecord]
    split_hash: str
    paired: Sequence[ObjectRecord] = ()
    """The validation and test objects that have real photos, with those as their images."""
    rendered: bool = False
    """Whether the objects' images, outside `paired`, are known to be renderings."""
    all_views: bool = False
    """Whether held-out objects are evaluated on all their images, or only on the first."""
    has_split_file: bool = field(default=False, compare=False)

    def merge_held_out(self) -> "Catalog":
        """Return a copy with the validation and test objects moved to `labelled`."""
        labelled = (*self.labelled, *self.val, *self.test)
        return replace(self, labelled=labelled, val=(), test=(), paired=())

    def get_evaluation_images(self) -> Iterator[Sequence[ImageRecord]]:
        """Yield the evaluated images of each held-out object."""
        view_count = None if self.all_views else 1
        return (record.images[:view_count] for record in (*self.val, *self.test))

    def get_fingerprinted_images(self) -> Iterator[Sequence[ImageRecord]]:
        """Yield all images of each training object, and then the first of each held-out object."""
        yield from (record.images for record in (*self.labelled, *self.unlabelled))
        yield from (record.images[:1] for record in (*self.val, *self.test))

    def compute_digest(self) -> str:
        """Hash the dataset, independently of the location of its directory.

        The hash covers the split, the images' names, sizes and boxes, the contents of the labelled
        grids and the sizes of the held-out grids. It excludes predicted masks, and paired photos,
        which do not affect training.
        """
        digest = hashlib.sha256()

        def update_digest(content: object) -> None:
            digest.update(ascii(content).encode())

        update_digest(self.categories)
        for records in (self.labelled, self.unlabelled, self.val, self.test):
            update_digest([(record.category, record.name) for record in records])
        try:
            for images in self.get_fingerprinted_images():
                files = [
                    (_get_name_and_size(path), mask and _get_name_and_size(mask), box)
                    for path, mask, box in list_source_files(images)
                ]
                update_digest(files)
            for path in dict.fromkeys(record.voxels for record in self.labelled if record.voxels):
                digest.update(path.read_bytes())
            held_out = (*self.val, *self.test)
            update_digest([record.voxels.stat().st_size for record in held_out if record.voxels])
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}") from error
        return digest.hexdigest()[:16]


def open_catalog(
    root: str | Path,
    split: str | Path | None = None,
    *,
    labelled_ratio: float | None = None,
    seed: int = 0,
    trained_hash: str | None = None,
) -> Catalog:
    """List a dataset in any supported layout.

    No image is decoded. Grids are read only for a seeded split of the directory layout, which
    keeps duplicate shapes in one split.

    Args:
        root: the dataset's directory.
        split: a split file, as given or relative to `root`. The default is root/split.json, or a
            seeded split if that does not exist.
        labelled_ratio: the fraction of each category's training objects to sample as labelled. It
            overrides the split file's choice.
        seed: for the seeded split and for `labelled_ratio`.
        trained_hash: a trained model's `split_hash`. If the seeded split has this hash before
            duplicates are grouped, they are left ungrouped, so that the model's training objects
            stay out of its test set.

    Raises:
        InputError: the layout or the split has problems. The message lists them.
    """
    catalog, errors, _ = scan_dataset(
        root, split, labelled_ratio=labelled_ratio, seed=seed, trained_hash=trained_hash
    )
    raise_on_problems(errors)
    return catalog


def raise_on_problems(problems: Sequence[Problem]) -> None:
    """Raise one `InputError` that lists `problems`, if there are any."""
    if problems:
        lines = [f"the dataset has {len(problems):,} problem{'s' * (len(problems) > 1)}:"]
        lines += [f"  {problem}" for problem in problems[:_MAX_REPORTED_PROBLEMS]]
        if len(problems) > _MAX_REPORTED_PROBLEMS:
            lines.append(f"  and {len(problems) - _MAX_REPORTED_PROBLEMS:,} more")
        raise InputError("\n".join([*lines, "`ssp3d check` lists every problem."]))


def scan_dataset(
    root: str | Path,
    split_file: str | Path | None,
    *,
    labelled_ratio: float | None,
    seed: int,
    trained_hash: str | None = None,
    compare_shapes: bool = False,
) -> tuple[Catalog, list[Problem], list[Problem]]:
    """Like `open_catalog`, but return `(catalog, errors, warnings)`. Warnings allow training.

    With `compare_shapes`, the warnings include duplicates across splits and misaligned objects.
    """
    root = Path(root).absolute()
    layout = open_layout(root)
    split_path = _find_split_file(root, split_file)
    errors: list[Problem] = []
    warnings: list[Problem] = []

    def resolve_split(split: Split) -> Split:
        return Split(
            tuple(_resolve_category(layout, c, labelled_ratio, seed) for c in split.categories)
        )

    if split_path is None:
        split = _create_default_split(layout, seed)
        if not layout.is_benchmark and resolve_split(split).compute_digest() != trained_hash:
            split = _group_duplicates(layout, split, seed)
    else:
        split, errors, warnings = _read_and_validate_split(layout, split_path)
    split = resolve_split(split)
    if compare_shapes and not layout.is_benchmark:
        warnings += _find_shape_problems(layout, split, split_path or root)

    records: dict[str, list[ObjectRecord]] = {
        split_name: [] for split_name in ("labelled", "unlabelled", "val", "test")
    }
    for index, category in enumerate(split.categories):
        for split_name in records:
            for name in getattr(category, split_name):
                views = layout.get_images(category.id, name)
                if not views:
                    cause = f"no images of {category.name} {name}"
                    errors.append(Problem(Path(views.directory), cause))
                voxels = surface = None
                if split_name != "unlabelled":
                    voxels = layout.get_voxel_path(category.id, name)
                    surface = layout.find_surface_path(category.id, name)
                records[split_name].append(ObjectRecord(index, name, voxels, views, surface))
    records["unlabelled"] += _list_implicit_unlabelled(layout, split)
    labelled, unlabelled, val, test = map(tuple, records.values())

    photos = layout.get_paired_photos()
    paired = tuple(
        replace(record, images=photos[key])
        for record in (*val, *test)
        if (key := (split.categories[record.category].id, record.name)) in photos
    )
    warnings += [
        Problem(views[0].path, f"is paired with {category}/{name}, which has no grid")
        for (category, name), views in photos.items()
        if not layout.has_voxels(category, name)
    ]
    catalog = Catalog(
        tuple(
            layout.get_display_name(c.id) if c.name == c.id else c.name for c in split.categories
        ),
        labelled,
        unlabelled,
        val,
        test,
        split_hash=split.compute_digest(),
        paired=paired,
        rendered=layout.rendered,
        all_views=not layout.is_benchmark,
        has_split_file=split_path is not None,
    )
    return catalog, layout.problems + errors, warnings


def _get_name_and_size(path: str) -> tuple[str, int]:
    return normalize_nfc(path.rpartition("/")[2]), os.stat(path).st_size  # noqa: PTH116


def _find_split_file(root: Path, split_file: str | Path | None) -> Path | None:
    if split_file is None:
        return root / "split.json" if os.path.lexists(root / "split.json") else None
    for candidate in (Path(split_file), root / split_file):
        if candidate.exists():
            return candidate
    raise InputError(f"{split_file}: no such split file in the working directory or in {root}")


def _create_default_split(layout: Layout, seed: int) -> Split:
    """Split the objects that have a grid. The other objects of their categories are unlabelled."""
    objects = layout.list_objects()
    with_voxels = {
        category: {name for name in names if layout.has_voxels(category, name)}
        for category, names in objects.items()
    }
    categories = create_seeded_split(with_voxels, seed=seed).categories
    if not categories:
        raise_on_problems(layout.problems)
        paths = (layout.get_voxel_path(c, names[0]) for c, names in objects.items() if names)
        example = next(paths, None)
        raise InputError(
            f"{layout.root}: no object has a voxel grid"
            + (f"; expected, for example, {example}" if example else "")
        )
    return Split(
        tuple(
            replace(c, unlabelled=tuple(n for n in objects[c.id] if n not in with_voxels[c.id]))
            for c in categories
        )
    )


def _read_shapes(layout: Layout, split: Split) -> dict[ObjectKey, bytes]:
    keys = (key for key, name in split.get_assignments().items() if name != "unlabelled")
    return read_coarse_shapes({key: layout.get_voxel_path(*key) for key in keys})


def _group_duplicates(layout: Layout, split: Split, seed: int) -> Split:
    """Return the seeded `split`, reassigned if it separates duplicates of one shape."""
    assignments = split.get_assignments()
    groups = find_duplicate_shapes(_read_shapes(layout, split))
    if not any(describe_leaks(assignments, groups)):
        return split
    keys = [key for key, split_name in assignments.items() if split_name != "unlabelled"]
    reassigned = assign_new_objects(keys, duplicate_groups=groups, seed=seed)
    return Split.from_assignments(assignments | reassigned)


def _find_shape_problems(layout: Layout, split: Split, split_path: Path) -> list[Problem]:
    shapes = _read_shapes(layout, split)
    leaks = describe_leaks(split.get_assignments(), find_duplicate_shapes(shapes))
    misaligned = find_misaligned_objects(shapes)
    return [
        *(Problem(split_path, leak) for leak in leaks),
        *(Problem(layout.get_voxel_path(*key), cause) for key, cause in misaligned.items()),
    ]


def _read_and_validate_split(
    layout: Layout, path: Path
) -> tuple[Split, list[Problem], list[Problem]]:
    """Return `(split, errors, warnings)`."""
    objects = layout.list_objects()
    listed_categories = read_split(path, layout.root).categories
    val_is_test = all(category.val == category.test for category in listed_categories)
    categories, errors = [], []
    warnings: list[Problem] = []
    for category in listed_categories:
        if category.id not in objects:  # reported once, and not for each of its objects
            cause = f"lists the category {category.id!r}, which {layout.root} does not have"
            errors.append(Problem(path, cause))
            continue
        if val_is_test:  # as in the paper's Pix3D file; a model is never selected on test data
            category = replace(category, val=())
        labelled, val, test = set(category.labelled), set(category.val), set(category.test)
        for problems, overlap, lists in (
            (errors, labelled & val, "train and val"),
            (errors, labelled & test, "train and test"),
            (errors, val & test, "val and test"),
            (warnings, test & set(category.unlabelled), "unlabel and test; training excludes it"),
        ):
            problems.extend(
                Problem(path, f"{category.id}/{name} is in both {lists}")
                for name in sorted(overlap)
            )
        categories.append(category)
    return Split(tuple(categories)), errors, warnings


def _resolve_category(
    layout: Layout, category: CategorySplit, labelled_ratio: float | None, seed: int
) -> CategorySplit:
    """Exclude held-out and unpublished objects from training, and apply `labelled_ratio`."""
    key = category.id
    labelled = tuple(name for name in category.labelled if not layout.is_unpublished(key, name))
    pool = {name for name in category.unlabelled if not layout.is_unpublished(key, name)}
    pool = pool.difference(category.val, category.test).union(labelled)
    if labelled_ratio is not None:
        listed = set(labelled)
        candidates = (name for name in pool if name in listed or layout.has_voxels(key, name))
        labelled, _ = sample_labelled_objects(key, candidates, labelled_ratio, seed)
    return replace(category, labelled=labelled, unlabelled=tuple(sorted(pool.difference(labelled))))


def _list_implicit_unlabelled(layout: Layout, split: Split) -> Iterator[ObjectRecord]:
    """Yield the unlabelled objects and photos that need no entry in the split."""
    indices: dict[str | None, int] = {c.name: i for i, c in enumerate(split.categories)}
    indices |= {c.id: i for i, c in enumerate(split.categories)}
    listed = {c.id: {*c.labelled, *c.unlabelled, *c.val, *c.test} for c in split.categories}
    for category, name in layout.list_unlabelled_objects():
        if name not in listed.get(category, ()):
            views = layout.get_images(category, name)
            yield ObjectRecord(indices.get(category, -1), name, None, views)
    for directory_name, name, views in layout.list_standalone_photos():
        yield ObjectRecord(indices.get(directory_name, -1), name, None, views)
