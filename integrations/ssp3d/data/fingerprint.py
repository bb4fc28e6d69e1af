"""Per-file hashes of a run's dataset, which allow resuming after corrupt images are removed."""

import hashlib
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from ssp3d.data.catalog import Catalog
from ssp3d.data.layouts.base import list_source_files
from ssp3d.errors import InputError
from ssp3d.runtime.io import write_atomically

_NPZ_KEYS = ("labelled", "held_out", "pictures")  # the stored names of the fields, in order
# A dataset counts as a different one if its removed images exceed both limits.
_MAX_REMOVED_COUNT, _MAX_REMOVED_FRACTION = 10, 0.05


class DatasetFingerprint(NamedTuple):
    """A 64-bit hash of each labelled object, each held-out object and each image."""

    labelled: np.ndarray
    held_out: np.ndarray
    images: np.ndarray

    @classmethod
    def from_catalog(cls, catalog: Catalog) -> Self:
        labelled = (
            (record.category, record.name, record.voxels and record.voxels.read_bytes())
            for record in catalog.labelled
        )
        held_out = (
            (split_name, record.category, record.name, record.voxels and _get_size(record.voxels))
            for split_name in ("val", "test")
            for record in getattr(catalog, split_name)
        )
        records = (*catalog.labelled, *catalog.unlabelled, *catalog.val, *catalog.test)
        images = (
            (record.category, record.name, _get_size(path), mask and _get_size(mask), box)
            for record, views in zip(records, catalog.get_fingerprinted_images(), strict=True)
            for path, mask, box in list_source_files(views)
        )
        return cls(
            hash_items([catalog.categories, *labelled]), hash_items(held_out), hash_items(images)
        )

    @classmethod
    def from_file(cls, path: Path) -> Self:
        try:
            with np.load(path) as arrays:
                return cls(*(arrays[key] for key in _NPZ_KEYS))
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{path}: damaged, so the run's dataset cannot be compared") from error

    def to_file(self, path: Path) -> None:
        arrays: dict[str, Any] = dict(zip(_NPZ_KEYS, self, strict=True))
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, **arrays)

    def is_repair_of(self, original: Self) -> bool:
        """Whether this is `original` with a few images removed or replaced, and no new object."""
        added_count = int(np.count_nonzero(~np.isin(self.images, original.images)))
        removed_count = len(original.images) - len(self.images) + added_count
        limit = max(_MAX_REMOVED_COUNT, _MAX_REMOVED_FRACTION * len(original.images))
        return bool(
            np.array_equal(self.labelled, original.labelled)
            and np.isin(self.held_out, original.held_out).all()
            and max(1, added_count) <= removed_count <= limit
        )


def hash_items(items: Iterable[object]) -> np.ndarray:
    """Return a uint64 hash of each item's `ascii` representation."""
    digests = (hashlib.sha256(ascii(item).encode()).digest()[:8] for item in items)
    return np.frombuffer(b"".join(digests), "<u8")


def _get_size(path: str | Path) -> int:
    return Path(path).stat().st_size
