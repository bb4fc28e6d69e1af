"""Validates a dataset's grids and images before training."""

import os
import struct
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rich.console import Console
from rich.progress import track

from ssp3d.data.catalog import Catalog, raise_on_problems, scan_dataset
from ssp3d.data.layouts.base import Problem, list_image_files
from ssp3d.errors import InputError
from ssp3d.geometry.voxel_files import read_voxels
from ssp3d.images.crop import Box, validate_box
from ssp3d.images.io import MAX_PIXELS, ImageRecord, open_image, read_image
from ssp3d.runtime.workers import count_reader_threads

_PNG_SIGNATURE, _PNG_TRAILER, _JPEG_TRAILER = b"\x89PNG\r\n\x1a\n", b"IEND\xaeB`\x82", b"\xff\xd9"
_PNG_CHANNELS = {2: 3, 4: 2, 6: 4}  # by color type; grayscale and palette have one
# A blank PNG compresses at least 90:1, even at zlib-ng's level 1, plus about 100 bytes of headers.
_BLANK_COMPRESSION_RATIO, _BLANK_HEADER_BYTES = 80, 150


def find_problems(
    root: str | Path,
    split: str | Path | None = None,
    *,
    labelled_ratio: float | None = None,
    seed: int = 0,
    resolution: int | None = None,
    thorough: bool = True,
) -> list[Problem]:
    """List every problem of a dataset.

    Args:
        root, split, labelled_ratio, seed: as for `open_catalog`.
        resolution: the required grid resolution. The default is the most common one.
        thorough: decode every image, and compare the shapes with each other. Otherwise run the
            checks of `validate_dataset`.

    Raises:
        InputError: `root` is not a dataset, or the split file cannot be read.
    """
    catalog, problems, warnings = scan_dataset(
        root, split, labelled_ratio=labelled_ratio, seed=seed, compare_shapes=thorough
    )
    if catalog.categories and not catalog.labelled:
        problems.append(Problem(Path(root), "the split has no labelled object to train on"))
    problems += warnings + _check_grids(catalog, resolution)[0]
    return problems + _check_images(catalog, thorough)


def validate_dataset(catalog: Catalog, resolution: int | None = None) -> int:
    """Return the grids' resolution, or raise one `InputError` that lists the problems.

    Labelled, validation and test grids are read completely. An image is decoded only if its header
    and trailer are inconclusive.
    """
    problems, resolution = _check_grids(catalog, resolution)
    raise_on_problems(problems + _check_images(catalog, thorough=False))
    if resolution is None:
        raise InputError("the split has no labelled, validation or test object")
    return resolution


def _check_grids(catalog: Catalog, resolution: int | None) -> tuple[list[Problem], int | None]:
    """Return the problems and `resolution`, which defaults to the most common one."""
    records = (*catalog.labelled, *catalog.val, *catalog.test)
    paths = list(dict.fromkeys(r.voxels for r in records if r.voxels))  # Pix3D photos share grids
    results = _map_in_threads(_read_resolution, paths, "Checking grids")
    resolution_counts = Counter(result for result in results if isinstance(result, int))
    reason = "the model needs" if resolution else "most grids are"
    if resolution is None and resolution_counts:
        resolution = resolution_counts.most_common(1)[0][0]
    problems = []
    for path, result in zip(paths, results, strict=True):
        if isinstance(result, Problem):
            problems.append(result)
        elif result != resolution:
            cause = f"wrong resolution: {result}³, but {reason} {resolution}³"
            problems.append(Problem(path, cause))
    return problems, resolution


def _read_resolution(path: Path) -> int | Problem:
    try:
        grid = read_voxels(path)
    except InputError as error:
        return _to_problem(error, path) if path.exists() else Problem(path, "missing")
    if len(set(grid.shape)) > 1:
        return Problem(path, f"wrong resolution: {'×'.join(map(str, grid.shape))} is not a cube")
    return len(grid) if grid.any() else Problem(path, "empty grid")


def _check_images(catalog: Catalog, thorough: bool) -> list[Problem]:
    """Decode every view if `thorough`. Otherwise check the headers of the views that a run uses."""
    objects = [record.images for record in (*catalog.labelled, *catalog.unlabelled)]
    paired = [record.images for record in catalog.paired]
    if thorough:
        objects += [record.images for record in (*catalog.val, *catalog.test)] + paired
    else:
        objects += [*paired, *catalog.get_evaluation_images()]

    def check_object(images: Sequence[ImageRecord]) -> list[Problem]:
        files = (f for f in list_image_files(images) if thorough or not _has_valid_headers(*f))
        return [problem for file in files if (problem := _decode_image(*file))]

    results = _map_in_threads(check_object, objects, "Checking images")
    return [problem for problems in results for problem in problems]


def _has_valid_headers(path: str, mask: str | None, box: Box | None) -> bool:
    """Whether the image and mask look complete and of one size, which contains `box`."""
    size = _read_size_if_complete(path)
    if size is None or (mask and _read_size_if_complete(mask) != size):
        return False
    return box is None or (0 <= box[0] < box[2] <= size[0] and 0 <= box[1] < box[3] <= size[1])


def _read_size_if_complete(path: str) -> tuple[int, int] | None:
    """Return the image size if the file has a valid trailer, or None if it must be decoded."""
    try:
        # A buffered file object would double the time, and this can run a million times.
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        try:
            header = os.read(descriptor, 26)
            file_size = os.lseek(descriptor, -8, os.SEEK_END) + 8
            trailer = os.read(descriptor, 8)
        finally:
            os.close(descriptor)
        if header.startswith(_PNG_SIGNATURE) and trailer == _PNG_TRAILER:
            width, height, bit_depth, color_type = struct.unpack_from(">IIBB", header, 16)
            raw_size = width * height * _PNG_CHANNELS.get(color_type, 1) * bit_depth / 8
            may_be_blank = file_size < _BLANK_HEADER_BYTES + raw_size / _BLANK_COMPRESSION_RATIO
            return None if may_be_blank or width * height > MAX_PIXELS else (width, height)
        is_complete_webp = header[:8] == b"RIFF" + (file_size - 8).to_bytes(8, "little")[:4]
        if trailer.endswith(_JPEG_TRAILER) or is_complete_webp:
            with open_image(path) as image:
                return image.size
    except (OSError, InputError, struct.error):
        pass
    return None


def _decode_image(path: str, mask: str | None, box: Box | None) -> Problem | None:
    try:
        image = read_image(path, mask)
        if image.getbbox() is None:
            return Problem(Path(path), "fully transparent")
        if box is not None:
            validate_box(box, image.size)
    except InputError as error:
        return _to_problem(error, mask if mask and str(error).startswith(f"{mask}: ") else path)
    return None


def _to_problem(error: InputError, path: str | Path) -> Problem:
    return Problem(Path(path), str(error).removeprefix(f"{path}: "))


def _map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], description: str
) -> list[Result]:
    """Map with a progress bar. Threads overlap disk latency and decoding."""
    chunk_size = min(max(len(items) // 200, 1), 64)
    chunks = [items[start : start + chunk_size] for start in range(0, len(items), chunk_size)]
    console = Console(stderr=True)
    pool = ThreadPoolExecutor(count_reader_threads())
    try:
        chunk_results = track(
            pool.map(lambda chunk: [function(item) for item in chunk], chunks),
            description,
            len(chunks),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )
        return [result for results in chunk_results for result in results]
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for pending chunks
