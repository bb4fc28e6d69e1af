from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from ssp3d_layers import PrototypeBank
from ssp3d_layers.autoencoder import train_autoencoder
from ssp3d_layers.clustering import select_nearest_rows

WIDTHS = (8, 8, 8, 8)
fit_bank = partial(PrototypeBank.fit, steps=2, batch_size=2, widths=WIDTHS)


def make_random_grids(count, resolution=8):
    return (
        torch.rand(
            count, resolution, resolution, resolution, generator=torch.Generator().manual_seed(0)
        )
        > 0.5
    )


def make_slabs(per_axis):
    """Return three clusters: half grids along x, y or z, each copy missing a different voxel."""
    grids = torch.zeros(3, per_axis, 8, 8, 8, dtype=torch.bool)
    grids[0, :, :4] = grids[1, :, :, :4] = grids[2, :, :, :, :4] = True
    for copy in range(per_axis):
        grids[:, copy, 0, 0, copy] = False
    return grids.flatten(0, 1)


def find_source_indices(bank, shapes):
    return [int((shapes == prototype).flatten(1).all(1).nonzero()[0]) for prototype in bank.voxels]


def test_fit_selects_one_prototype_per_cluster():
    shapes = make_slabs(4)
    assert [index // 4 for index in find_source_indices(fit_bank(shapes), shapes)] == [0, 1, 2]


def test_fit_handles_small_duplicated_and_missing_categories():
    shapes = make_random_grids(8)[[0, 1, 2, 3, 4, 5, 6, 6, 6, 7]]
    categories = torch.tensor([0, 0, 0, 0, 0, 2, 3, 3, 3, 3])
    bank = fit_bank(shapes[:, None].float(), categories, num_categories=5)
    assert bank.counts.tolist() == [3, 0, 1, 2, 0]
    assert torch.equal(categories[find_source_indices(bank, shapes)], bank.categories)
    assert len(set(find_source_indices(bank, shapes))) == len(bank)


def test_clustering_weights_duplicates_and_selects_distinct_rows():
    line = torch.tensor([[0.0], [1.0], [2.0]])
    assert select_nearest_rows(line, torch.tensor([1, 1, 1]), 1, seed=0) == [1]
    assert select_nearest_rows(line, torch.tensor([1, 1, 20]), 1, seed=0) == [2]
    assert len(set(select_nearest_rows(torch.zeros(5, 2), torch.ones(5), 3, seed=0))) == 3


def test_fit_depends_only_on_seed_and_preserves_rng_state():
    shapes = make_random_grids(20)
    state = torch.get_rng_state()
    bank = fit_bank(shapes, seed=1)
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert torch.equal(fit_bank(shapes.clone(), seed=1).voxels, bank.voxels)
    assert not torch.equal(fit_bank(shapes, seed=2).voxels, bank.voxels)


def test_autoencoder_training_reduces_loss():
    shapes = make_slabs(1)
    train = partial(train_autoencoder, shapes, batch_size=3, widths=WIDTHS, seed=0)
    before, after = (
        F.binary_cross_entropy_with_logits(
            train(steps=steps, device=shapes.device).train()(shapes), shapes.float()
        )
        for steps in (0, 15)
    )
    assert after < 0.95 * before


def test_fit_downsamples_large_grids_and_preserves_thin_parts():
    shapes = torch.zeros(2, 128, 128, 128, dtype=torch.bool)
    shapes[:, 5, :, 127] = True
    expected = torch.zeros(1, 32, 32, 32)
    expected[:, 1, :, 31] = 1
    assert torch.equal(fit_bank(shapes).voxels, expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_fit_on_cuda():
    state = torch.cuda.get_rng_state()
    bank = fit_bank(make_slabs(4).cuda())
    assert bank.voxels.is_cuda and bank.categories.is_cuda and len(bank) == 3
    assert torch.equal(torch.cuda.get_rng_state(), state)


@pytest.mark.parametrize("assign", [False, True])
def test_nested_bank_loads_other_prototype_count(assign):
    saved = nn.Sequential(PrototypeBank(make_random_grids(3), [0, 4, 4], num_categories=7))
    parent = nn.Sequential(PrototypeBank(make_random_grids(1)))
    parent.load_state_dict(saved.state_dict(), assign=assign)
    assert (len(parent[0]), parent[0].num_categories) == (3, 7)
    assert_close(parent.state_dict(), saved.state_dict())


def test_load_rejects_other_resolution():
    bank = PrototypeBank(make_random_grids(1))
    with pytest.raises(RuntimeError, match="size mismatch for voxels"):
        bank.load_state_dict(PrototypeBank(make_random_grids(2, resolution=16)).state_dict())
    assert len(bank) == len(bank.categories) == 1


@pytest.mark.parametrize("build", [PrototypeBank, fit_bank])
def test_bank_rejects_invalid_input(build):
    with pytest.raises(ValueError, match=r"\(0, 8, 8, 8\)"):
        build(make_random_grids(0))
    with pytest.raises(ValueError, match="from 0 to 255"):
        build(make_random_grids(2).byte() * 255)
    with pytest.raises(ValueError, match="-1; expected indices from 0"):
        build(make_random_grids(2), [0, -1])
    with pytest.raises(ValueError, match="5; expected 0 to 2"):
        build(make_random_grids(2), [0, 5], num_categories=3)
