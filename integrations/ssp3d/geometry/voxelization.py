"""Exact surface voxelization of triangle meshes, and the capping of holes that precedes filling.

By the separating axis theorem, a triangle intersects a box if their projections along all three
axes intersect and the triangle's plane passes through the box. Each condition is an interval, so
triangles are split into rows and rows into columns, and no voxel is tested individually.
"""

from collections.abc import Iterator

import numpy as np

from ssp3d.geometry.meshes import Mesh, compute_area_vectors

_MAX_COLUMNS_PER_BATCH = 400_000  # bounds memory use

# A component whose caps exceed this fraction of its area is a sheet or a shell, not a solid with a
# missing face. The ratio is 0.2 for a cube without one face, 0.5 for a hemisphere, 1 for a sheet.
_MAX_CAP_AREA_RATIO = 0.4
_MAX_CRACK_WIDTH = 0.1  # as a fraction of the hole's radius
_WELD_RESOLUTION = 2**17
_FOLD_COSINE = 1 - 1e-5  # cos(0.25°): faces with a dihedral angle below 0.5° coincide


def voxelize_triangles(triangles: np.ndarray, resolution: int, tolerance: float) -> np.ndarray:
    """Return the bool grid of voxels within `tolerance` of `(F, 3, 3)` triangles in voxel units."""
    grid = np.zeros((resolution,) * 3, bool)
    a, b, c = triangles.transpose(1, 0, 2)
    first = _to_cell_index(np.minimum(np.minimum(a, b), c) - tolerance, resolution)
    last = _to_cell_index(np.maximum(np.maximum(a, b), c) + tolerance, resolution)

    # Most triangles of a fine mesh lie in one voxel or two adjacent ones, and intersect both.
    is_small = (last - first).sum(1) <= 1
    grid[tuple(first[is_small].T)] = grid[tuple(last[is_small].T)] = True

    triangles, box_sizes = triangles[~is_small], (last - first + 1)[~is_small]
    dominant_axes = np.abs(compute_area_vectors(triangles)).argmax(1)
    for axis in range(3):
        # Columns run along the normal's dominant axis, so each holds at most three voxels.
        order = [(axis + 1) % 3, (axis + 2) % 3, axis]
        selected = dominant_axes == axis
        permuted = triangles[selected][:, :, order]
        column_counts = box_sizes[selected][:, order[:2]].prod(1)
        for batch in split_by_cost(column_counts, _MAX_COLUMNS_PER_BATCH):
            _mark_voxels(permuted[batch], grid.transpose(order), tolerance)
    return grid


def cap_holes(mesh: Mesh) -> Mesh:
    """Return triangle fans over the holes of a mesh in the unit cube; no faces if it is closed."""
    # Files split vertices at seams and between materials, so they are welded by position.
    # The offset keeps round coordinates away from the quantization boundaries.
    quantized = ((mesh.vertices + 0.5) * _WELD_RESOLUTION + 0.37).astype(np.int64)
    keys = (quantized[:, 0] << 40) | (quantized[:, 1] << 20) | quantized[:, 2]
    _, unique_indices, welded = np.unique(keys, return_index=True, return_inverse=True)
    vertices, vertex_count = mesh.vertices[unique_indices], len(unique_indices)
    faces = _deduplicate_faces(welded[mesh.faces], vertex_count)

    starts, ends = faces.ravel(), faces[:, [1, 2, 0]].ravel()
    keys, edge_indices, face_counts = np.unique(
        np.minimum(starts, ends) * vertex_count + np.maximum(starts, ends),
        return_inverse=True,
        return_counts=True,
    )
    edges = np.stack(np.divmod(keys, vertex_count), axis=1)
    # A boundary edge has one face, or several coincident ones, as in a double-sided mesh.
    directions = _compute_inward_directions(vertices, faces)
    inward = [np.bincount(edge_indices, axis) for axis in directions.T]
    is_boundary = (face_counts == 1) | (np.linalg.norm(inward, axis=0) > _FOLD_COSINE * face_counts)
    boundary_edges = edges[is_boundary]
    if not len(boundary_edges):
        return Mesh(vertices, faces[:0])

    loop_labels = _label_vertices(boundary_edges, vertex_count)
    _, holes = np.unique(loop_labels[boundary_edges[:, 0]], return_inverse=True)
    endpoints = vertices[boundary_edges]
    midpoints = endpoints.mean(1)
    weights = np.linalg.norm(endpoints[:, 0] - endpoints[:, 1], axis=1)
    weights /= np.bincount(holes, weights)[holes]
    centers = np.column_stack([np.bincount(holes, weights * axis) for axis in midpoints.T])
    radii = np.bincount(holes, weights * np.linalg.norm(midpoints - centers[holes], axis=1))
    is_hole = ~_find_cracks(centers, radii)[holes]
    fans = np.column_stack([boundary_edges, vertex_count + holes])[is_hole]
    layer_counts = face_counts[is_boundary][is_hole]
    vertices = np.concatenate([vertices, centers])

    component = _label_vertices(edges, vertex_count)

    def sum_component_areas(triangles: np.ndarray) -> np.ndarray:
        areas = np.linalg.norm(compute_area_vectors(vertices[triangles]), axis=1)
        return np.bincount(component[triangles[:, 0]], areas, minlength=vertex_count)

    # A double-sided surface has twice the area, so its caps count twice.
    cap_areas = sum_component_areas(fans.repeat(layer_counts, 0))
    is_solid = cap_areas <= _MAX_CAP_AREA_RATIO * sum_component_areas(faces)
    return Mesh(vertices, fans[is_solid[component[fans[:, 0]]]])


