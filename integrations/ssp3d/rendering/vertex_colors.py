"""Vertex colors from images with known cameras."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from ssp3d.geometry.meshes import Mesh
from ssp3d.geometry.pinhole import PinholeCamera
from ssp3d.rendering.rasterizer import rasterize_mesh

_BORDER_WIDTH = 2  # pixels along a mask's edge, which may contain background
_BORDER_WEIGHT = 0.05  # low but not zero, because a thin part has only border pixels
_FULL_WEIGHT = 1.0  # in pixels; a vertex with less is blended with a fallback color
# Distances are in mesh coordinates, in which the grid's side is 1.
_MAX_MIRROR_DISTANCE = 0.04
_FADE_DISTANCE = 0.15  # over which a hidden part fades from its neighbors' color to the median
_NEIGHBOR_COUNT, _MAX_SOURCE_VERTICES = 12, 2000
_MAX_EDGE_LENGTH, _MAX_NEW_FACES = 1 / 16, 50_000


def compute_vertex_colors(
    mesh: Mesh,
    images: Sequence[np.ndarray],
    cameras: Sequence[PinholeCamera],
    mirror_axis: int | None = None,
) -> np.ndarray | None:
    """Average the pixels that show each vertex, so that near and frontal views dominate.

    A hidden vertex takes the color of its mirror image, or else of the nearest visible vertices.

    Args:
        mesh: The mesh, in the cameras' world coordinates.
        images: `(H, W, 4)` uint8 arrays whose alpha channel is the object's mask.
        cameras: One for each image.
        mirror_axis: The axis of the object's bilateral symmetry, if any.

    Returns:
        `(V, 3)` sRGB colors in [0, 1], or None if no image shows the mesh.
    """
    sums = np.zeros((len(mesh.vertices), 4))  # weighted colors, and the weights
    for image, camera in zip(images, cameras, strict=True):
        fragments, mask = rasterize_mesh(mesh, camera), image[..., 3] > 127
        pixel_weights = np.maximum(
            ndimage.minimum_filter(mask, 2 * _BORDER_WIDTH + 1), _BORDER_WEIGHT * mask
        )
        pixels = image[fragments.rows, fragments.columns] / 255
        pixels[:, 3] = 1
        weights = fragments.weights * pixel_weights[fragments.rows, fragments.columns, None]
        np.add.at(sums, mesh.faces[fragments.faces], weights[..., None] * pixels[:, None])
    if not sums[:, 3].max() > 0:
        return None

    if mirror_axis is not None:
        mirrored = mesh.vertices * np.where(np.arange(3) == mirror_axis, -1, 1)
        distances, mirror_indices = KDTree(mesh.vertices).query(mirrored)
        sums = _blend_fallback(
            sums, sums[mirror_indices] * (distances < _MAX_MIRROR_DISTANCE)[:, None]
        )
    sums = _blend_fallback(sums, _interpolate_neighbors(mesh.vertices, sums))
    return (sums[:, :3] / sums[:, 3:]).clip(0, 1)


def subdivide_mesh(mesh: Mesh) -> Mesh:
    """Subdivide large faces, so that their vertices can represent an image's colors."""
    from trimesh.remesh import subdivide_to_size

    max_edge, max_faces = 0.5, len(mesh.faces) + _MAX_NEW_FACES
    while max_edge >= _MAX_EDGE_LENGTH and len(mesh.faces) < max_faces:
        mesh, max_edge = Mesh(*subdivide_to_size(*mesh, max_edge)[:2]), max_edge / 2
    return mesh


def _blend_fallback(sums: np.ndarray, fallback: np.ndarray) -> np.ndarray:
    """Add `fallback` until each vertex reaches `_FULL_WEIGHT`, which avoids visible seams."""
    missing_weight = (_FULL_WEIGHT - sums[:, 3:]).clip(min=0)
    return sums + fallback * (missing_weight / fallback[:, 3:].clip(min=1e-9)).clip(max=1)


def _interpolate_neighbors(vertices: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Return `(V, 4)` sums of full weight, interpolated from the well-observed vertices."""
    sources = np.flatnonzero(sums[:, 3] >= min(_FULL_WEIGHT, sums[:, 3].max()) / 2)
    sources = sources[:: -(-len(sources) // _MAX_SOURCE_VERTICES)]
    colors = sums[sources] / sums[sources, 3:]
    distances, nearest = KDTree(vertices[sources]).query(
        vertices, range(1, min(_NEIGHBOR_COUNT, len(sources)) + 1)
    )
    median = np.median(colors, axis=0)
    faded = median + (colors[nearest].mean(1) - median) * np.exp(-distances[:, :1] / _FADE_DISTANCE)
    return _FULL_WEIGHT * faded
