"""The bank, the attention and the discriminator on shapes other than single-channel cubes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from ssp3d_layers import (
    PrototypeAttention,
    PrototypeBank,
    ShapeNaturalnessDiscriminator,
    VoxelEncoder,
)
from ssp3d_layers.voxel_encoder import GridConv

WIDTHS = (4, 4, 4, 4)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def make_encoder(in_features):
    layers = nn.Flatten(), nn.Linear(in_features, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Tanh()
    return nn.Sequential(*layers)


def test_grid_conv_matches_conv3d_with_anisotropic_kernel():
    convolution, grids = GridConv(3, (7, 5, 3), (3, 1, 2), (3, 2, 1)), torch.rand(2, 1, 9, 10, 11)
    expected = F.conv3d(grids, convolution.weight, convolution.bias, (3, 1, 2), (3, 2, 1))
    assert_close(convolution(grids), expected)


@pytest.mark.parametrize("size", [(32, 16, 24), (8, 70, 9), (32, 32, 32)])
@pytest.mark.parametrize("channels", [1, 2])
def test_encoder_and_discriminator_depend_on_last_channel_and_corners(size, channels):
    grids = torch.zeros(3, channels, *size)
    grids[1, -1, 0, 0, 0] = grids[2, -1, -3, -3, -3] = 1
    encoder = VoxelEncoder(size, (1, 1, 1, 1), channels)
    for parameter in encoder.parameters():
        nn.init.constant_(parameter, 0.1)
    empty, first, last = encoder(grids)
    assert empty.shape == (encoder.out_features,)
    assert (first > empty).any() and (last > empty).any()
    assert ShapeNaturalnessDiscriminator(size, WIDTHS, in_channels=channels)(grids).shape == (3,)


def test_fit_keeps_values_and_aspect_ratio_of_multi_channel_grids():
    grids = torch.rand(5, 2, 32, 16, 24)
    bank = PrototypeBank.fit(grids, per_category=2, steps=1, widths=WIDTHS, max_resolution=16)
    assert bank.resolution == (16, 8, 12)
    pooled = F.max_pool3d(grids, 2)
    assert all((pooled == shape).flatten(1).all(1).sum() == 1 for shape in bank.shapes)
    attention = PrototypeAttention(5, bank, 8, encoder_widths=WIDTHS)
    assert attention(torch.randn(3, 5)).shape == (3, 8)


def test_fit_accepts_sparse_grids():
    grids = (torch.rand(5, 8, 9, 10) > 0.8).float()
    dense, sparse = (
        PrototypeBank.fit(x, steps=1, widths=WIDTHS) for x in (grids, grids.to_sparse())
    )
    assert_close(sparse.state_dict(), dense.state_dict())
    assert torch.equal(PrototypeBank(grids.to_sparse()).voxels, grids)


@pytest.mark.parametrize("shape", [(7,), (10, 3), (4, 4, 4), (1, 4, 4, 4)])
def test_fit_with_features_selects_medoids_and_reloads(shape):
    shapes, features = torch.randn(6, *shape), torch.tensor([[0.0], [1], [2], [20], [21], [22]])
    bank = PrototypeBank.fit(shapes, per_category=2, features=features)
    assert torch.equal(bank.shapes, shapes[[1, 4]])
    saved, loaded = (
        PrototypeAttention(5, source, 8, encoder=make_encoder(shapes[0].numel())).eval()
        for source in (bank, PrototypeBank(torch.zeros(1, *shape)))
    )
    loaded.load_state_dict(saved.state_dict())
    queries = torch.randn(3, 5)
    assert torch.equal(loaded(queries), saved(queries))


def test_attention_builds_and_freezes_custom_encoder_in_eval_mode():
    bank, encoder = PrototypeBank(torch.randn(3, 7), [0, 1, 1]), make_encoder(7)
    encoder[1].eval()
    state, queries = copy.deepcopy(encoder.state_dict()), torch.randn(2, 5)
    attention = PrototypeAttention(5, bank, 8, encoder=encoder)
    with attention.frozen():
        frozen = attention(queries, [0, 1])
    assert_close(encoder.state_dict(), state)
    assert [layer.training for layer in encoder] == [True, False, True, True, True]
    assert_close(frozen, attention.eval()(queries, [0, 1]))


def test_batch_norm_sees_all_prototypes_whatever_the_batch():
    encoder, queries = make_encoder(7), torch.randn(2, 5)
    encoder[3].p = 0
    bank = PrototypeBank(torch.randn(3, 7), [0, 1, 1])
    attention = PrototypeAttention(5, bank, 8, encoder=encoder)
    assert_close(attention(queries[:1], [0]), attention(queries, [0, 1])[:1])


def test_only_discriminator_loss_updates_batch_norm():
    discriminator = ShapeNaturalnessDiscriminator(encoder=make_encoder(7))
    real, fake = torch.randn(4, 7) + 3, torch.randn(4, 7, requires_grad=True)
    with torch.inference_mode():  # materializes the lazy head
        scores = discriminator.score(fake)
    assert torch.equal(discriminator.score(fake), scores)
    assert discriminator.rank(fake).argsort().equal(scores.argsort())
    reference = copy.deepcopy(discriminator).eval()
    generator_loss = discriminator.generator_loss(fake)
    batch_norm = discriminator.encoder[2]
    assert batch_norm.num_batches_tracked == 0 and batch_norm.training
    (generator_loss + discriminator.discriminator_loss(real, fake)).backward()
    assert batch_norm.num_batches_tracked == 1
    expected = torch.autograd.grad(-reference(fake).sigmoid().log().mean(), fake)[0]
    assert_close(fake.grad, expected)
    assert all(weight.grad is not None for weight in discriminator.parameters())


def test_lazy_discriminator_loads_saved_state():
    saved, loaded = (ShapeNaturalnessDiscriminator(encoder=make_encoder(7)) for _ in range(2))
    shapes = torch.randn(4, 7)
    saved.generator_loss(shapes)
    loaded.load_state_dict(saved.state_dict())
    assert torch.equal(loaded.score(shapes), saved.score(shapes))


@pytest.mark.parametrize("shape", [(4, 10, 3), (4, 8, 8, 8)])
def test_non_occupancy_shapes_need_features_and_encoder(shape):
    shapes = torch.randn(shape)
    with pytest.raises(ValueError, match="features="):
        PrototypeBank.fit(shapes)
    with pytest.raises(ValueError, match=r"features has shape \(3, 2\)"):
        PrototypeBank.fit(shapes, features=torch.ones(3, 2))
    with pytest.raises(ValueError, match="encoder="):
        PrototypeAttention(5, PrototypeBank(shapes))
    with pytest.raises(ValueError, match="encoder maps"):
        PrototypeAttention(5, PrototypeBank(shapes), encoder=nn.Flatten(0))
    with pytest.raises(ValueError, match="voxels contains NaN"):
        PrototypeBank(shapes * torch.nan)


def test_optimizer_created_before_first_call_trains_lazy_head():
    discriminator = ShapeNaturalnessDiscriminator(encoder=make_encoder(7))
    optimizer = torch.optim.SGD(discriminator.parameters(), lr=1)
    discriminator.discriminator_loss(*torch.randn(2, 4, 7)).backward()
    weight = discriminator.head[0].weight
    expected = weight.detach() - weight.grad
    optimizer.step()
    assert weight.grad.any() and torch.equal(weight, expected)


def test_discriminator_rejects_features_of_other_width():
    discriminator = ShapeNaturalnessDiscriminator(encoder=nn.Linear(3, 8))  # it does not pool
    with pytest.raises(ValueError, match=r"40 features .* encoder_dim=8"):
        discriminator(torch.randn(2, 5, 3))


def test_rank_of_shape_with_nan_is_nan():
    discriminator = ShapeNaturalnessDiscriminator(encoder=nn.Flatten())
    ranks = discriminator.rank(torch.tensor([[1], [torch.nan], [2]]))
    assert ranks.isnan().tolist() == [False, True, False]
