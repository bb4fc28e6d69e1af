"""Triangle meshes in memory, and their position in the voxel grid."""

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from ssp3d.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

MAX_FACES = 10_000_000


class Triangles(Protocol):
    """Any triangle mesh, such as a `Mesh`, a `trimesh.Trimesh` or a `kaolin.rep.SurfaceMesh`."""

    @property
    def vertices(self) -> Any: ...

    @property
    def faces(self) -> Any: ...


class Mesh(NamedTuple):
    """A triangle mesh as arrays."""

    vertices: np.ndarray  # (V, 3) float, y up
    faces: np.ndarray  # (F, 3) int, counter-clockwise seen from outside


class TensorMesh(NamedTuple):
    """A `Mesh` as tensors."""

    vertices: "Tensor"  # (V, 3) float32
    faces: "Tensor"  # (F, 3) int64


def fit_unit_cube(mesh: Triangles, name: object = "mesh") -> Mesh:
    """Validate a mesh, center it on the origin and scale its longest side to 1.

    The grid covers the cube [-0.5, 0.5]³: voxel `i` of `N` has its center at `(i + 0.5) / N - 0.5`.
    """
    vertices, faces = np.asarray(mesh.vertices, dtype=np.float64), np.asarray(mesh.faces)
    if faces.size == 0:
        raise InputError(f"{name}: has no faces")
    if vertices.shape[1:] != (3,) or faces.shape[1:] != (3,) or faces.dtype.kind not in "iu":
        raise InputError(
            f"{name}: expected vertices (V, 3) and integer triangle faces (F, 3), "
            f"got {vertices.shape} and {faces.dtype} {faces.shape}"
        )
    check_face_count(len(faces), name)
    if faces.min() < 0 or faces.max() >= len(vertices):
        raise InputError(
            f"{name}: a face refers to a vertex that does not exist: the indices span "
            f"{faces.min()} to {faces.max()}, for {len(vertices)} vertices"
        )
    is_referenced = np.zeros(len(vertices), bool)
    is_referenced[faces] = True  # unreferenced vertices must not affect the bounds
    referenced = vertices[is_referenced]
    if not np.isfinite(referenced).all():
        raise InputError(f"{name}: has vertices that are NaN or infinite")
    low, high = referenced.min(0), referenced.max(0)
    if (low == high).all():
        raise InputError(f"{name}: has zero extent: all vertices are at {low.tolist()}")
    vertices = (vertices - (low + high) / 2) / (high - low).max()
    vertices[~is_referenced] = 0
    return Mesh(vertices, faces.astype(np.int64))


def check_face_count(face_count: int, name: object) -> None:
    if face_count > MAX_FACES:
        raise InputError(
            f"{name}: has {face_count:,} faces, above the limit of {MAX_FACES:,}; simplify it first"
        )


def compute_area_vectors(triangles: np.ndarray) -> np.ndarray:
    """Return the `(F, 3)` normals of `(F, 3, 3)` triangles, with a length of twice the area."""
    return np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
