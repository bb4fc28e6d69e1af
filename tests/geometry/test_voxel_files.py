import io
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.io
import torch
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st

from ssp3d.errors import InputError
from ssp3d.geometry.voxel_files import MAX_RESOLUTION, VOXEL_SUFFIXES, read_voxels, write_voxels

deterministic = settings(derandomize=True, database=None, deadline=None, max_examples=60)
HEADER = b"#binvox 1\ndim 2 2 2\ntranslate 0 0 0\nscale 1\ndata\n"


@pytest.fixture(scope="module")
def binvox_path(tmp_path_factory):
    return tmp_path_factory.mktemp("voxels") / "grid.binvox"


def make_random_grid(shape=(5, 6, 7)):
    return np.random.default_rng(0).random(shape) > 0.6


@pytest.mark.parametrize("suffix", [*VOXEL_SUFFIXES, ".NPY"])
@pytest.mark.parametrize("shape", [(5, 6, 7), (3, 1, 1)])
def test_voxel_file_round_trips(tmp_path, suffix, shape):
    path = tmp_path / "é x" / f"grid{suffix}"
    write_voxels(path, make_random_grid(shape))
    grid = read_voxels(str(path))
    assert grid.dtype == bool and grid.flags.writeable and grid.flags.c_contiguous
    assert np.array_equal(grid, make_random_grid(shape))
    assert list(path.parent.iterdir()) == [path]


def test_binvox_axes_match_trimesh(binvox_path):
    grid = make_random_grid((6, 6, 6))
    write_voxels(binvox_path, grid)
    assert np.array_equal(trimesh.load(binvox_path).matrix, grid)
    binvox_path.write_bytes(trimesh.voxel.VoxelGrid(~grid).export(file_type="binvox"))
    assert np.array_equal(read_voxels(binvox_path), ~grid)


@pytest.mark.parametrize(
    "content",
    [
        HEADER + bytes([0, 1, 1, 1, 0, 6]),
        HEADER + bytes([0, 1, 1, 0, 1, 1, 0, 6]) + b"\n",
        HEADER.replace(b"\n", b"\r\n") + bytes([0, 1, 1, 1, 0, 6]),
        b"#binvox 2\n# data\n  scale 1 # one\nheight 3\ndim 2 2 2\t\ndata\n\0\1\x09\1\0\6",
    ],
)
def test_read_binvox_accepts_dialects(binvox_path, content):
    binvox_path.write_bytes(content)
    assert np.argwhere(read_voxels(binvox_path)).tolist() == [[0, 1, 0]]


@deterministic
@given(st.lists(st.integers(1, 800) | st.sampled_from([255, 256, 510]), min_size=1), st.booleans())
def test_binvox_encodes_runs_of_any_length(binvox_path, runs, first):
    flat = [bool((n + first) % 2) for n, run in enumerate(runs) for _ in range(run)]
    flat += [flat[-1]] * (-len(flat) % 128)
    grid = np.reshape(flat, (-1, 8, 16)).transpose(0, 2, 1)
    write_voxels(binvox_path, grid)
    pairs = binvox_path.read_bytes().partition(b"data\n")[2]
    assert [v for v, n in zip(pairs[::2], pairs[1::2], strict=True) for _ in range(n)] == flat
    assert np.array_equal(read_voxels(binvox_path), grid)


@deterministic
@given(st.integers(0, 60), st.integers(0, 4), st.binary(max_size=6))
def test_corrupt_binvox_is_read_or_named(binvox_path, start, length, noise):
    content = HEADER + bytes([0, 1, 1, 1, 0, 6])
    binvox_path.write_bytes(content[:start] + noise + content[start + length :])
    try:
        assert read_voxels(binvox_path).ndim == 3
    except InputError as error:
        assert str(binvox_path) in str(error)


@pytest.mark.parametrize("suffix", VOXEL_SUFFIXES)
def test_read_voxels_rejects_truncated_file(tmp_path, suffix):
    path = tmp_path / f"grid{suffix}"
    write_voxels(path, make_random_grid((3, 3, 3)))
    content = path.read_bytes()
    for length in range(0, len(content) - (4 if suffix == ".mat" else 0)):  # zlib's checksum
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=path.name):
            read_voxels(path)


