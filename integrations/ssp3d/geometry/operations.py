"""Voxelization, filling, downsampling and meshing, in one frame for all backends.

A grid argument is an array or a dense or sparse tensor of shape `(X, Y, Z)`, `(B, X, Y, Z)` or
`(B, 1, X, Y, Z)`, or a `kaolin.rep.Spc`, which stands for its `(B, N, N, N)` occupancy. Arrays give
arrays; all other inputs give dense tensors on their own device.
"""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from ssp3d.errors import InputError
from ssp3d.geometry.backends import Backend, BackendName, BuiltinBackend, get_backend
from ssp3d.geometry.grids import (
    MAX_RESOLUTION,
    THRESHOLD,
    Grid,
    as_grids,
    as_occupancy,
    binarize_grid,
    is_tensor,
    to_numpy,
)
from ssp3d.geometry.meshes import Mesh, TensorMesh, Triangles, fit_unit_cube
from ssp3d.geometry.voxelization import cap_holes

# A mesh is scaled to this many voxels less than the grid. CAD faces often lie exactly on voxel
# boundaries; this moves them inward by more than the rounding errors of units and origin.
_INSET = 0.04
_CUBE_DILATION = 0.001  # in voxels, applied if some cubes share only an edge
_MIN_LEVEL_DISTANCE = 0.002  # probabilities nearer to the threshold would merge vertices


def voxelise(
    mesh: Triangles | Sequence[Triangles],
    resolution: int = 32,
    *,
    solid: bool = True,
    fit: bool = True,
    backend: BackendName = "auto",
) -> Any:
    """Mark the voxels that a mesh intersects or encloses. The work is done on the CPU.

    Args:
        mesh: Any object with `vertices` `(V, 3)` and `faces` `(F, 3)`, as arrays or tensors. A
            batch is a list of those, or has `(B, V, 3)` vertices, or has lists of vertices and
            faces; this covers every batching of `kaolin.rep.SurfaceMesh`.
        resolution: The number of voxels N along each axis.
        solid: Whether to fill the interior.
        fit: Whether to center each mesh and scale its longest side to the grid. Otherwise the
            grid covers the cube [-0.5, 0.5]³ of the mesh's coordinates.
        backend: `"builtin"`, which `"auto"` also selects, or `"kaolin"`.

    Returns:
        A bool grid `(N, N, N)`, or `(B, N, N, N)` for a batch. It is a tensor on the vertices'
        device if they are tensors, else an array.
    """
    check_resolution(resolution)
    voxelizer = get_backend(backend)
    meshes, is_batched = unbatch_meshes(mesh)
    grids = np.empty((len(meshes), resolution, resolution, resolution), bool)
    for index, (vertices, faces) in enumerate(meshes):
        original = Mesh(to_numpy(vertices), to_numpy(faces))
        fitted = fit_unit_cube(original, f"mesh[{index}]" if is_batched else "mesh")  # validates
        if not fit:
            fitted = Mesh(original.vertices.astype(np.float64), fitted.faces)
        grids[index] = _voxelize_mesh(fitted, int(resolution), solid, voxelizer)
    return _convert_like(grids if is_batched else grids[0], meshes[0][0])


def fill(grid: Grid, *, backend: BackendName = "auto") -> Any:
    """Fill the cavities that are not 6-connected to the outside. The work is done on the CPU.

    Args:
        grid: Occupancy `([B, [1,]] X, Y, Z)`: bool, or zeros and ones.
        backend: `"auto"`, `"builtin"` or `"kaolin"`; all fill with SciPy.

    Returns:
        A bool array or tensor of the same shape.
    """
    get_backend(backend)  # validates the name
    return _map_grids(_fill_cavities, as_occupancy(as_grids(grid, "grid"), "grid"))


def downsample(grid: Grid, factor: int, *, backend: BackendName = "auto") -> Any:
    """Average each block of `factor`³ voxels. For occupancy, `result > 0` keeps thin parts.

    Args:
        grid: Real values `([B, [1,]] X, Y, Z)`.
        factor: A divisor of X, Y and Z.
        backend: `"auto"`, `"builtin"` or `"kaolin"`. Except with `"kaolin"`, a tensor is averaged
            on its device and keeps its gradient.

    Returns:
        A float32 array or tensor `([B, [1,]] X / factor, Y / factor, Z / factor)`.
    """
    grids = as_grids(grid, "grid")
    shape = tuple(grids.shape[-3:])
    if not isinstance(factor, Integral) or factor < 1 or any(size % factor for size in shape):
        raise InputError(f"factor: must be an integer that divides each of {shape}, got {factor}")
    grids = grids.float() if is_tensor(grids) else grids.astype(np.float32)
    selected = get_backend(backend)
    if isinstance(selected, BuiltinBackend):
        return selected.downsample_grid(grids, int(factor))
    return _map_grids(lambda array: selected.downsample_grid(array, int(factor)), grids)


