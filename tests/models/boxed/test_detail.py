"""Resolutions above 32³: query points in the training batches, and the decoder decoder."""

import random

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional as F

import ssp3d
from ssp3d.config.settings import SynthesisSettings
from ssp3d.data.batches import BatchComposition, TrainingBatches
from ssp3d.data.render_geometry import load_render_geometry
from ssp3d.data.samples import Sample
from ssp3d.data.user_datasets import read_datasets
from ssp3d.geometry.grids import max_pool_grid
from ssp3d.geometry.surfaces import sample_query_points
from ssp3d.methods.batch_transform import BatchTransform
from ssp3d.models.boxed.detail import DetailDecoder
from ssp3d.runtime.rng import RandomGenerator
from ssp3d.synthesis.augmentation import RandomCrop
from ssp3d_layers import soft_iou

S = np.s_
IMAGE = torch.ones(4, 32, 32).triu()


def build_grid(*parts, resolution=128):
    solid = np.zeros((128, 128, 128), bool)
    for part in parts:
        solid[part] = True
    return max_pool_grid(solid, resolution)


TOP, LEGS = S[:, 89:96, 33:95], [S[x : x + 3, 32:89, z : z + 3] for x in (1, 124) for z in (33, 92)]
TABLE, PEDESTAL = build_grid(TOP, *LEGS), build_grid(TOP, S[58:70, 32:89, 58:70])


@pytest.mark.parametrize(
    ("resolution", "target_resolution"),
    [(128, 32), (64, 64), (96, 32), (48, 32), (40, 64), (16, 32)],
)
def test_max_pool_grid_matches_adaptive_max_pool(resolution, target_resolution):
    sparse = np.random.default_rng(0).random((resolution,) * 3) < 0.01
    expected = F.adaptive_max_pool3d(torch.from_numpy(sparse)[None].float(), target_resolution)[0]
    assert np.array_equal(max_pool_grid(sparse.T.copy().T, target_resolution), expected)


def test_query_points_have_voxel_occupancy_and_lie_near_shape():
    query_points = sample_query_points(TABLE, np.random.default_rng(0))
    assert (
        np.array_equal(query_points[3], TABLE[tuple(query_points[:3] // 2)])
        and 0.2 < query_points[3].mean() < 0.8
    )
    neighborhood = ndimage.binary_dilation(max_pool_grid(TABLE, 32), np.ones((3, 3, 3)))
    assert neighborhood[tuple(query_points[:3] // 8)].all()
    assert not sample_query_points(build_grid(), np.random.default_rng(0))[3].any()


def test_query_points_follow_part_mixing():
    samples = [Sample(0, (), torch.from_numpy(voxels)) for voxels in (TABLE, PEDESTAL)]
    _, solids, query_points = load_render_geometry(samples, 1.0, random.Random(0), 32)
    assert solids.shape[1] == 64
    for solid, points, leg_count in zip(solids.numpy(), query_points.numpy(), (1, 4), strict=True):
        occupied = points[:3, points[3] == 1] // 4
        assert ndimage.label(solid[:, 25])[1] == leg_count and (occupied[1] < 40).any()
        assert ndimage.binary_dilation(solid, np.ones((3, 3, 3)))[tuple(occupied)].all()


def test_query_points_follow_mirroring_and_deformation():
    corner = build_grid(S[:, 32:48, 32:96], S[:32, 32:96, 32:48])
    data = read_datasets([(IMAGE, corner)] * 2, (), (), (), None)
    preprocessing = ssp3d.Preprocessing(32, ssp3d.Framing(32, "object"), mask_channel=True)
    batch = TrainingBatches(
        data, preprocessing, 1, BatchComposition(16, 8, coarse_resolution=32), (0, "")
    )[0]
    assert batch.voxels.shape == (16, 32, 32, 32)
    transform = BatchTransform(
        preprocessing, RandomCrop(0, 0), (2, 2), SynthesisSettings(stretch=0.3)
    )
    truth = transform.build_labelled_batch(batch, RandomGenerator(0)).truth
    for coarse, query_points in zip(truth.grids, truth.probes, strict=True):
        occupancy = coarse[tuple(((query_points[:3] + 1) * 16).long().clamp(0, 31))]
        assert occupancy[query_points[3] == 1].mean() > 0.93  # boundary points may round outwards
    assert len(truth.grids[8:].unique(dim=0)) == 2


def test_detail_decoder_learns_subvoxel_thickness():
    """Two slabs have the same coarse voxels, and differ only in their input features."""
    torch.manual_seed(0)
    slabs = [
        build_grid(S[:, :, :4], S[:, :, 124:], S[:, 64 - half_thickness : 64 + half_thickness])
        for half_thickness in (1, 4)
    ]
    coarse = torch.from_numpy(np.stack([max_pool_grid(slab, 32) for slab in slabs])).float()
    assert torch.equal(*coarse)
    probabilities = 0.02 + 0.96 * coarse
    decoder_features = torch.eye(2)[..., None].expand(-1, -1, 16**3)
    decoder, rng = DetailDecoder(2), np.random.default_rng(0)
    optimizer = torch.optim.Adam(decoder.parameters(), 0.02)
    for _ in range(120):
        query_points = torch.from_numpy(
            np.stack([sample_query_points(s, rng) for s in slabs])
        ).float()
        query_points[:, :3] = (query_points[:, :3] + 0.5) / 128 - 1
        optimizer.zero_grad()
        point_features = decoder.compute_point_features(decoder_features)
        decoder.compute_loss(probabilities.logit(), point_features, query_points).backward()
        optimizer.step()
    with torch.no_grad():
        point_features, extents = decoder.compute_point_features(decoder_features), torch.ones(2, 3)
        inputs = probabilities, probabilities, point_features, extents
        refined = decoder.decode_high_resolution(*inputs, 128) > 0.3
    thin, thick = refined[:, 64, :, 64].sum(1)
    assert 0 < thin <= 4 and 6 <= thick <= 10
    assert soft_iou(refined, torch.from_numpy(np.stack(slabs))).min() > 0.7


@pytest.mark.parametrize("method", ["silhouettes", "ssp3d"])
def test_high_resolution_model_predicts_connected_shapes_that_match_coarse_ones(
    dataset_64, make_tiny_settings, tmp_path, method
):
    ssp3d.train(
        make_tiny_settings(method=method, warmup_steps=20, eval_limit=1), dataset_64, tmp_path
    )
    model = ssp3d.load(tmp_path, device="cpu")
    files = sorted(dataset_64.glob("images/chair/000/0[01].png"))
    single_view, multi_view = model.predict(files[0])[0], model.reconstruct(files).probabilities
    assert single_view.shape == multi_view.shape == (64, 64, 64) and not torch.equal(
        single_view, multi_view
    )
    assert all(
        ndimage.label(shape > 0.3)[1] <= 1 and shape.max() <= 1
        for shape in (single_view, multi_view)
    )
    network = model.copy_network()
    images = model.config.preprocessing(model.frame(files[0])[None])
    refined = F.max_pool3d(network(images).sigmoid(), 2) > 0.3
    coarse = network.estimate(images, torch.tensor([-1])).logits.sigmoid() > 0.3
    assert soft_iou(refined, coarse) > 0.6
