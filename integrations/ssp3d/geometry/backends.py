"""The built-in and the kaolin implementation of the operations on grids and meshes."""

import functools
import importlib.util
import re
import warnings
from typing import TYPE_CHECKING, Literal, Protocol, get_args

import numpy as np

from ssp3d.errors import InputError
from ssp3d.geometry.meshes import Mesh
from ssp3d.geometry.voxelization import split_by_cost, voxelize_triangles

if TYPE_CHECKING:
    from torch import Tensor

BackendName = Literal["auto", "kaolin", "builtin"]

_KAOLIN_INSTALL_URL = "https://kaolin.readthedocs.io/en/latest/notes/installation.html"
# Dynamic linker errors on Linux, macOS and Windows.
_LINKER_ERROR = re.compile(r"undefined symbol|libtorch|libc10|Symbol not found|DLL load failed")
# kaolin marks the voxels that contain points sampled about one voxel apart. That misses voxels
# that the surface only clips, and `fill` leaks through the gaps, so a finer grid is pooled.
_KAOLIN_OVERSAMPLING = 2
_MAX_POINTS_PER_BATCH = 1_000_000
_UNIT_QUAD = np.array([[0, 0, 0], [0, 1, 0], [0, 1, 1], [0, 0, 1]])  # its normal is +x


class Backend(Protocol):
    """Operations on one `(X, Y, Z)` array. Meshes are in voxel units: voxel `i` spans `[i, i+1]`.

    `ssp3d.geometry.operations` validates the arguments and documents the results.
    """

    name: BackendName

    def voxelize_mesh(self, mesh: Mesh, resolution: int) -> np.ndarray: ...

    def downsample_grid(self, grid: np.ndarray, factor: int) -> np.ndarray: ...

    def extract_surface(self, grid: np.ndarray) -> np.ndarray: ...

    def build_cube_mesh(self, grid: np.ndarray) -> Mesh: ...


