"""Export of predicted shapes as mesh or voxel files."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from ssp3d.errors import InputError
from ssp3d.geometry.grids import THRESHOLD, Grid, as_array, as_grids, binarize_grid, to_numpy
from ssp3d.geometry.mesh_files import TO_Y_UP, UpAxis, check_up_axis
from ssp3d.geometry.meshes import Mesh
from ssp3d.geometry.operations import voxels_to_mesh
from ssp3d.geometry.voxel_files import VOXEL_SUFFIXES, write_voxels
from ssp3d.runtime.io import write_atomically

SHAPE_FORMATS = ("glb", "obj", "stl", "ply", "binvox", "npy")
VERTEX_COLOR_SUFFIXES = (".glb", ".obj", ".ply")
# Mesh files and their viewers use float32, in which squared face areas must stay representable.
MIN_LENGTH, MAX_LENGTH = 1e-6, 1e9

_UNPAINTED_COLOR = (0.456, 0.456, 0.456, 1)  # the readers' default gray, in linear RGBA


class EmptyShapeError(InputError):
    """No voxel's probability is above the threshold."""


@dataclass(frozen=True)
class Placement:
    """The scale and up axis of an exported mesh. By default it stays y up in the unit cube.

    With `size` or `height`, the mesh's lowest point is moved to a height of zero.
    """

    size: float | None = None  # the longest side, in the file's units
    height: float | None = None
    up: UpAxis = "y"

    def __post_init__(self) -> None:
        check_up_axis(self.up)
        for name, length in ("size", self.size), ("height", self.height):
            is_number = isinstance(length, Real) and not isinstance(length, bool)
            if length is not None and not (is_number and MIN_LENGTH <= length <= MAX_LENGTH):
                raise InputError(
                    f"{name}: got {length!r}; expected a length from {MIN_LENGTH:g} to "
                    f"{MAX_LENGTH:g}"
                )
        if self.size and self.height:
            raise InputError(
                f"size, height: got {self.size} and {self.height}; give one of them, because "
                "scaling is uniform"
            )

    def check_format(self, suffix: str) -> None:
        """Reject a file format that cannot represent this placement."""
        if suffix in VOXEL_SUFFIXES and self != Placement():
            raise InputError(f"size, height, up: a {suffix} file has none; choose a mesh format")
        if suffix == ".glb" and self.up != "y":
            raise InputError(f"up: got {self.up!r}, but GLB is always y up; choose STL, PLY or OBJ")

    def compute_transform(self, vertices: np.ndarray) -> np.ndarray:
        """Return the `(4, 4)` similarity transform for the `(V, 3)` vertices of a y-up mesh."""
        matrix, extents = np.eye(4), np.ptp(vertices, axis=0)
        if self.height and not float(self.height) * extents.max() <= MAX_LENGTH * extents[1]:
            raise InputError(
                f"height: got {self.height!r}, which scales the longest side above {MAX_LENGTH:g}, "
                f"because the shape's extents are {extents.round(4).tolist()}; give size instead"
            )
        if length := self.size or self.height:
            matrix[1, 3] = -vertices[:, 1].min()
            matrix[:3] *= length / (extents.max() if self.size else extents[1])
        matrix[:3] = np.transpose(TO_Y_UP[self.up]) @ matrix[:3]
        return matrix


