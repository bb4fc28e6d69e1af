"""The readers' result type and shared parsing: text, numbers, colors and polygons."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ssp3d.geometry.meshes import compute_area_vectors

MAX_CONCAVE_VERTICES = 5000  # ear clipping takes quadratic time

GRAY = (0.7, 0.7, 0.7, 1.0)
WHITE = (1.0, 1.0, 1.0, 1.0)


class FormatError(ValueError):
    """The reason why a mesh file is invalid. `read_mesh` prepends the file's path."""


class Part(NamedTuple):
    """Triangles that share a texture."""

    vertices: np.ndarray  # (V, 3)
    faces: np.ndarray  # (F, 3)
    colors: ArrayLike = GRAY  # (V, 4) or (4,), sRGB and alpha in [0, 1]
    uv: ArrayLike = (0.0, 0.0)  # (V, 2) or (2,), v up
    texture: int = -1  # an index into `Assets.textures`, or -1


def triangulate_polygons(
    vertices: np.ndarray, corners: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `(T, 3)` triangles as indices into `corners`, and the `(T,)` polygon of each.

    `corners` is the polygons' concatenated vertex indices, and `sizes` their lengths. Polygons may
    be concave.
    """
    check_indices(corners, len(vertices))
    starts, counts = np.cumsum(sizes) - sizes, np.maximum(sizes - 2, 0)
    first_triangle = np.cumsum(counts) - counts
    polygon = np.repeat(np.arange(len(sizes)), counts)
    second = starts[polygon] + np.arange(len(polygon)) - first_triangle[polygon] + 1
    triangles = np.column_stack([starts[polygon], second, second + 1])
    if sizes.max(initial=0) <= 3:
        return triangles, polygon

    # The fan of a concave polygon can contain triangles whose normals oppose the polygon's.
    areas = compute_area_vectors(vertices[corners[triangles]])
    normals = np.column_stack([np.bincount(polygon, axis) for axis in areas.T])
    alignments = np.einsum("ti,ti->t", areas, normals[polygon])
    for index in np.unique(polygon[alignments < -1e-6 * (normals**2).sum(1)[polygon]]):
        start, first = starts[index], first_triangle[index]
        outline = _project_polygon(vertices[corners[start : start + sizes[index]]], normals[index])
        triangles[first : first + counts[index]] = start + np.array(_clip_ears(outline))
    return triangles, polygon


def check_indices(indices: np.ndarray, vertex_count: int) -> None:
    if indices.size and not 0 <= indices.min() <= indices.max() < vertex_count:
        raise FormatError(
            f"a face refers to a vertex that does not exist: the indices span {indices.min()} to "
            f"{indices.max()}, for {vertex_count} vertices"
        )


def as_rgba(channels: np.ndarray, max_value: float | None = None) -> np.ndarray:
    """Normalize `(N, 3)` or `(N, 4)` colors to `(N, 4)` in [0, 1]. Text formats use 1 or 255."""
    max_value = max_value or (255 if channels.max(initial=0) > 1.5 else 1)
    rgba = np.ones((len(channels), 4), np.float32)
    rgba[:, : channels.shape[1]] = channels / max_value
    return rgba


def decode_text(data: bytes) -> str:
    """Decode text and normalize line ends. Only names are non-ASCII, so any code page works."""
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\0\x1a")


def parse_number_rows(lines: list[str], min_columns: int) -> np.ndarray:
    """Parse the columns that all lines have, at least `min_columns`, into a float array."""
    if not lines:
        return np.zeros((0, min_columns))
    try:
        rows = np.loadtxt(lines, ndmin=2)
    except ValueError:  # lines of several lengths
        rows = np.loadtxt(lines, ndmin=2, usecols=range(min(len(s.split()) for s in lines)))
    if len(rows) < len(lines) or rows.shape[1] < min_columns:
        raise FormatError(
            f"truncated or corrupt: a vertex has fewer than {min_columns} coordinates"
        )
    return rows


def _project_polygon(points: np.ndarray, normal: np.ndarray) -> list[complex]:
    """Return the vertices as complex numbers in the polygon's plane, counter-clockwise."""
    axis = int(np.abs(normal).argmax())
    u, v = points[:, (axis + 1) % 3], points[:, (axis + 2) % 3]
    return (u + 1j * np.sign(normal[axis]) * v).tolist()


def _clip_ears(outline: list[complex]) -> list[tuple[int, int, int]]:
    def compute_signed_area(a: int, b: int, c: int) -> float:
        return ((outline[b] - outline[a]).conjugate() * (outline[c] - outline[a])).imag

    def contains_vertex(a: int, b: int, c: int, other: int) -> bool:
        inside = (
            compute_signed_area(c, a, other) >= 0
            and compute_signed_area(a, b, other) >= 0
            and compute_signed_area(b, c, other) >= 0
        )
        # A polygon with a hole repeats both ends of its bridge edge.
        return inside and outline[other] not in (outline[a], outline[b], outline[c])

    if len(outline) > MAX_CONCAVE_VERTICES:
        raise FormatError(
            f"has a concave polygon of {len(outline):,} corners, above the limit of "
            f"{MAX_CONCAVE_VERTICES:,}; triangulate it on export"
        )
    ring, triangles, failure_count = list(range(len(outline))), [], 0
    # Only a reflex vertex can lie inside an ear.
    reflex_vertices = {b for b in ring if compute_signed_area(b - 1, b, (b + 1) % len(ring)) <= 0}
    while len(ring) > 3 and failure_count < len(ring):
        a, b, c = ring[:3]
        if compute_signed_area(a, b, c) >= 0 and not any(
            contains_vertex(a, b, c, other) for other in reflex_vertices
        ):
            triangles.append((a, ring.pop(1), c))
            reflex_vertices.discard(b)
            failure_count = 0
        else:
            failure_count += 1
        ring.append(ring.pop(0))
    # The last triangle, or the remainder of a self-intersecting polygon.
    return triangles + [(ring[0], b, c) for b, c in pairwise(ring[1:])]
