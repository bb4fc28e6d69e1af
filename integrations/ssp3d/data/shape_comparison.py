"""Finds duplicate and misaligned objects by comparing coarse, bit-packed grids."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from ssp3d.data.splits import ObjectKey
from ssp3d.errors import InputError
from ssp3d.geometry.grids import max_pool_grid
from ssp3d.geometry.voxel_files import read_voxels

COARSE_RESOLUTION = 32

# Differing voxels per surface voxel. Exporters round and triangulate differently, which flips a few
# surface voxels. Distinct pieces of furniture differ by 0.3 or more.
_DUPLICATE_TOLERANCE = 0.05
_BLOCK_SIZE = 8  # one byte of a packed row
_QUERY_BATCH_SIZE = 256
_DUPLICATE_CANDIDATE_COUNT = 8  # larger groups are connected transitively

_ALIGNMENT_NEIGHBOR_COUNT = 5
_MAX_REFERENCE_SHAPES = 256  # per category, which keeps the cost linear in the object count
_MIN_DISTANCE_REDUCTION = 0.08  # the fraction of the mean neighbor distance a rotation must remove
_MIN_NEIGHBOR_AGREEMENT = 0.75  # the fraction of the neighbors that it must bring closer
_FEATURE_RESOLUTION = 16
_ROTATION_NAMES = {1: "90° counter-clockwise", 2: "180°", 3: "90° clockwise"}


def read_coarse_shapes[Key](paths: Mapping[Key, Path]) -> dict[Key, bytes]:
    """Read each grid as packed bits at `COARSE_RESOLUTION`³. Invalid grids are omitted."""
    shapes = {}
    for key, path in paths.items():
        with suppress(InputError):  # validation reports it
            grid = read_voxels(path)
            if len(set(grid.shape)) == 1 and grid.any():
                shapes[key] = np.packbits(max_pool_grid(grid, COARSE_RESOLUTION)).tobytes()
    return shapes


def rotate_grids(grids: np.ndarray, quarter_turns: int) -> np.ndarray:
    """Rotate `(..., X, Y, Z)` grids about the y axis, counter-clockwise as seen from above."""
    return np.rot90(grids, quarter_turns, axes=(-1, -3))


def find_duplicate_shapes[Key](shapes: Mapping[Key, bytes]) -> list[list[Key]]:
    """Return the groups of two or more objects with nearly equal grids, up to quarter turns."""
    from scipy.cluster.hierarchy import DisjointSet

    components = DisjointSet(shapes.values())
    for first, second in _find_duplicate_pairs(list(components)):
        components.merge(first, second)
    groups: dict[bytes, list[Key]] = {}
    for key, shape in shapes.items():
        groups.setdefault(components[shape], []).append(key)
    return [group for group in groups.values() if len(group) > 1]


def find_misaligned_objects(shapes: Mapping[ObjectKey, bytes]) -> dict[ObjectKey, str]:
    """Return a message for each object that matches its category clearly better when rotated."""
    shapes_by_category: dict[str, list[bytes]] = defaultdict(list)
    for (category, _), shape in shapes.items():
        shapes_by_category[category].append(shape)
    rotations = {
        (category, shape): quarter_turns
        for category, members in shapes_by_category.items()
        for shape, quarter_turns in _find_aligning_rotations(list(dict.fromkeys(members)))
    }
    return {
        (category, name): f"is misaligned with the rest of {category}; "
        f"rotate it by {_ROTATION_NAMES[rotations[category, shape]]}, seen from above"
        for (category, name), shape in shapes.items()
        if (category, shape) in rotations
    }


def _unpack_grid(shape: bytes) -> np.ndarray:
    bits = np.unpackbits(np.frombuffer(shape, np.uint8))
    return bits.view(bool).reshape((COARSE_RESOLUTION,) * 3)


def _find_duplicate_pairs(shapes: list[bytes]) -> list[tuple[bytes, bytes]]:
    from scipy.spatial import KDTree

    if len(shapes) < 2:
        return []
    # The L1 distance between block counts is a lower bound of the Hamming distance between grids.
    counts = np.stack([_count_block_voxels(shape) for shape in shapes])
    tree = KDTree(counts.reshape(len(shapes), -1))
    radii = np.array([_DUPLICATE_TOLERANCE * _count_surface_voxels(shape) for shape in shapes])
    pairs = []
    # Sorted, so that the largest radius of a batch is a tight bound for all its queries.
    batches = np.array_split(radii.argsort(), math.ceil(len(shapes) / _QUERY_BATCH_SIZE))
    for quarter_turns, batch in itertools.product(range(4), batches):
        points = rotate_grids(counts[batch], quarter_turns).reshape(len(batch), -1)
        _, neighbors = tree.query(
            points, _DUPLICATE_CANDIDATE_COUNT, p=1, distance_upper_bound=radii[batch[-1]] + 1
        )
        is_candidate = (neighbors < len(shapes)) & (neighbors != batch[:, None])
        for row in np.flatnonzero(is_candidate.any(1)):
            shape = shapes[batch[row]]
            bits = np.packbits(rotate_grids(_unpack_grid(shape), quarter_turns)).view(np.uint64)
            for other in (shapes[index] for index in neighbors[row, is_candidate[row]]):
                hamming_distance = np.bitwise_count(bits ^ np.frombuffer(other, np.uint64)).sum()
                if hamming_distance <= radii[batch[row]]:
                    pairs.append((shape, other))
    return pairs


def _count_block_voxels(shape: bytes) -> np.ndarray:
    """Count the occupied voxels in each block of `_BLOCK_SIZE`³."""
    blocks = COARSE_RESOLUTION // _BLOCK_SIZE
    byte_counts = np.bitwise_count(np.frombuffer(shape, np.uint8))
    return byte_counts.reshape(blocks, _BLOCK_SIZE, blocks, _BLOCK_SIZE, blocks).sum(1, int).sum(2)


def _count_surface_voxels(shape: bytes) -> int:
    words = np.frombuffer(shape, ">u4").astype(np.uint32)  # one bit for each z
    rows = words.reshape(COARSE_RESOLUTION, COARSE_RESOLUTION)
    center = rows[1:-1, 1:-1]
    interior = center & center << 1 & center >> 1
    interior &= rows[:-2, 1:-1] & rows[2:, 1:-1] & rows[1:-1, :-2] & rows[1:-1, 2:]
    return int(np.bitwise_count(rows).sum() - np.bitwise_count(interior).sum())


def _find_aligning_rotations(shapes: list[bytes]) -> Iterator[tuple[bytes, int]]:
    """Yield `(shape, quarter_turns)` for the misaligned ones among a category's distinct shapes."""
    if len(shapes) < 3:  # two shapes have no majority
        return
    reference_indices = np.arange(0, len(shapes), math.ceil(len(shapes) / _MAX_REFERENCE_SHAPES))
    references = np.stack([_compute_features(shapes[i]).ravel() for i in reference_indices])
    for index, shape in enumerate(shapes):
        features = _compute_features(shape)
        rotated = np.stack([rotate_grids(features, turns).ravel() for turns in range(4)])
        similarity = (rotated @ references.T)[:, reference_indices != index]  # (4, references)
        distances = np.sqrt(np.maximum(2 - 2 * similarity, 1e-4))
        # Neighbors are chosen over all rotations, so that they do not depend on the orientation.
        distances = distances[:, distances.min(0).argsort()[:_ALIGNMENT_NEIGHBOR_COUNT]]
        best = int(distances.mean(1).argmin())
        reduction = 1 - distances[best].mean() / distances[0].mean()
        agreement = (distances[best] < distances[0]).mean()
        if reduction > _MIN_DISTANCE_REDUCTION and agreement >= _MIN_NEIGHBOR_AGREEMENT:
            yield shape, best