def surface(grid: Grid, *, backend: BackendName = "auto") -> Any:
    """Keep the occupied voxels that share a face with an empty voxel or the grid's border.

    Args:
        grid: Occupancy `([B, [1,]] X, Y, Z)`: bool, or zeros and ones.
        backend: `"auto"`, `"builtin"` or `"kaolin"`. Except with `"kaolin"`, a tensor is processed
            on its device.

    Returns:
        A bool array or tensor of the same shape.
    """
    occupied = as_occupancy(as_grids(grid, "grid"), "grid")
    selected = get_backend(backend)
    if isinstance(selected, BuiltinBackend):
        return selected.extract_surface(occupied)
    return _map_grids(selected.extract_surface, occupied)


def voxels_to_mesh(
    probabilities: Grid,
    threshold: float = THRESHOLD,
    *,
    smooth: bool = True,
    backend: BackendName = "auto",
) -> Any:
    """Build the closed, outward-facing mesh of the occupied voxels. The work is done on the CPU.

    Args:
        probabilities: Values in [0, 1], `([B, [1,]] X, Y, Z)`.
        threshold: A voxel is occupied if its probability is above this.
        smooth: Whether to extract the isosurface at `threshold`, or else the voxels' faces.
        backend: `"auto"`, `"builtin"` or `"kaolin"`; all give the same surface.

    Returns:
        A named tuple of `vertices` `(V, 3)` and int64 `faces` `(F, 3)`, or a list of B such tuples
        for a batch. Vertices are float64 arrays or float32 tensors. The grid is centered on the
        origin and its longest side is 1. An empty grid gives V = F = 0.
    """
    grids = as_grids(probabilities, "probabilities")
    selected = get_backend(backend)
    meshes: list[Mesh | TensorMesh] = []
    for array in to_numpy(grids).reshape(-1, *grids.shape[-3:]):
        mesh = _extract_mesh(array, threshold, smooth, selected)
        if is_tensor(grids):
            vertices = _convert_like(mesh.vertices.astype(np.float32), grids)
            meshes.append(TensorMesh(vertices, _convert_like(mesh.faces, grids)))
        else:
            meshes.append(mesh)
    return meshes[0] if grids.ndim == 3 else meshes


def check_resolution(resolution: int) -> None:
    if not isinstance(resolution, Integral) or not 2 <= resolution <= MAX_RESOLUTION:
        raise InputError(
            f"resolution: must be an integer from 2 to {MAX_RESOLUTION}, got {resolution}"
        )


def unbatch_meshes(mesh: Any) -> tuple[list[tuple[Any, Any]], bool]:
    """Return the vertices and faces of each mesh, and whether `mesh` is a batch."""
    if hasattr(mesh, "vertices"):
        vertices, faces = mesh.vertices, mesh.faces
        if not _is_batched(vertices):
            return [(vertices, faces)], False
        faces = faces if _is_batched(faces) else [faces] * len(vertices)
        if len(faces) != len(vertices):
            raise InputError(f"mesh: has vertices of {len(vertices)} meshes, faces of {len(faces)}")
        meshes = list(zip(vertices, faces, strict=True))
    elif isinstance(mesh, Sequence) and all(hasattr(item, "vertices") for item in mesh):
        meshes = [pair for item in mesh for pair in unbatch_meshes(item)[0]]
    else:
        raise InputError(
            "mesh: expected an object with vertices and faces, or a list of such objects, "
            f"got {type(mesh).__name__}"
        )
    if not meshes:
        raise InputError("mesh: the batch is empty")
    return meshes, True


def _convert_like(array: np.ndarray, reference: object) -> Any:
    """Return `array` as a tensor on the device of `reference`, if that is a tensor."""
    if not is_tensor(reference):
        return array
    import torch

    return torch.from_numpy(array).to(reference.device)