def test_mat_file_is_z_up(tmp_path):
    # Pix3D: the grid's +z is the mesh's +y, its +y is the mesh's -z, and x is shared.
    stored = np.zeros((4, 5, 6), bool)
    stored[1, 0, 4] = True
    scipy.io.savemat(tmp_path / "voxel.mat", {"voxel": stored})
    grid = read_voxels(tmp_path / "voxel.mat")
    assert grid.shape == (4, 6, 5) and np.argwhere(grid).tolist() == [[1, 4, 4]]
    write_voxels(tmp_path / "again.mat", grid)
    assert np.array_equal(scipy.io.loadmat(tmp_path / "again.mat")["voxel"], stored)


def test_read_voxels_rejects_oversized_header_without_allocating(tmp_path):
    (tmp_path / "a.binvox").write_bytes(HEADER.replace(b"2 2 2", b"100000 100000 100000"))
    with (tmp_path / "a.npy").open("wb") as file:
        header = {"descr": "|b1", "fortran_order": False, "shape": (1000,) * 3}
        np.lib.format.write_array_header_1_0(file, header)
    mat = io.BytesIO()
    scipy.io.savemat(mat, {"voxel": np.zeros((3, 3, 3), np.uint8)})
    huge = mat.getvalue().replace(np.int32([3] * 3).tobytes(), np.int32([100000] * 3).tobytes())
    (tmp_path / "a.mat").write_bytes(huge)
    tracemalloc.start()
    try:
        for suffix, pattern in ((".binvox", "100000"), (".mat", "100000"), (".npy", "truncated")):
            with pytest.raises(InputError, match=pattern):
                read_voxels(tmp_path / f"a{suffix}")
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def test_read_voxels_does_not_unpickle(tmp_path):
    marker = tmp_path / "ran"

    class Payload:
        def __reduce__(self):
            return marker.touch, ()

    np.save(tmp_path / "a.npy", np.full((1, 1, 1), Payload()), allow_pickle=True)
    (tmp_path / "b.npy").write_bytes(pickle.dumps(Payload()))
    for name in ("a.npy", "b.npy"):
        with pytest.raises(InputError, match=name):
            read_voxels(tmp_path / name)
    assert not marker.exists()


def test_read_voxels_names_invalid_file(tmp_path):
    scipy.io.savemat(tmp_path / "key.mat", {"instance": make_random_grid()})
    scipy.io.savemat(tmp_path / "struct.mat", {"voxel": {"a": 1}})
    np.save(tmp_path / "soft.npy", make_random_grid() * 0.4)
    (tmp_path / "long.binvox").write_bytes(HEADER + bytes([1, 9]))
    for name, pattern in {
        "key.mat": "instance",
        "struct.mat": "a struct",
        "soft.npy": "0.4",
        "long.binvox": "9 voxels",
        "absent.npy": "No such file",
        "grid.txt": ".binvox",
    }.items():
        with pytest.raises(InputError, match=f"{name}.*{pattern}"):
            read_voxels(tmp_path / name)


def test_write_voxels_accepts_binary_tensor(binvox_path):
    write_voxels(binvox_path, torch.from_numpy(make_random_grid()).bfloat16().requires_grad_())
    assert np.array_equal(read_voxels(binvox_path), make_random_grid())


@pytest.mark.parametrize(
    ("grid", "pattern"),
    [
        (torch.full((2, 2, 2), 0.1), "grid.*0.1"),
        (np.full((2, 2, 2), np.nan), "grid.*nan"),
        (np.zeros((1, 2, 2, 2), bool), r"grid.*\(1, 2, 2, 2\)"),
        (np.zeros((MAX_RESOLUTION + 1, 1, 1), bool), "grid.*1025"),
    ],
)
def test_write_voxels_rejects_invalid_grid(tmp_path, grid, pattern):
    with pytest.raises(InputError, match=pattern):
        write_voxels(tmp_path / "grid.npy", grid)
    assert not list(tmp_path.iterdir())


def test_import_needs_only_numpy():
    code = (
        f"import sys; sys.path[:] = {sys.path!r}; import ssp3d.geometry.voxel_files; "
        "assert not {'torch', 'scipy', 'trimesh'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
