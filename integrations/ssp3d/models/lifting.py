"""The lifting architecture: predict the camera, then lift pixel features into the grid.

A decoder that sees only a global vector has to memorize shapes. One that gets each voxel's pixel
features can reproduce silhouettes that no labelled shape had.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from einops import rearrange
from torch import Tensor, nn

from ssp3d.config.registry import ModelCapabilities
from ssp3d.images.preprocessing import get_mask_channel
from ssp3d.models.backbone import Backbone
from ssp3d.models.base import Model, ModelOutput, Truth, compute_camera_losses
from ssp3d.models.blocks import (
    PointwiseLinear,
    build_global_head,
    build_norm_activation,
    build_upsampling_block,
    concat_mirrored,
    merge_feature_maps,
    resize_grids,
)
from ssp3d.models.settings import PriorSettings
from ssp3d_layers import CameraHead, lift_features

_CELL_RESOLUTION = 16  # the 3D convolutions stop here; each cell then writes a block of voxels
_MAX_AZIMUTH_ERROR = 0.3  # radians
_EMPTY_LOGIT = -2.0  # most voxels are empty, so start there


@dataclass(frozen=True)
class LiftingSettings(PriorSettings):
    """The lifting network."""

    uses_masks = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_three_widths()

    def build_network(
        self, resolution: int, category_count: int = 1, *, download_weights: bool = False
    ) -> Model:
        backbone = self.build_backbone(download_weights, map_count=3, in_channels=4)
        prior = self.build_prior(self.encoder_widths[-1], resolution)
        width = self.encoder_widths[-1] + self.prior_width
        decoder = LiftingDecoder(width, self.decoder_widths, resolution)
        encoder = LiftingEncoder(backbone, self.encoder_widths, decoder.pixel_features)
        return self.finalize_network(LiftingNetwork(encoder, prior, decoder, width), backbone)

    def get_capabilities(self) -> ModelCapabilities:
        return replace(super().get_capabilities(), predicts_cameras=True)


class LiftingEncoder(nn.Module):
    """Images to a global vector `(B, C)` and a map of pixel features."""

    def __init__(self, backbone: Backbone, widths: Sequence[int], pixel_features: int) -> None:
        super().__init__()
        pixels, pooled, features = widths
        self.backbone = backbone
        self.summary = build_global_head(backbone.channels[-1], pooled, features)
        self.laterals = nn.ModuleList(
            nn.Conv2d(c, pixels, 1, bias=False) for c in backbone.channels
        )
        self.pixels = nn.Sequential(
            nn.BatchNorm2d(pixels),
            nn.ReLU(inplace=True),
            nn.Conv2d(pixels, pixel_features, 3, 1, 1),
        )

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        maps = self.backbone(images)
        features = self.summary(maps[-1])
        return features, self.pixels(merge_feature_maps(self.laterals, maps)).contiguous()


class LiftingDecoder(nn.Module):
    """Grows the global vector into a grid, adding lifted pixel features at 8³ and 16³."""

    mirror_axis: Tensor

    def __init__(self, features: int, widths: Sequence[int], resolution: int) -> None:
        super().__init__()
        coarse, middle, fine = widths
        self.resolution, self.block = resolution, min(4, math.ceil(resolution / _CELL_RESOLUTION))
        self.pixel_features = half = fine // 2
        self.register_buffer("mirror_axis", torch.tensor(2))
        self.lifted_projection = PointwiseLinear(half + half // 2 + 2**3, half)
        self.mirror_fusion = PointwiseLinear(2 * half, fine, bias=False)
        self.lifted_downsample = nn.Conv3d(fine, middle, 2, stride=2, bias=False)
        self.seed = nn.Linear(features, coarse * 4**3)
        self.to_8 = nn.Sequential(
            *build_norm_activation(coarse), build_upsampling_block(coarse, middle)
        )
        self.to_16 = nn.Sequential(
            *build_norm_activation(middle),
            nn.Conv3d(middle, middle, 3, padding=1, bias=False),
            *build_norm_activation(middle),
            build_upsampling_block(middle, fine),
        )
        self.blocks = nn.Sequential(
            *build_norm_activation(fine), nn.Conv3d(fine, self.block**3, 3, padding=1)
        )

    def forward(self, features: Tensor, pixels: Tensor, masks: Tensor, cameras: Tensor) -> Tensor:
        lifted = self._lift_features(pixels, masks, cameras)  # (B, C, 16, 16, 16)
        lifted = lifted.contiguous(memory_format=torch.channels_last_3d)
        grid = rearrange(self.seed(features), "b (x y z c) -> b c x y z", x=4, y=4, z=4)
        grid = self.to_16(self.to_8(grid) + self.lifted_downsample(lifted)) + lifted
        size = self.block
        logits = rearrange(
            self.blocks(grid), "b (i j k) x y z -> b (x i) (y j) (z k)", i=size, j=size
        )
        return resize_grids(logits.float() + _EMPTY_LOGIT, self.resolution)

    def _lift_features(self, pixels: Tensor, masks: Tensor, cameras: Tensor) -> Tensor:
        """Return each cell's features mixed with its mirror cell's, a second view if symmetric."""
        lifted, nearness = lift_features(pixels, cameras, _CELL_RESOLUTION)
        inside, _ = lift_features(masks, cameras, _CELL_RESOLUTION, block=2)
        # Features times nearness let a pixel say at which depth its surface lies.
        by_depth = lifted[:, : self.pixel_features // 2] * (2 * nearness)
        evidence = torch.cat([x.to(pixels.dtype) for x in (lifted, by_depth, 2 * inside - 1)], 1)
        return self.mirror_fusion(
            concat_mirrored(self.lifted_projection(evidence).relu(), self.mirror_axis)
        )


class LiftingNetwork(Model):
    """Images with their mask `(B, 4, H, W)` and categories `(B,)` to logits `(B, N, N, N)`."""

    def __init__(
        self,
        encoder: LiftingEncoder,
        prior: nn.Module | None,
        decoder: LiftingDecoder,
        features: int,
    ) -> None:
        super().__init__()
        self.encoder, self.prior, self.decoder = encoder, prior, decoder
        self.camera_head = CameraHead(features, roll=False)

    def prepare_training(self, mirror_axes: tuple[int, ...], has_synthetic_samples: bool) -> None:
        self.decoder.mirror_axis.fill_(mirror_axes[-1])

    def forward(self, images: Tensor, categories: Tensor | None = None) -> Tensor:
        return self.estimate(images, categories).logits

    def estimate(
        self, images: Tensor, categories: Tensor | None, truth: Truth | None = None
    ) -> ModelOutput:
        """Lift with the true camera wherever the predicted azimuth is far off.

        So the decoder learns to rely on the lifted features, and still trains on small errors.
        """
        features, pixels = self.encoder(images)
        if self.prior is not None:
            features = torch.cat([features, self.prior(features, categories)], dim=1)
        cameras, azimuth_logits = self.camera_head(features)
        lifting_cameras = cameras.detach().clone()
        if truth is not None and truth.cameras is not None:
            true, predicted = truth.cameras[:, :6], lifting_cameras[: len(truth.cameras)]
            is_close = (predicted[:, :1] - true[:, :1]).cos() > math.cos(_MAX_AZIMUTH_ERROR)
            predicted[:] = torch.where(is_close, predicted, true)
        decoded = slice(None if truth is None else truth.decoded)
        logits = self.decoder(
            *(x[decoded] for x in (features, pixels, get_mask_channel(images), lifting_cameras))
        )
        output = ModelOutput(logits, cameras, azimuth_logits)
        return output._replace(losses=compute_camera_losses(output, truth))
