import random

import numpy as np
import torch
from scipy import ndimage

from ssp3d.data.render_geometry import load_render_geometry
from ssp3d.data.samples import Sample
from ssp3d.geometry.surfaces import RenderGeometry, sample_grid_surface
from ssp3d.synthesis.part_mixing import mix_parts


def build_geometry(*parts):
    solid = np.zeros((64, 64, 64), bool)
    for part in parts:
        solid[part] = True
    return RenderGeometry(sample_grid_surface(solid, 0.5), solid)


S = np.s_
TOP = S[0:64, 44:48, 16:48]
TABLE = build_geometry(TOP, *(S[x : x + 2, 16:44, z : z + 2] for x in (0, 62) for z in (16, 46)))
PEDESTAL = build_geometry(S[16:48, 40:44, 16:48], S[30:34, 20:40, 30:34])


def test_base_is_resized_to_upper_shape():
    expected = build_geometry(TOP, S[28:36, 16:44, 30:34])
    assert np.array_equal(mix_parts(TABLE, PEDESTAL).solid, expected.solid)


def test_thin_legs_survive_downscaling_and_surface_matches_solid():
    surface, solid, _ = mix_parts(PEDESTAL, TABLE)
    assert ndimage.label(solid)[1] == 1 and ndimage.label(solid[:, 25])[1] == 4
    surface_voxels = np.zeros_like(solid)
    surface_voxels[tuple(surface[:3] // 4)] = True
    assert (surface_voxels <= solid).all() and (solid[:, 25] <= surface_voxels[:, 25]).all()


def test_missing_or_detached_base_returns_upper_shape():
    block, empty = build_geometry(S[8:56, 0:64, 20:44]), build_geometry()
    frame = build_geometry(S[0:64, 44:48, 16:24], S[0:64, 44:48, 40:48], S[0:2, 16:48, 16:48])
    notched = build_geometry(S[0:64, 44:48, 16:32], S[0:32, 44:48, 16:48], S[8:12, 16:44, 20:24])
    pairs = (TABLE, block), (block, TABLE), (empty, TABLE), (frame, PEDESTAL), (notched, TABLE)
    for upper, lower in pairs:
        assert mix_parts(upper, lower) is upper


def test_parts_are_mixed_only_within_category():
    grids = [torch.from_numpy(geometry.solid) for geometry in (TABLE, PEDESTAL, PEDESTAL)]
    samples = [Sample(category, (), grid) for category, grid in zip((0, 0, 1), grids, strict=True)]
    _, solids, _ = load_render_geometry(samples, 1.0, random.Random(0))
    assert [ndimage.label(solid[:, 25])[1] for solid in solids.numpy()] == [1, 4, 1]