def write_shape(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    probabilities: Grid,
    threshold: float = THRESHOLD,
    *,
    smooth: bool = True,
) -> None:
    """Write the occupied voxels of a grid as a mesh file or a voxel file.

    Meshes are closed, face outward and lie y up in the cube [-0.5, 0.5]³. Voxel files hold
    booleans. All arguments are validated before the first file is written.

    Args:
        path: The file, or one file for each grid of a batch. Its suffix selects the format:
            `.glb`, `.obj`, `.stl`, `.ply`, `.binvox` or `.npy`.
        probabilities: An array or a dense or sparse tensor `([B, [1,]] X, Y, Z)` with values in
            [0, 1], or a `kaolin.rep.Spc`.
        threshold: A voxel is occupied if its probability is above this.
        smooth: Whether a mesh is the isosurface at `threshold`, or else the voxels' faces.

    Raises:
        EmptyShapeError: A grid has no occupied voxel.
    """
    paths = [Path(path)] if isinstance(path, str | os.PathLike) else list(map(Path, path))
    batch = to_numpy(as_grids(probabilities, "probabilities"))
    grids = batch.reshape(-1, *batch.shape[-3:])
    if len(paths) != len(grids) or len(set(paths)) != len(paths):
        raise InputError(
            f"path: got {len(set(paths))} distinct paths for probabilities of shape {batch.shape}; "
            "expected one path for each (X, Y, Z) grid"
        )
    for file, grid in zip(paths, grids, strict=True):
        get_shape_suffix(file)
        require_occupied_voxels(grid, threshold, f"{file}: not written")
    for file, grid in zip(paths, grids, strict=True):
        if get_shape_suffix(file) in VOXEL_SUFFIXES:
            write_voxels(file, grid > threshold)
        else:
            write_mesh(file, voxels_to_mesh(grid, threshold, smooth=smooth), smooth=smooth)


def get_shape_suffix(path: Path) -> str:
    """Return the lower-case suffix of `path`, which must be one of `SHAPE_FORMATS`."""
    if path.suffix.lower()[1:] not in SHAPE_FORMATS:
        raise InputError(f"{path}: a shape file must end in one of .{', .'.join(SHAPE_FORMATS)}")
    return path.suffix.lower()


def require_occupied_voxels(probabilities: Grid, threshold: float, error_prefix: str) -> np.ndarray:
    """Return the bool grid `probabilities > threshold`, or raise `EmptyShapeError`."""
    array = as_array(probabilities, "probabilities")
    occupied = binarize_grid(array, threshold)
    if not occupied.any():
        raise EmptyShapeError(
            f"{error_prefix}, because the shape is empty: its highest probability is "
            f"{array.max():.3g} and the threshold is {threshold:g}"
        )
    return occupied


def write_mesh(path: Path, mesh: Mesh, colors: np.ndarray | None = None, *, smooth: bool) -> None:
    """Write a mesh, with `(V, 3)` sRGB vertex colors in [0, 1] if the format supports them."""
    import trimesh

    suffix, exported = path.suffix.lower(), trimesh.Trimesh(*mesh, process=False)
    # Viewers use flat shading for a GLB without normals, which suits cubes and CAD models.
    options: dict[str, Any] = {"include_normals": smooth} if suffix in (".glb", ".obj") else {}
    extent = exported.extents.max()
    if options.get("include_normals"):  # trimesh gives zero normals to faces with tiny areas
        unit_mesh = trimesh.Trimesh(mesh.vertices / extent, mesh.faces, process=False)
        exported = trimesh.Trimesh(*mesh, vertex_normals=unit_mesh.vertex_normals, process=False)
    if suffix == ".glb":
        options["tree_postprocessor"] = _set_matte_material
    elif suffix == ".obj":  # fixed-point text, so a small mesh needs more decimals
        options["digits"] = max(8, 7 - math.floor(math.log10(extent)))
    if colors is not None and suffix == ".glb":
        # glTF vertex colors are linear, and trimesh's 8 bits would quantize dark ones visibly.
        linear = np.where(colors > 0.04045, ((colors + 0.055) / 1.055) ** 2.4, colors / 12.92)
        exported.vertex_attributes["_LINEAR"] = linear.astype(np.float32)
    elif colors is not None:
        exported.visual = trimesh.visual.ColorVisuals(
            exported, vertex_colors=(colors * 255).round().astype(np.uint8)
        )
    with write_atomically(path) as temporary_path:
        exported.export(temporary_path, file_type=suffix[1:], **options)


def _set_matte_material(document: dict[str, Any]) -> None:
    """Assign a dielectric material, and any linear colors; glTF's default is metallic, and dark."""
    (primitive,) = document["meshes"][0]["primitives"]
    material: dict[str, Any] = {"metallicFactor": 0}
    if "_LINEAR" in primitive["attributes"]:
        primitive["attributes"]["COLOR_0"] = primitive["attributes"].pop("_LINEAR")
    else:
        material["baseColorFactor"] = _UNPAINTED_COLOR
    primitive["material"] = 0
    document["materials"] = [{"pbrMetallicRoughness": material, "doubleSided": True}]
