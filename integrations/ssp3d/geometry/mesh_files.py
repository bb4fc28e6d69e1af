"""Loading of mesh files with their colors and textures, fitted to the unit cube."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from ssp3d.errors import InputError
from ssp3d.geometry.meshes import Mesh, check_face_count, compute_area_vectors, fit_unit_cube
from ssp3d.geometry.readers.assets import Assets, Wrap
from ssp3d.geometry.readers.gltf import read_gltf
from ssp3d.geometry.readers.obj import read_obj
from ssp3d.geometry.readers.off import read_off
from ssp3d.geometry.readers.parts import FormatError, Part
from ssp3d.geometry.readers.ply import read_ply
from ssp3d.geometry.readers.step import read_step
from ssp3d.geometry.readers.stl import read_stl

_READERS: dict[str, Callable[[bytes, Assets], list[Part]]] = {
    ".obj": read_obj,
    ".stl": read_stl,
    ".ply": read_ply,
    ".off": read_off,
    ".glb": read_gltf,
    ".gltf": read_gltf,
    ".step": read_step,
    ".stp": read_step,
}

MESH_SUFFIXES = tuple(_READERS)
# Lower-case suffixes of unsupported model formats, which are reported instead of skipped.
UNREADABLE_MODEL_SUFFIXES = (
    *(".sldasm", ".sldprt", ".iam", ".ipt", ".f3d", ".f3z"),  # SolidWorks, Inventor, Fusion
    *(".3dxml", ".catpart", ".catproduct", ".cgr"),  # CATIA
    *(".asm", ".par", ".prt", ".psm"),  # Creo, NX, Solid Edge
    *(".3dm", ".fcstd", ".rsdoc", ".scad", ".scdoc", ".shapr", ".skp", ".slvs"),  # other CAD
    *(".dgn", ".dwf", ".dwg", ".dxf", ".ifc", ".rfa", ".rvt", ".vwx"),  # drawings and buildings
    *(".brep", ".sab", ".sat", ".x_b", ".x_t", ".xmt_bin", ".xmt_txt"),  # CAD kernels
    *(".iges", ".igs", ".jt", ".stpx", ".stpz"),  # exchange between CAD programs
    *(".3ds", ".blend", ".c4d", ".lwo", ".lxo", ".ma", ".max", ".mb", ".ztl"),  # modelling
    *(".3mf", ".abc", ".amf", ".dae", ".drc", ".fbx", ".u3d", ".vrml", ".wrl", ".x3d"),  # meshes
    *(".usd", ".usda", ".usdc", ".usdz"),
)
MAX_MESH_BYTES = 2**31

UpAxis = Literal["x", "y", "z", "-x", "-y", "-z"]

# The proper rotation that maps each axis to +y.
TO_Y_UP = {
    "x": [[0, -1, 0], [1, 0, 0], [0, 0, 1]],
    "y": [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
    "z": [[1, 0, 0], [0, 0, 1], [0, -1, 0]],
    "-x": [[0, 1, 0], [-1, 0, 0], [0, 0, 1]],
    "-y": [[1, 0, 0], [0, -1, 0], [0, 0, -1]],
    "-z": [[1, 0, 0], [0, 0, -1], [0, 1, 0]],
}
_ALWAYS_Y_UP = (".glb", ".gltf")


@dataclass(frozen=True)
class TexturedMesh:
    """A mesh in the unit cube. A point's color is its vertex color times its texture color."""

    vertices: np.ndarray  # (V, 3) float64
    faces: np.ndarray  # (F, 3) int64
    colors: np.ndarray  # (V, 4) float32 RGBA in [0, 1]
    uv: np.ndarray  # (V, 2) float32, v up
    face_textures: np.ndarray  # (F,) index into `textures`, or -1
    textures: tuple[np.ndarray, ...]  # each (H, W, 4) uint8
    warnings: tuple[str, ...]  # materials and textures that could not be loaded
    wraps: tuple[tuple[Wrap, Wrap], ...] = ()  # each texture's modes in u and v; by default repeat