def _map_grids(function: Callable[[np.ndarray], np.ndarray], grids: Any) -> Any:
    """Apply a function of one `(X, Y, Z)` array to each grid of an array or a tensor."""
    shape = grids.shape[-3:]
    arrays = to_numpy(grids).reshape(-1, *shape)
    # An empty batch has no grid from which to take the result's shape and dtype.
    inputs = arrays if len(arrays) else np.zeros((1, *shape), arrays.dtype)
    results = np.stack([function(array) for array in inputs])[: len(arrays)]
    return _convert_like(results.reshape(*grids.shape[:-3], *results.shape[1:]), grids)


def _is_batched(values: Any) -> bool:
    """Whether these are the vertices or faces of several meshes: `(B, K, 3)` or a list."""
    return len(values) > 0 and np.ndim(values[0]) == 2


def _voxelize_mesh(mesh: Mesh, resolution: int, solid: bool, backend: Backend) -> np.ndarray:
    """Voxelize one mesh that lies in the cube [-0.5, 0.5]³."""

    def voxelize_surface(part: Mesh) -> np.ndarray:
        vertices = part.vertices * (resolution - _INSET) + resolution / 2
        return backend.voxelize_mesh(Mesh(vertices, part.faces), resolution)

    shell = voxelize_surface(mesh)
    if not solid:
        return shell
    caps = cap_holes(mesh)
    if not len(caps.faces):
        return _fill_cavities(shell)
    closed = shell | voxelize_surface(caps)
    interior = _fill_cavities(closed) & ~closed
    # Only the part of a cap next to the interior is kept: over a concave boundary, a cap also
    # spans empty space.
    return shell | interior | (closed & _dilate_grid(interior))


def _fill_cavities(grid: np.ndarray) -> np.ndarray:
    # kaolin's `fill` also calls SciPy, and raises a TypeError with torch 2.8 and NumPy 2.6.
    from scipy import ndimage

    # One labelling pass; `binary_fill_holes` gives the same result by repeated dilation.
    labels, _ = ndimage.label(~np.pad(grid, 1))
    return labels[1:-1, 1:-1, 1:-1] != labels[0, 0, 0]


def _extract_mesh(grid: np.ndarray, threshold: float, smooth: bool, backend: Backend) -> Mesh:
    occupied = binarize_grid(grid, threshold)
    if not occupied.any():
        return Mesh(np.zeros((0, 3)), np.zeros((0, 3), np.int64))
    if smooth:
        level = threshold if grid.dtype.kind == "f" else 0.5
        vertices, faces = _extract_isosurface(grid.astype(np.float32) - np.float32(level), occupied)
    else:
        vertices, faces = _build_manifold_cube_mesh(occupied, backend)
    return Mesh((vertices - np.divide(grid.shape, 2)) / max(grid.shape), faces)


def _extract_isosurface(field: np.ndarray, occupied: np.ndarray) -> Mesh:
    """Return the zero level set of `field`, in voxel units."""
    # kaolin's marching cubes needs CUDA, so both backends use scikit-image's.
    from skimage.measure import marching_cubes

    # Equal magnitudes on both sides make saddles ambiguous, and adjacent cells then disagree.
    field = np.where(occupied, 1.01, -1) * np.maximum(np.abs(field), _MIN_LEVEL_DISTANCE)
    # Padding with the negated magnitude closes the surface exactly on the grid's border.
    padded = -np.abs(np.pad(field, 1, mode="edge"))
    padded[1:-1, 1:-1, 1:-1] = field
    vertices, faces, _, _ = marching_cubes(padded, 0, gradient_direction="ascent")
    return Mesh(vertices.astype(np.float64) - 0.5, faces.astype(np.int64))


def _build_manifold_cube_mesh(occupied: np.ndarray, backend: Backend) -> Mesh:
    mesh = backend.build_cube_mesh(occupied)
    edges = mesh.faces * len(mesh.vertices) + mesh.faces[:, [1, 2, 0]]
    if len(np.unique(edges)) == edges.size:
        return mesh
    # Four faces meet where two cubes share only an edge, which slicers and CAD programs reject.
    # Thin layers between the voxels, occupied next to any cube, make such edges manifold.
    layered = np.zeros(np.multiply(occupied.shape, 2) + 1, bool)
    layered[1::2, 1::2, 1::2] = occupied
    vertices, faces = backend.build_cube_mesh(_dilate_grid(layered))
    return Mesh(vertices // 2 + np.where(vertices % 2, _CUBE_DILATION, -_CUBE_DILATION), faces)


def _dilate_grid(grid: np.ndarray) -> np.ndarray:
    """Add the 26 neighbors of each occupied voxel."""
    from scipy import ndimage

    return ndimage.maximum_filter(grid, size=3, mode="constant")