def _compute_features(shape: bytes) -> np.ndarray:
    """Return unit-norm `(2, X, Y, Z)` features of the grid and of its bounding-box crop.

    The first channel captures the aspect ratio, and the second the position of parts such as a
    backrest.
    """
    from scipy.ndimage import gaussian_filter

    grid = _unpack_grid(shape)
    spans = (np.flatnonzero(grid.any(axes)) for axes in ((1, 2), (0, 2), (0, 1)))
    cropped = grid[tuple(slice(span[0], span[-1] + 1) for span in spans)]
    # The square root increases the weight of thin parts.
    features = np.sqrt([_resample_occupancy(grid), _resample_occupancy(cropped)])
    features = gaussian_filter(features, (0, 0.8, 0.8, 0.8), mode="constant").reshape(2, -1)
    features -= features.mean(1, keepdims=True)
    features /= np.linalg.norm(features, axis=1, keepdims=True) * 2**0.5
    return features.reshape(2, *(_FEATURE_RESOLUTION,) * 3)


def _resample_occupancy(grid: np.ndarray) -> np.ndarray:
    """Return the occupied fraction of each of `_FEATURE_RESOLUTION`³ equal cells."""
    occupancy = grid.astype(np.float32)
    for size in grid.shape:
        weights = np.eye(size, dtype=np.float32).repeat(_FEATURE_RESOLUTION, 1)
        weights = weights.reshape(size, _FEATURE_RESOLUTION, size).mean(2)
        occupancy = np.tensordot(occupancy, weights, (0, 0))  # moves the first axis to the end
    return occupancy
