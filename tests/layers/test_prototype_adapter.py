import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ssp3d_layers import PrototypeAdapter, PrototypeBank


def make_adapter(channel_dim):
    torch.manual_seed(0)
    bank = PrototypeBank(torch.rand(4, 8, 8, 8), [0, 0, 1, 1])
    return PrototypeAdapter(6, bank, channel_dim, embed_dim=8, encoder_widths=(4, 4, 4, 4))


@pytest.mark.parametrize(
    ("shape", "channel_dim"),
    [((2, 6), -1), ((2, 5, 6), -1), ((2, 6, 3, 4), 1), ((2, 6, 2, 3, 2), 1), ((2, 3, 6, 2, 2), -3)],
)
def test_adapter_starts_as_identity_and_adds_prior_per_position(shape, channel_dim):
    adapter, features = make_adapter(channel_dim), torch.randn(shape)
    assert torch.equal(adapter(features, [1, 0]), features)
    for parameter in adapter.parameters():
        nn.init.normal_(parameter, std=0.3)
    output = adapter(features, [1, 0])
    assert output.is_contiguous()
    inputs, outputs = (x.movedim(channel_dim, -1).reshape(2, -1, 6) for x in (features, output))
    for vectors, actual in zip(inputs.unbind(1), outputs.unbind(1), strict=True):
        assert_close(actual, vectors + adapter.projection(adapter.attention(vectors, [1, 0])))
    assert adapter(features[:0]).shape == (0, *shape[1:])


def test_default_adapter_has_under_four_million_parameters():
    bank = PrototypeBank(torch.ones(1, 32, 32, 32))
    with torch.device("meta"):
        adapter = PrototypeAdapter(1024, bank)
    assert sum(parameter.numel() for parameter in adapter.parameters()) < 4_000_000


@pytest.mark.parametrize("channel_dim", [0, -1, -3, 3])
def test_adapter_rejects_wrong_channel_dim(channel_dim):
    with pytest.raises(ValueError, match="channel_dim"):
        make_adapter(channel_dim)(torch.randn(6, 6, 5))
