"""Reading and writing voxel grids. Whatever the format, a grid in memory is (X, Y, Z), y up."""

import os
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ssp3d.errors import InputError
from ssp3d.geometry.grids import MAX_RESOLUTION, Grid, as_array, as_occupancy, check_shape
from ssp3d.runtime.io import write_atomically

__all__ = ["MAX_RESOLUTION", "VOXEL_SUFFIXES", "read_voxels", "write_voxels"]

VOXEL_SUFFIXES = (".binvox", ".mat", ".npy")

_MAT_KEY = "voxel"
_MAT_CLASSES = ("logical", "double", "single", "int", "uint")

_MAX_HEADER_LINES = 1000
_MAX_LINE_BYTES = 4096
_MAX_RUN_LENGTH = 255


def read_voxels(path: str | os.PathLike[str]) -> np.ndarray:
    """Read a voxel file.

    Args:
        path: A `.binvox`, `.npy` or `.mat` file; the last follows Pix3D's convention.

    Returns:
        A bool array `(X, Y, Z)`, y up.
    """
    path = Path(path)
    read = {".binvox": _read_binvox, ".mat": _read_mat, ".npy": _read_npy}[_get_voxel_suffix(path)]
    try:
        return np.ascontiguousarray(read(path))
    except InputError:
        raise
    except Exception as error:  # SciPy and NumPy raise many exception types on corrupt files
        cause = (
            getattr(error, "strerror", None) or f"truncated or not a {path.suffix} file ({error})"
        )
        raise InputError(f"{path}: {cause}") from error


def write_voxels(path: str | os.PathLike[str], grid: Grid) -> None:
    """Write a voxel file atomically.

    Args:
        path: A `.binvox`, `.npy` or `.mat` file; the suffix selects the format.
        grid: An array or a dense or sparse tensor `(X, Y, Z)` of booleans, of 0 and 1, or of 0 and
            255; or a `kaolin.rep.Spc` with one octree.
    """
    path = Path(path)
    write = {".binvox": _write_binvox, ".mat": _write_mat, ".npy": _write_npy}[
        _get_voxel_suffix(path)
    ]
    occupancy = as_occupancy(as_array(grid, "grid"), "grid")
    with write_atomically(path) as temporary_path:
        write(temporary_path, occupancy)


def _get_voxel_suffix(path: Path) -> str:
    if path.suffix.lower() not in VOXEL_SUFFIXES:
        raise InputError(f"{path}: a voxel file must end in one of {', '.join(VOXEL_SUFFIXES)}")
    return path.suffix.lower()


def _read_mat(path: Path) -> np.ndarray:
    from scipy.io import loadmat, whosmat

    with path.open("rb") as file:
        variables = whosmat(file)  # headers only, so sizes are known before anything is allocated
        matches = [
            (shape, matlab_class) for name, shape, matlab_class in variables if name == _MAT_KEY
        ]
        if not matches:
            names = ", ".join(name for name, _, _ in variables) or "nothing"
            raise InputError(f"{path}: has no variable named '{_MAT_KEY}'; it holds {names}")
        shape, matlab_class = matches[0]
        if not matlab_class.startswith(_MAT_CLASSES):
            raise InputError(f"{path}: '{_MAT_KEY}' is a {matlab_class}, not an array of numbers")
        check_shape(shape, path)
        stored = loadmat(file, variable_names=[_MAT_KEY])[_MAT_KEY]
    # Pix3D's grids are z-up and its meshes y-up: a 90° rotation about x, with no mirroring.
    return np.rot90(as_occupancy(as_array(stored, path), path), -1, axes=(1, 2))


def _write_mat(path: Path, grid: np.ndarray) -> None:
    from scipy.io import savemat

    with path.open("wb") as file:
        savemat(file, {_MAT_KEY: np.rot90(grid, 1, axes=(1, 2))}, do_compression=True)


def _read_npy(path: Path) -> np.ndarray:
    # A memory map allocates nothing, whatever size the header declares, and never unpickles.
    stored = np.lib.format.open_memmap(path, mode="r")
    return np.array(as_occupancy(as_array(stored, path), path))


def _write_npy(path: Path, grid: np.ndarray) -> None:
    with path.open("wb") as file:
        np.save(file, grid)


def _read_binvox(path: Path) -> np.ndarray:
    """Read a text header, then run-length (value, count) byte pairs with y varying fastest."""
    with path.open("rb") as file:
        x, z, y = _read_binvox_header(file, path)
        data = np.frombuffer(file.read(), np.uint8)
    # Some writers append a newline. If the odd byte is half a pair, the count check fails.
    values, counts = data[: len(data) // 2 * 2].reshape(-1, 2).T
    actual_count, expected_count = int(counts.sum(dtype=np.int64)), x * y * z
    if actual_count != expected_count:
        raise InputError(
            f"{path}: {'truncated' if actual_count < expected_count else 'too long'}: "
            f"holds {actual_count:,} voxels, but its header declares {expected_count:,}"
        )
    return np.repeat(values != 0, counts).reshape(x, z, y).transpose(0, 2, 1)


def _write_binvox(path: Path, grid: np.ndarray) -> None:
    x, y, z = grid.shape
    flat = grid.transpose(0, 2, 1).ravel()
    starts = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1])
    lengths = np.diff(starts, append=flat.size)
    pair_counts = -(-lengths // _MAX_RUN_LENGTH)
    pairs = np.full((pair_counts.sum(), 2), _MAX_RUN_LENGTH, np.uint8)
    pairs[:, 0] = np.repeat(flat[starts], pair_counts)
    pairs[np.cumsum(pair_counts) - 1, 1] = lengths - (pair_counts - 1) * _MAX_RUN_LENGTH
    header = f"#binvox 1\ndim {x} {z} {y}\ntranslate -0.5 -0.5 -0.5\nscale 1\ndata\n"
    path.write_bytes(header.encode() + pairs.tobytes())


def _read_binvox_header(file: BinaryIO, path: Path) -> list[int]:
    """Return the three sizes in storage order, and leave `file` at the first pair."""
    magic = file.readline(_MAX_LINE_BYTES).split()
    if not magic or magic[0] != b"#binvox":
        cause = "does not start with '#binvox'" if file.tell() else "is empty"
        raise InputError(f"{path}: not a binvox file: it {cause}")
    if magic[1:2] not in ([b"1"], [b"2"]):
        raise InputError(f"{path}: only binvox versions 1 and 2 can be read")
    sizes: list[bytes] = []
    for _ in range(_MAX_HEADER_LINES):
        line = file.readline(_MAX_LINE_BYTES)
        if not line:
            break
        tokens = line.partition(b"#")[0].split()
        if tokens[:1] == [b"dim"]:
            sizes = tokens[1:]
        elif tokens == [b"data"]:
            if not sizes or not all(size.isdigit() for size in sizes):
                raise InputError(f"{path}: its header has no 'dim' line of three integers")
            shape = [int(size) for size in sizes]
            check_shape(shape, path)
            return shape
    raise InputError(f"{path}: truncated: its header has no 'data' line")
