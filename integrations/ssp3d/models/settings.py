"""The settings that the architectures share: a timm backbone, and a prototype prior."""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from annotated_types import Interval
from torch import nn

from ssp3d.config.registry import ModelCapabilities, NetworkSettings, Width
from ssp3d.errors import InputError
from ssp3d.images.crop import Framing
from ssp3d.images.preprocessing import Preprocessing
from ssp3d.models.backbone import Backbone
from ssp3d.models.base import Model
from ssp3d.models.priors import (
    AveragedPrior,
    LSTMPrior,
    UnfittedPrototypeBank,
    validate_encoder_resolution,
)
from ssp3d_layers import PrototypeAttention

ImageSize = Annotated[int, Interval(ge=16, le=1024)]
LayerWidths = tuple[Annotated[int, Interval(ge=2, le=2**14)], ...]

_MASKED_BACKGROUND = 115  # mid gray


@dataclass(frozen=True)
class BackboneSettings(NetworkSettings):
    """The network that `train` builds."""

    backbone: str = "resnet50.tv_in1k"
    """Any timm model, CNN or transformer."""
    pretrained: bool = True
    """Download the backbone's pretrained weights."""
    image_size: ImageSize = 224
    """The network's input height and width, in pixels."""
    crop_size: ImageSize | None = None
    """Images are cropped at this size, then scaled up. By default, at image_size."""
    stride: Width = 8
    """The backbone ends at its last stage with at most this stride."""
    encoder_widths: LayerWidths = (512, 256, 256)
    """paper: the convolutions after the backbone. Others: pixel, pooled, global features."""
    decoder_widths: LayerWidths = (512, 128, 32, 8)
    """Channels at 4³, 8³ and so on. boxed and lifting take three."""

    def build_backbone(
        self, download_weights: bool, map_count: int, in_channels: int = 3
    ) -> Backbone:
        """Build a backbone that returns its last `map_count` feature maps."""
        return Backbone(
            self.backbone,
            pretrained=self.pretrained and download_weights,
            image_size=self.image_size,
            stride=self.stride,
            count=map_count,
            in_channels=in_channels,
        )

    def finalize_network(self, network: Model, backbone: Backbone) -> Model:
        """Make its convolutions channels-last, and attach the backbone's preprocessing."""
        for module in network.modules():
            if isinstance(module, nn.Conv2d | nn.Conv3d | nn.ConvTranspose3d):
                layout = torch.channels_last if module.weight.ndim == 4 else torch.channels_last_3d
                module.weight.data = module.weight.data.contiguous(memory_format=layout)
        size, statistics = self.image_size, (backbone.mean, backbone.std)
        crop_size = min(size, self.crop_size or size)
        network.preprocessing = (
            Preprocessing(size, Framing(crop_size, "object"), *statistics, _MASKED_BACKGROUND, True)
            if self.uses_masks
            else Preprocessing(size, Framing(crop_size, "centre"), *statistics)
        )
        return network

    def require_three_widths(self) -> None:
        for name in "encoder_widths", "decoder_widths":
            if len(widths := getattr(self, name)) != 3:
                raise InputError(f"{name}: got {widths}; {self.architecture} takes three widths")


@dataclass(frozen=True)
class PriorSettings(BackboneSettings):
    """The network that `train` builds."""

    prior: Literal["attention", "average", "lstm", "none"] = "attention"
    """How a category's prototypes are combined into its shape prior."""
    prior_dim: Width = 2048
    """The prior's number of features."""
    prototype_resolution: Annotated[int, Interval(ge=8, le=128)] = 32
    """Finer prototypes are pooled to this resolution."""

    def __post_init__(self) -> None:
        if self.prior_dim % 2:
            raise InputError(f"prior_dim: got {self.prior_dim}; expected an even number")

    @property
    def prior_width(self) -> int:
        return 0 if self.prior == "none" else self.prior_dim

    def build_prior(self, query_dim: int, resolution: int) -> nn.Module | None:
        """Build the module from features `(B, query_dim)` to a prior `(B, prior_width)`."""
        if self.prior == "none":
            return None
        validate_encoder_resolution(resolution)
        bank = UnfittedPrototypeBank(resolution, self.prototype_resolution)
        if self.prior == "average":
            return AveragedPrior(bank, self.prior_dim, self.voxel_widths)
        if self.prior == "lstm":
            return LSTMPrior(bank, self.prior_dim, self.voxel_widths, self.prototypes)
        return PrototypeAttention(
            query_dim, bank, self.prior_dim, 2, self.voxel_widths, validate_args=False
        )

    def get_capabilities(self) -> ModelCapabilities:
        has_prior = self.prior != "none"
        return ModelCapabilities(has_prior, needs_prototypes=has_prior, uses_categories=has_prior)

    def find_unused_fields(self) -> dict[str, str]:
        names = ("prior_dim", "prototype_resolution") if self.prior == "none" else ()
        return dict.fromkeys(names, "the network has no prior")
