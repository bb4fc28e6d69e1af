"""Loads the geometry from which a training step renders synthetic samples."""

import functools
import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ssp3d.data.samples import Sample
from ssp3d.geometry.grids import max_pool_grid
from ssp3d.geometry.surfaces import (
    QUERY_POINT_COUNT,
    SURFACE_POINT_COUNT,
    RenderGeometry,
    get_solid_resolution,
    read_render_geometry,
    sample_grid_surface,
    sample_query_points,
)
from ssp3d.synthesis.part_mixing import mix_parts

_THINNING_RANGE = 0.1, 0.9


def load_render_geometry(
    samples: Sequence[Sample],
    mixing_probability: float,
    rng: random.Random,
    coarse_resolution: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Load each sample's geometry from its surface file, or else derive it from its voxels.

    Args:
        samples: `B` labelled samples.
        mixing_probability: that a sample gets the base of another sample of its category.
        rng: the source of all randomness.
        coarse_resolution: the model's training resolution, if below that of the grids. It then
            determines the solids' resolution, and query points are sampled.

    Returns:
        Surface points `(B, 9, SURFACE_POINT_COUNT)` uint8, solid grids `(B, N, N, N)` bool, and
        the result of `load_query_points`.
    """
    query_points = load_query_points(samples, rng, coarse_resolution)
    if not samples:
        surfaces = torch.empty(0, 9, SURFACE_POINT_COUNT, dtype=torch.uint8)
        return surfaces, torch.empty(0, dtype=torch.bool), query_points
    has_meshes = any(sample.surface for sample in samples)
    originals = [
        RenderGeometry(*_load_geometry(sample, has_meshes, coarse_resolution, rng), points.numpy())
        for sample, points in zip(samples, query_points, strict=True)
    ]
    shapes, categories = originals.copy(), [sample.category for sample in samples]
    for index, category in enumerate(categories if mixing_probability else ()):
        partners = [i for i, other in enumerate(categories) if other == category and i != index]
        if partners and rng.random() < mixing_probability:
            shapes[index] = mix_parts(originals[index], originals[rng.choice(partners)])
    surfaces, solids, query_points = (
        torch.from_numpy(np.stack(arrays)) for arrays in zip(*shapes, strict=True)
    )
    return surfaces, solids, query_points


def load_query_points(
    samples: Sequence[Sample], rng: random.Random, coarse_resolution: int | None
) -> Tensor:
    """Return `(B, 4, QUERY_POINT_COUNT)` uint8 points, or `(B, 4, 0)` if none are needed."""
    points = np.empty((len(samples), 4, QUERY_POINT_COUNT if coarse_resolution else 0), np.uint8)
    for index, sample in enumerate(samples if coarse_resolution else ()):
        generator = np.random.default_rng(rng.getrandbits(64))
        points[index] = sample_query_points(sample.get_grid().numpy(), generator)
    return torch.from_numpy(points)


def _load_geometry(
    sample: Sample, has_meshes: bool, coarse_resolution: int | None, rng: random.Random
) -> tuple[np.ndarray, np.ndarray]:
    """Return `(surface, solid)`. In a batch that `has_meshes`, all solids get their resolution."""
    grid = sample.get_grid().numpy()
    solid_resolution = get_solid_resolution(coarse_resolution or len(grid))
    if sample.surface:
        mtime_ns = sample.surface.stat().st_mtime_ns
        return _read_cached_geometry(sample.surface, len(grid), solid_resolution, mtime_ns)
    grid = max_pool_grid(grid, min(solid_resolution, len(grid)))
    solid = max_pool_grid(grid, solid_resolution) if has_meshes else grid
    return sample_grid_surface(grid, rng.uniform(*_THINNING_RANGE)), solid


@functools.lru_cache(maxsize=256)  # 140 MB with solids of 64³
def _read_cached_geometry(
    path: Path, resolution: int, solid_resolution: int, _mtime_ns: int
) -> tuple[np.ndarray, np.ndarray]:
    geometry = read_render_geometry(path, resolution)
    return geometry.surface, max_pool_grid(geometry.solid, solid_resolution)