def split_by_cost(costs: np.ndarray, budget: int) -> Iterator[slice]:
    """Return consecutive slices whose total cost exceeds `budget` by at most one item."""
    starts = np.flatnonzero(np.diff(np.cumsum(costs) // budget, prepend=-1)).tolist()
    return map(slice, starts, [*starts[1:], None])


def expand_ranges(first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate the inclusive ranges `first[n]..last[n]`; return each `n` and each value."""
    counts = np.maximum(last - first + 1, 0)
    range_indices = np.repeat(np.arange(len(first)), counts)
    offsets = first - np.cumsum(counts) + counts
    return range_indices, np.arange(len(range_indices)) + offsets[range_indices]


def _mark_voxels(triangles: np.ndarray, grid: np.ndarray, tolerance: float) -> None:
    """Set the voxels of `grid` that intersect triangles whose dominant axis is the last."""
    size = len(grid)
    u, v, w = np.ascontiguousarray(triangles.transpose(2, 1, 0))  # each (3 corners, F)

    def expand_cells(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return expand_ranges(
            _to_cell_index(low - tolerance, size), _to_cell_index(high + tolerance, size)
        )

    face, i = expand_cells(u.min(0), u.max(0))
    row_low, row_high = _compute_strip_range(u[:, face], w[:, face], i, tolerance)
    row, j = expand_cells(*_compute_strip_range(u[:, face], v[:, face], i, tolerance))
    face, i = face[row], i[row]
    low, high = _compute_strip_range(v[:, face], w[:, face], j, tolerance)

    normals = compute_area_vectors(triangles)
    is_line = np.abs(normals[:, 2]) < 1e-9  # degenerate: the projections decide alone
    du, dv = -normals[:, :2].T / np.where(is_line, 1, normals[:, 2])
    half_depth = np.where(is_line, np.inf, (np.abs(du) + np.abs(dv)) * (0.5 + tolerance))[face]
    plane_depth = (w[0] + du * (0.5 - u[0]) + dv * (0.5 - v[0]))[face] + du[face] * i + dv[face] * j

    column, k = expand_cells(
        np.maximum(np.maximum(low, row_low[row]), plane_depth - half_depth),
        np.minimum(np.minimum(high, row_high[row]), plane_depth + half_depth),
    )
    grid[i[column], j[column], k] = True


def _compute_strip_range(
    x: np.ndarray, y: np.ndarray, cell: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and maximum y of each projected triangle within the x interval `cell`."""
    left, right = cell - tolerance, cell + 1 + tolerance
    low, high = np.full(len(cell), np.inf), np.full(len(cell), -np.inf)
    for start, end in ((0, 1), (1, 2), (2, 0)):
        x0, x1, y0 = x[start], x[end], y[start]
        slope = (y[end] - y0) / np.where(x0 == x1, np.inf, x1 - x0)
        entry_y = y0 + slope * (x0.clip(left, right) - x0)
        exit_y = y0 + slope * (x1.clip(left, right) - x0)
        crosses = (np.minimum(x0, x1) <= right) & (np.maximum(x0, x1) >= left)
        low = np.where(crosses, np.minimum(low, np.minimum(entry_y, exit_y)), low)
        high = np.where(crosses, np.maximum(high, np.maximum(entry_y, exit_y)), high)
    return low, high


def _to_cell_index(position: np.ndarray, size: int) -> np.ndarray:
    return position.clip(0, size - 1).astype(np.intp)


def _deduplicate_faces(faces: np.ndarray, vertex_count: int) -> np.ndarray:
    """Keep each triangle once, whatever its orientation, and drop those that repeat a vertex."""
    faces = np.sort(faces, axis=1)
    faces = faces[np.lexsort((faces[:, 2], faces[:, 0] * vertex_count + faces[:, 1]))]
    return faces[np.diff(faces, axis=0, prepend=-1).any(1) & np.diff(faces, axis=1).all(1)]


def _compute_inward_directions(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Return `(3F, 3)` unit vectors, each perpendicular to an edge and pointing into its face."""
    triangles = vertices[faces]
    edges = (np.roll(triangles, -1, axis=1) - triangles).astype(np.float32)
    normals = compute_area_vectors(triangles).astype(np.float32)
    inward = np.cross(normals[:, None], edges).reshape(-1, 3)
    return inward / (np.linalg.norm(inward, axis=1, keepdims=True) + 1e-30)


def _find_cracks(centers: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Flag the boundary loops that nearly coincide with another, like the two walls of a cup."""
    from scipy.spatial import KDTree

    descriptors = np.column_stack([centers, radii])
    return KDTree(descriptors).query(descriptors, k=2)[0][:, 1] < _MAX_CRACK_WIDTH * radii


def _label_vertices(edges: np.ndarray, vertex_count: int) -> np.ndarray:
    """Return the label of each vertex's connected component."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array(
        (np.ones(len(edges), bool), tuple(edges.T)), shape=(vertex_count, vertex_count)
    )
    return connected_components(graph, directed=False)[1]