class BuiltinBackend:
    """Uses NumPy, and never imports torch.

    `downsample_grid` and `extract_surface` also take tensors and leading batch dimensions.
    """

    name: BackendName = "builtin"

    def voxelize_mesh(self, mesh: Mesh, resolution: int) -> np.ndarray:
        # With a tolerance, a sheet on the grid's middle plane marks the voxels on both sides,
        # independently of rounding.
        triangles = mesh.vertices[mesh.faces]
        return voxelize_triangles(triangles, resolution, tolerance=0.01 / resolution)

    def downsample_grid[T: (np.ndarray, Tensor)](self, grid: T, factor: int) -> T:
        x, y, z = (size // factor for size in grid.shape[-3:])
        return grid.reshape(*grid.shape[:-3], x, factor, y, factor, z, factor).mean((-5, -3, -1))

    def extract_surface[T: (np.ndarray, Tensor)](self, grid: T) -> T:
        empty, inner = ~grid, slice(1, -1)
        is_exposed = grid | empty  # voxels on the border stay exposed
        is_exposed[..., inner, inner, inner] = False
        for shifted in slice(2, None), slice(None, -2):
            is_exposed[..., inner, inner, inner] |= (
                empty[..., shifted, inner, inner]
                | empty[..., inner, shifted, inner]
                | empty[..., inner, inner, shifted]
            )
        return grid & is_exposed

    def build_cube_mesh(self, grid: np.ndarray) -> Mesh:
        # trimesh's `as_boxes` keeps the faces between adjacent voxels, so it is not a manifold.
        quads = []
        for axis in range(3):
            change = np.diff(grid.view(np.int8), axis=axis, prepend=np.int8(0), append=np.int8(0))
            quad = np.roll(_UNIT_QUAD, axis, axis=1)
            quads.append(np.argwhere(change < 0)[:, None] + quad)
            quads.append(np.argwhere(change > 0)[:, None] + quad[::-1])
        lattice_shape = np.add(grid.shape, 1)
        keys = np.ravel_multi_index(tuple(np.concatenate(quads).reshape(-1, 3).T), lattice_shape)
        unique_keys, corners = np.unique(keys, return_inverse=True)
        vertices = np.column_stack(np.unravel_index(unique_keys, lattice_shape)).astype(np.float64)
        return Mesh(vertices, corners.reshape(-1, 4)[:, [0, 1, 2, 2, 3, 0]].reshape(-1, 3))


class KaolinBackend:
    """Uses kaolin's CPU operations, converted to this library's frame."""

    name: BackendName = "kaolin"

    def __init__(self) -> None:
        import torch
        from kaolin.ops import conversions, voxelgrid

        self._torch, self._conversions, self._voxelgrid = torch, conversions, voxelgrid

    def voxelize_mesh(self, mesh: Mesh, resolution: int) -> np.ndarray:
        torch, fine_resolution = self._torch, resolution * _KAOLIN_OVERSAMPLING
        triangles = mesh.vertices[mesh.faces] * _KAOLIN_OVERSAMPLING
        # kaolin subdivides a triangle until its longest edge is short, whatever its area.
        longest_edges = np.linalg.norm(triangles - np.roll(triangles, 1, axis=1), axis=2).max(1)
        point_counts = np.ceil(longest_edges + 1).astype(np.int64) ** 2
        grid = np.zeros((resolution,) * 3, bool)
        for batch in split_by_cost(point_counts, _MAX_POINTS_PER_BATCH):
            vertices = torch.from_numpy(triangles[batch].reshape(1, -1, 3))
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?i).*sparse")  # a deprecated call in kaolin
                # kaolin rounds (x - origin) / scale * (resolution - 1); this makes it floor(x).
                sparse_grid = self._conversions.trianglemeshes_to_voxelgrids(
                    vertices,
                    torch.arange(vertices.shape[1]).view(-1, 3),
                    fine_resolution,
                    origin=torch.full((1, 3), 0.5),
                    scale=torch.tensor([fine_resolution - 1.0]),
                    return_sparse=True,
                )
            grid[tuple(sparse_grid.coalesce().indices()[1:].numpy() // _KAOLIN_OVERSAMPLING)] = True
        return grid

    def downsample_grid(self, grid: np.ndarray, factor: int) -> np.ndarray:
        return self._voxelgrid.downsample(self._to_batch(grid), factor)[0].numpy()

    def extract_surface(self, grid: np.ndarray) -> np.ndarray:
        padded = self._to_batch(np.pad(grid, 1))  # kaolin's pooling needs sizes of at least 3
        return self._voxelgrid.extract_surface(padded, mode="thin")[0, 1:-1, 1:-1, 1:-1].numpy()

    def build_cube_mesh(self, grid: np.ndarray) -> Mesh:
        (vertices,), (faces,) = self._conversions.voxelgrids_to_cubic_meshes(self._to_batch(grid))
        return Mesh(vertices.double().numpy(), faces.numpy())

    def _to_batch(self, grid: np.ndarray) -> "Tensor":
        # The copy is because torch rejects negative strides and read-only arrays.
        return self._torch.from_numpy(grid.copy())[None]


def get_backend(name: str = "auto") -> Backend:
    """Return the named backend.

    `"auto"` is `"builtin"`: installing kaolin must neither change a result nor import torch.
    """
    if name not in get_args(BackendName):
        raise InputError(f"backend: {name!r} is not one of {', '.join(get_args(BackendName))}")
    if name != "kaolin":
        return BuiltinBackend()
    if diagnosis := diagnose_kaolin_import():
        raise InputError(f"backend: {diagnosis}, or use backend='builtin'")
    return KaolinBackend()


@functools.cache
def diagnose_kaolin_import() -> str | None:
    """Import kaolin and return None, or return the cause of the failure and its remedy."""
    remedy = f"install NVIDIA's from source or from its wheel index ({_KAOLIN_INSTALL_URL})"
    if importlib.util.find_spec("kaolin") is None:
        return f"kaolin is not installed, and PyPI's package is only a placeholder; {remedy}"
    try:
        importlib.import_module("kaolin.ops.voxelgrid")
    except Exception as error:  # a mismatched torch also raises AttributeError and OSError
        message = " ".join(str(error).split())[:200]
    else:
        return None
    if "placeholder" in message:
        return f"the installed kaolin is PyPI's placeholder; uninstall it and {remedy}"

    import torch

    failure = f"kaolin cannot be imported ({message})"
    if not hasattr(torch.jit, "script"):
        return (
            f"{failure}: it needs torch.jit.script, which the installed torch {torch.__version__} "
            f"lacks; install torch 2.8 and build kaolin 0.18.0 against it ({_KAOLIN_INSTALL_URL})"
        )
    if _LINKER_ERROR.search(message):
        return (
            f"{failure}: its extension was built for another torch or Python; rebuild it against "
            f"the installed torch {torch.__version__} ({_KAOLIN_INSTALL_URL})"
        )
    return f"{failure}; {remedy}"
