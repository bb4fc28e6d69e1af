"""The shape prior as a residual branch on any feature tensor."""

from collections.abc import Sequence

from torch import Tensor, nn

from ssp3d_layers.checks import require_positive, require_tensor
from ssp3d_layers.prototype_attention import PrototypeAttention
from ssp3d_layers.prototype_bank import PrototypeBank
from ssp3d_layers.voxel_encoder import PAPER_WIDTHS


class PrototypeAdapter(nn.Module):
    """Adds a shape prior to a feature tensor, and is initially the identity.

    The feature vector at each position attends over the prototypes, and a zero-initialized
    projection of the result is added to it. The parameter count does not depend on the number of
    positions: 2.7M at 1024 channels with the defaults.

    Args:
        channels: the size C of the features' channel axis.
        bank: the prototypes. They become part of this module's `state_dict`.
        channel_dim: the channel axis: -1 for vectors and tokens, 1 for `(B, C, H, W)` maps.
        embed_dim: the width of the prior, a multiple of `num_heads`.
        num_heads: the number of attention heads.
        encoder: a module from the bank's `(P, ...)` shapes to `(P, D)`. By default, a
            `VoxelEncoder`.
        encoder_widths: the widths of the default encoder.
        validate_args: raise on a category without prototypes, which synchronizes with the device.

    >>> import torch
    >>> adapter = PrototypeAdapter(6, PrototypeBank(torch.rand(4, 8, 8, 8)), channel_dim=1)
    >>> features = torch.randn(2, 6, 7, 7)
    >>> torch.equal(adapter(features), features)
    True
    """

    def __init__(
        self,
        channels: int,
        bank: PrototypeBank,
        channel_dim: int = -1,
        *,
        embed_dim: int = 256,
        num_heads: int = 2,
        encoder: nn.Module | None = None,
        encoder_widths: Sequence[int] = PAPER_WIDTHS,
        validate_args: bool = True,
    ) -> None:
        super().__init__()
        require_positive(channels=channels)
        if channel_dim == 0:
            raise ValueError("channel_dim is 0, the batch axis; expected another axis.")
        self.channels = channels
        self.channel_dim = channel_dim
        self.attention = PrototypeAttention(
            channels, bank, embed_dim, num_heads, encoder_widths, validate_args, encoder=encoder
        )
        self.projection = nn.Linear(embed_dim, channels)
        nn.init.zeros_(self.projection.weight)
        nn.init.zeros_(self.projection.bias)

    def forward(self, features: Tensor, categories: Tensor | Sequence[int] | None = None) -> Tensor:
        """Add the prior.

        Args:
            features: `(B, ...)`, with `channels` entries along `channel_dim`.
            categories: `(B,)` indices. With -1 or None, a sample attends over all prototypes.

        Returns:
            A tensor with the shape and dtype of `features`.
        """
        require_tensor(features, "features")
        if (
            abs(self.channel_dim) >= features.ndim
            or features.shape[self.channel_dim] != self.channels
        ):
            raise ValueError(
                f"features has shape {tuple(features.shape)}; expected (B, ...) with "
                f"channels={self.channels} along channel_dim={self.channel_dim}."
            )
        channels_last = features.movedim(self.channel_dim, -1)
        tokens = channels_last.unsqueeze(1).flatten(1, -2)  # (B, positions, C)
        residual = self.projection(self.attention(tokens, categories)).to(features.dtype)
        return features + residual.reshape(channels_last.shape).movedim(-1, self.channel_dim)
