"""The paper's architecture (Fig. 2, I-III, and appendix §2)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn

from ssp3d.errors import InputError
from ssp3d.models.backbone import Backbone
from ssp3d.models.base import Model
from ssp3d.models.blocks import PointwiseLinear, SeedDeconvolution, resize_grids
from ssp3d.models.settings import PriorSettings
from ssp3d.runtime.device import is_eager_cpu

_CPU_CHUNK_PIXELS = 8 * 224**2


@dataclass(frozen=True)
class PaperSettings(PriorSettings):
    """The paper's network."""

    def __post_init__(self) -> None:
        if len(self.decoder_widths) < 2:
            raise InputError(f"decoder_widths: got {self.decoder_widths}; expected at least two")
        # The decoder reshapes the features and the prior to a 2³ grid.
        if self.prior_dim % 8:
            raise InputError(f"prior_dim: got {self.prior_dim}; expected a multiple of 8")
        if not self.encoder_widths or self.encoder_widths[-1] % 8:
            raise InputError(
                f"encoder_widths: got {self.encoder_widths}; expected a last width that is a "
                "multiple of 8"
            )

    def build_network(
        self, resolution: int, category_count: int = 1, *, download_weights: bool = False
    ) -> Model:
        backbone = self.build_backbone(download_weights, map_count=1)
        encoder = ImageEncoder(backbone, self.encoder_widths)
        with torch.no_grad():
            width = encoder.eval()(torch.zeros(1, 3, self.image_size, self.image_size)).shape[1]
        prior = self.build_prior(width, resolution)
        decoder = VoxelDecoder(width + self.prior_width, self.decoder_widths, resolution)
        return self.finalize_network(PaperNetwork(encoder.train(), prior, decoder), backbone)

    def to_baseline(self) -> Self:
        return replace(self, prior="none")


class PaperNetwork(Model):
    """Images `(B, 3, H, W)` and categories `(B,)` to logits `(B, N, N, N)`.

    The decoder sees the encoder's features and, concatenated to them, any prior.
    """

    def __init__(self, encoder: nn.Module, prior: nn.Module | None, decoder: nn.Module) -> None:
        super().__init__()
        self.encoder, self.prior, self.decoder = encoder, prior, decoder

    def forward(self, images: Tensor, categories: Tensor | None = None) -> Tensor:
        features = self.encoder(images)  # Eq. 1
        if self.prior is not None:
            features = torch.cat([features, self.prior(features, categories)], dim=1)
        return self.decoder(features)


class ImageEncoder(nn.Module):
    """A backbone and 3×3 convolutions, all but the first pooled: images to `(B, features)`."""

    def __init__(self, backbone: Backbone, widths: Sequence[int]) -> None:
        super().__init__()
        self.backbone = backbone
        layers: list[nn.Module] = []
        for index, (in_channels, out_channels) in enumerate(
            pairwise([*backbone.channels, *widths])
        ):
            layers += [
                nn.Conv2d(in_channels, out_channels, 3, padding=1),
                nn.BatchNorm2d(out_channels),
            ]
            layers += [nn.MaxPool2d(2, ceil_mode=True)] if index else []
            layers.append(nn.ReLU(inplace=True))
        self.head = nn.Sequential(*layers)

    def forward(self, images: Tensor) -> Tensor:
        chunks: Sequence[Tensor] = [images]
        if is_eager_cpu(images) and not self.training:  # small activations share their memory
            chunks = images.split(max(1, _CPU_CHUNK_PIXELS // self.backbone.size**2))
        return torch.cat([self.head(self.backbone(chunk)[-1]).flatten(1) for chunk in chunks])


class VoxelDecoder(nn.Module):
    """Doubles `(B, features)`, seen as a 2³ grid, once per width, to logits `(B, N, N, N)`.

    For another resolution than the widths reach, the last but one is repeated or dropped.
    """

    def __init__(self, features: int, widths: Sequence[int], resolution: int) -> None:
        super().__init__()
        self.resolution = resolution
        doublings = max(2, math.ceil(math.log2(resolution)) - 1)
        widths = [*[*widths[:-1], *[widths[-2]] * doublings][: doublings - 1], widths[-1]]
        layers: list[nn.Module] = []
        for in_channels, out_channels in pairwise([features // 8, *widths]):
            layers.append(
                nn.ConvTranspose3d(in_channels, out_channels, 4, stride=2, padding=1, bias=False)
                if layers
                else SeedDeconvolution(in_channels, out_channels)
            )
            layers += [nn.BatchNorm3d(out_channels), nn.ReLU(inplace=True)]
        self.layers, self.last_activation = nn.Sequential(*layers[:-2]), nn.Sequential(*layers[-2:])
        self.occupancy = PointwiseLinear(widths[-1], 1, bias=False)  # the paper's 1³ convolution
        # It has no bias, so start with mostly empty grids and with room for confident logits.
        self.occupancy.weight.data = torch.linspace(-2, 1, widths[-1])[None]

    def forward(self, features: Tensor) -> Tensor:
        seed = features.unflatten(1, (-1, 2, 2, 2))  # (B, features / 8, 2, 2, 2)
        grid = self.layers(seed)  # (B, widths[-1], S, S, S), with S the next power of two
        # So few channels do not fill a CPU's vectors in the channels-last layout.
        logits = self.occupancy(self.last_activation(grid.contiguous()))  # (B, 1, S, S, S)
        return resize_grids(logits[:, 0], self.resolution)