def read_mesh(
    path: str | os.PathLike[str], *, up: UpAxis = "y", root: Path | None = None
) -> TexturedMesh:
    """Read all parts of a mesh file as one mesh: y up, centered, with a longest side of 1.

    Args:
        path: An OBJ, STL, PLY, OFF, GLB, glTF or STEP file.
        up: The file's up axis. It is ignored for glTF, which is y up by definition.
        root: The directory outside which no material or texture is read; by default the file's.

    Returns:
        The mesh, with `vertices` `(V, 3)`, `faces` `(F, 3)`, its colors and textures, and
        `warnings` about materials and textures that could not be loaded.
    """
    path = Path(path)
    check_up_axis(up)
    assets = Assets(path, root or path.parent)
    try:
        parts = [part for part in _read_parts(path, assets) if len(part.faces)]
        mesh, colors, uv = _concatenate_parts(parts, path)
    except InputError:
        raise
    except Exception as error:  # a corrupt file can fail anywhere in its parser
        raise InputError(f"{path}: {_describe_error(error, path)}") from error
    fitted = fit_unit_cube(mesh, path)
    if not compute_area_vectors(fitted.vertices[fitted.faces]).any():
        raise InputError(f"{path}: has no surface: every face is a line or a point")
    rotation = TO_Y_UP["y" if path.suffix.lower() in _ALWAYS_Y_UP else up]
    return TexturedMesh(
        fitted.vertices @ np.transpose(rotation),
        fitted.faces,
        np.nan_to_num(colors, nan=1).clip(0, 1),
        np.nan_to_num(uv, posinf=0, neginf=0),
        np.concatenate([np.full(len(part.faces), part.texture) for part in parts]),
        tuple(assets.textures),
        tuple(f"{path}: {warning}" for warning in dict.fromkeys(assets.warnings)),
        tuple(assets.wraps),
    )


def check_up_axis(up: str) -> None:
    if up not in TO_Y_UP:
        raise InputError(f"up: {up!r} is not one of {', '.join(TO_Y_UP)}")


def _read_parts(path: Path, assets: Assets) -> list[Part]:
    suffix = path.suffix.lower()
    if suffix not in _READERS:
        raise FormatError(f"{suffix} cannot be read; export it as OBJ, STL, PLY, OFF, GLB or STEP")
    if (size := path.stat().st_size) > MAX_MESH_BYTES:
        raise FormatError(f"has {size:,} bytes, above the limit of {MAX_MESH_BYTES:,}")
    if not (data := path.read_bytes()):
        raise FormatError("is empty")
    if data.startswith(b"version https://git-lfs"):
        raise FormatError("is a Git LFS pointer; fetch the mesh with `git lfs pull`")
    return _READERS[suffix](data, assets)


def _concatenate_parts(parts: list[Part], path: Path) -> tuple[Mesh, np.ndarray, np.ndarray]:
    """Return the parts as one mesh, with its vertex colors and texture coordinates."""
    if not parts:
        raise FormatError("has no faces: it holds only points or lines, or is not a mesh")
    check_face_count(sum(len(part.faces) for part in parts), path)
    offsets = np.cumsum([0] + [len(part.vertices) for part in parts[:-1]])
    faces = np.concatenate([part.faces + n for part, n in zip(parts, offsets, strict=True)])
    colors = [np.broadcast_to(part.colors, (len(part.vertices), 4)) for part in parts]
    uv = [np.broadcast_to(part.uv, (len(part.vertices), 2)) for part in parts]
    return (
        Mesh(np.concatenate([part.vertices for part in parts]), faces),
        np.concatenate(colors, dtype=np.float32),
        np.concatenate(uv, dtype=np.float32),
    )


def _describe_error(error: Exception, path: Path) -> str:
    if isinstance(error, FormatError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if isinstance(error, MemoryError):
        return "does not fit in memory"
    return f"truncated or not a valid {path.suffix} file ({type(error).__name__}: {error})"
