"""sources.json, which records the source file of each object and photo in a dataset."""

import dataclasses
import functools
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ssp3d.data.layouts.directory import FORMAT_VERSION
from ssp3d.data.splits import ObjectKey
from ssp3d.errors import InputError
from ssp3d.images.io import find_images
from ssp3d.preparation.objects import read_source_record
from ssp3d.runtime.io import check_format, list_subdirectories, normalize_nfc, read_json, write_json

MANIFEST_FILENAME = "sources.json"
# The fields whose JSON key differs from their name.
_JSON_KEYS = {"directory": "folder", "split_name": "place", "size_and_mtime": "stamp"}


@dataclass
class ManifestEntry:
    """The source file of an object or a photo."""

    directory: str | None
    """The absolute source directory, or None if it is unknown."""
    source: str
    """The POSIX path within the source directory."""

    def has_source_file(self) -> bool:
        return self.directory is not None and Path(self.directory, self.source).exists()

    def set_source(self, directory: Path, path: Path) -> None:
        self.directory, self.source = (
            str(directory.resolve()),
            path.relative_to(directory).as_posix(),
        )


@dataclass
class ObjectEntry(ManifestEntry):
    split_name: str | None = None
    """Its last known split, to which it returns if it re-enters split.json."""
    listed: bool = False
    """Whether `prepare` last left it in split.json. If so and it is absent, the user removed it."""


@dataclass
class PhotoEntry(ManifestEntry):
    sha256: str | None = None
    size_and_mtime: list[int] | None = None
    """Of the source file, to skip rehashing it. None if no source file has been seen."""
    thumbnail: str | None = None
    mask_sha256: str | None = None
    """Of the mask copied with the photo. A mask with another hash is never deleted."""


@dataclass
class Manifest:
    root: Path
    objects: dict[ObjectKey, ObjectEntry] = field(default_factory=dict)
    photos: dict[str, PhotoEntry] = field(default_factory=dict)
    """Keyed by the copy's path relative to `root`, under photos/ or paired/."""

    def save(self) -> None:
        objects = {"/".join(key): _to_json(entry) for key, entry in self.objects.items()}
        photos = {name: _to_json(entry) for name, entry in self.photos.items()}
        content = {"format_version": FORMAT_VERSION, "objects": objects, "photos": photos}
        write_json(self.root / MANIFEST_FILENAME, content)


def read_manifest(root: Path) -> Manifest:
    """Read a dataset's sources.json, or rebuild it from the dataset's files if it is missing."""
    path = root / MANIFEST_FILENAME
    if not path.exists():
        return _rebuild_manifest(root)
    content, manifest = read_json(path), Manifest(root)
    check_format(path, content, FORMAT_VERSION)
    try:
        for key, entry in content["objects"].items():
            category, name = key.split("/")
            manifest.objects[category, name] = _from_json(ObjectEntry, entry)
        for name, entry in content["photos"].items():
            manifest.photos[name] = _from_json(PhotoEntry, entry)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: is damaged; delete it, and prepare will rebuild it") from error
    return manifest


def match_source_files[Key](
    entries: Mapping[Key, ManifestEntry],
    directory: Path,
    paths: Iterable[Path],
    get_sha256: Callable[[Key], str | None],
) -> tuple[dict[Path, Key], list[Key]]:
    """Match the files of a source directory to existing entries, and update moved entries.

    A file matches the entry that records its location. Otherwise it matches an entry whose source
    file is gone and had the same relative path and content. The entries that remain in a moved
    directory get an unknown directory.

    Args:
        entries: the candidates.
        directory: the source directory, which contains `paths`.
        paths: its files.
        get_sha256: returns the hash of the content that an entry was built from, or None if
            nothing was built, in which case any content matches.

    Returns:
        The key of each matched file, and the keys of the files deleted from `directory`.
    """
    resolve_path = functools.cache(lambda path: str(Path(path).resolve()))
    other_keys: dict[str, list[Key]] = defaultdict(list)
    local_keys: dict[str, Key] = {}
    for key, entry in entries.items():
        if entry.directory is not None and resolve_path(entry.directory) == resolve_path(directory):
            entry.directory = resolve_path(directory)
            local_keys[normalize_nfc(entry.source)] = key
        else:
            other_keys[normalize_nfc(entry.source)].append(key)

    matches: dict[Path, Key] = {}
    previous_directories = set()
    for path in paths:
        source = normalize_nfc(path.relative_to(directory).as_posix())
        if source in local_keys:
            matches[path] = local_keys.pop(source)
            continue
        orphans = {get_sha256(k): k for k in other_keys[source] if not entries[k].has_source_file()}
        if orphans and (match := orphans.get(hash_file(path), orphans.get(None))) is not None:
            matches[path] = match
            previous_directories.add(entries[match].directory)
            entries[match].set_source(directory, path)

    moved = {path for path in previous_directories if path and not Path(path).is_dir()}
    for entry in entries.values():
        if entry.directory in moved:
            entry.directory = None
    return matches, list(local_keys.values())


def hash_file(path: Path) -> str | None:
    """Return the file's SHA-256, or None if it cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


def _to_json(entry: ManifestEntry) -> dict[str, Any]:
    return {_JSON_KEYS.get(name, name): value for name, value in dataclasses.asdict(entry).items()}


def _from_json[Entry: ManifestEntry](entry_type: type[Entry], content: dict[str, Any]) -> Entry:
    names = {_JSON_KEYS.get(f.name, f.name): f.name for f in dataclasses.fields(entry_type)}
    return entry_type(**{names[key]: value for key, value in content.items()})


def _rebuild_manifest(root: Path) -> Manifest:
    """Recover all but the source directories, which no other file records."""
    manifest = Manifest(root)
    for category, directory in list_subdirectories(root / "images").items():
        for name in list_subdirectories(directory):
            if record := read_source_record(root, (category, name)):
                manifest.objects[category, name] = ObjectEntry(None, record.source)
    for photo_root in filter(Path.is_dir, (root / "photos", root / "paired")):
        for path in find_images(photo_root):
            entry = PhotoEntry(None, path.relative_to(photo_root).as_posix(), hash_file(path))
            manifest.photos[path.relative_to(root).as_posix()] = entry
    return manifest
