"""A z-buffer rasterizer in NumPy. Unlike the ray caster, it needs no compiled extension."""

from typing import NamedTuple

import numpy as np

from ssp3d.geometry.meshes import Mesh
from ssp3d.geometry.pinhole import PinholeCamera
from ssp3d.geometry.voxelization import expand_ranges


class RasterFragments(NamedTuple):
    """The pixels that a mesh covers, and the nearest surface point in each."""

    rows: np.ndarray  # (P,)
    columns: np.ndarray  # (P,)
    faces: np.ndarray  # (P,)
    weights: np.ndarray  # (P, 3) barycentric


def rasterize_mesh(mesh: Mesh, camera: PinholeCamera) -> RasterFragments:
    """Rasterize without back-face culling. Faces with a vertex behind the camera are skipped."""
    (width, height), (pixel_coordinates, depths) = camera.size, camera.project(mesh.vertices)
    (x, y), depths = (
        pixel_coordinates.T[:, mesh.faces.T],
        depths[mesh.faces.T],
    )  # each (3 corners, F)
    (x1, x2), (y1, y2) = ((values[[1, 2, 0]], values[[2, 0, 1]]) for values in (x, y))
    # A vertex's barycentric weight is linear in the image, and 0 on the opposite edge.
    edge_functions = np.stack([y1 - y2, x2 - x1, x1 * y2 - x2 * y1])
    areas = edge_functions[2].sum(0)
    visible_faces = np.flatnonzero((np.abs(areas) > 1e-9) & (depths.min(0) > 0))

    face, rows = _expand_pixel_ranges(y.min(0)[visible_faces], y.max(0)[visible_faces], height)
    face = visible_faces[face]
    slope, row_slope, offset = edge_functions[..., face] / areas[face]
    offset += row_slope * (rows + 0.5)
    crossings = -offset / np.where(slope == 0, 1, slope)
    left = np.where(slope > 0, crossings, -np.inf).max(0)
    right = np.where(slope < 0, crossings, np.inf).min(0)
    span, columns = _expand_pixel_ranges(left, right, width)
    face, rows = face[span], rows[span]

    weights = (slope[:, span] * (columns + 0.5) + offset[:, span]) / depths[:, face]
    inverse_depth, pixel, depth_buffer = (
        weights.sum(0),
        rows * width + columns,
        np.zeros(height * width),
    )
    np.maximum.at(depth_buffer, pixel, inverse_depth)
    front = np.flatnonzero(inverse_depth == depth_buffer[pixel])
    return RasterFragments(
        rows[front], columns[front], face[front], (weights[:, front] / inverse_depth[front]).T
    )


def render_silhouette(mesh: Mesh, camera: PinholeCamera) -> np.ndarray:
    """Return the `(H, W)` bool mask of the pixels that the mesh covers."""
    fragments, mask = rasterize_mesh(mesh, camera), np.zeros(camera.size[::-1], bool)
    mask[fragments.rows, fragments.columns] = True
    return mask


def _expand_pixel_ranges(
    low: np.ndarray, high: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the interval index and pixel index of each pixel center within each interval."""
    first, last = np.ceil(low - 0.5).clip(0, count), np.floor(high - 0.5).clip(-1, count - 1)
    return expand_ranges(first.astype(np.intp), last.astype(np.intp))
