"""Part mixing: the upper part of one shape on the base of another of its category.

A network soon memorizes a hundred shapes. With seats and legs recombined, it has to infer each part
from the image.
"""

import math

import numpy as np
from scipy import ndimage

from ssp3d.geometry.surfaces import QUANTIZATION_LEVELS, RenderGeometry

_OVERHANG_WINDOW = 3 / 64  # of the grid's height; also the minimum height of a base
_MIN_OVERHANG_AREA = 0.25  # of the largest horizontal cross-section
_MAX_VERTICAL_STRETCH = 2.0


def mix_parts(upper: RenderGeometry, lower: RenderGeometry) -> RenderGeometry:
    """Replace the base of `upper` by that of `lower`. Return `upper` if they are incompatible."""
    target, source = _find_base_bounds(upper.solid), _find_base_bounds(lower.solid)
    if target is None or source is None:
        return upper
    stretch = (target[1] - target[0]) / (source[1] - source[0])
    if not 1 / _MAX_VERTICAL_STRETCH < stretch[1] < _MAX_VERTICAL_STRETCH:
        return upper
    base, split_height = lower.solid[_to_slices(source)], target[1, 1]
    for axis, (size, new_size) in enumerate(zip(base.shape, target[1] - target[0], strict=True)):
        # Max pooling keeps thin parts.
        base = np.logical_or.reduceat(base, np.arange(new_size) * size // new_size, axis)
    solid = upper.solid.copy()
    solid[:, :split_height] = False
    solid[_to_slices(target)] = base
    if not _is_base_attached(solid, split_height):
        return upper

    # For each axis, a lookup table from quantized source coordinates to target coordinates.
    levels_per_voxel = QUANTIZATION_LEVELS / len(solid)
    offsets = np.arange(QUANTIZATION_LEVELS) + 0.5 - source[0, :, None] * levels_per_voxel
    tables = offsets * stretch[:, None] + target[0, :, None] * levels_per_voxel
    tables = tables.clip(0, QUANTIZATION_LEVELS - 1).astype(np.uint8)

    def merge_points(upper_points: np.ndarray, lower_points: np.ndarray) -> np.ndarray:
        top = upper_points.compress(upper_points[1] >= split_height * levels_per_voxel, axis=1)
        bottom = lower_points.compress(lower_points[1] < source[1, 1] * levels_per_voxel, axis=1)
        for coordinates, table in zip(bottom, tables, strict=False):
            coordinates[:] = table.take(coordinates)
        points, point_count = np.concatenate([top, bottom], axis=1), upper_points.shape[1]
        return points.take(np.arange(point_count) * points.shape[1] // max(1, point_count), axis=1)

    surface = merge_points(upper.surface, lower.surface)
    return RenderGeometry(surface, solid, merge_points(upper.query_points, lower.query_points))


def _find_base_bounds(solid: np.ndarray) -> np.ndarray | None:
    """Return the bounds `(2, 3)` of the part below the largest overhang, or None without one."""
    areas = solid.sum((0, 2), dtype=np.int32)
    if not areas.any():
        return None
    bottom, window = int(areas.nonzero()[0][0]), math.ceil(_OVERHANG_WINDOW * len(solid))
    overhangs = areas[bottom + window :] - areas[bottom:-window]
    if not len(overhangs) or overhangs.max() < _MIN_OVERHANG_AREA * areas.max():
        return None
    start = bottom + int(overhangs.argmax())
    exceeds_midpoint = areas[start : start + window + 1] > areas[start] + overhangs.max() / 2
    top = start + int(exceeds_midpoint.argmax())
    if top - bottom < window:
        return None
    x, z = (np.flatnonzero(solid[:, bottom : top + window].any(axes)) for axes in ((1, 2), (0, 1)))
    return np.array([[x[0], bottom, z[0]], [x[-1] + 1, top, z[-1] + 1]])


def _is_base_attached(solid: np.ndarray, split_height: int) -> bool:
    """Whether the base's top layer is nonempty and all its components touch the upper part."""
    labels, component_count = ndimage.label(solid[:, split_height - 1], np.ones((3, 3)))
    attached_labels = np.unique(labels[ndimage.binary_dilation(solid[:, split_height])])
    return 0 < component_count == np.count_nonzero(attached_labels)


def _to_slices(bounds: np.ndarray) -> tuple[slice, ...]:
    return tuple(map(slice, *bounds))
