"""Building blocks that the architectures share, some of them standard layers optimized for CPUs."""

from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# For each of the four kernel taps along an axis, the input cells whose output is not cropped.
_INPUT_SLICES_BY_TAP = slice(1, 2), slice(0, 2), slice(0, 2), slice(0, 1)


class SeedDeconvolution(nn.ConvTranspose3d):
    """A `ConvTranspose3d` from 2³ to 4³, computed as matrix products.

    It holds most of a decoder's weights, and convolution kernels are slow on so small a grid. Taps
    that the padding would crop along x or y are skipped.
    """

    scatter_matrix: Tensor

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 4, stride=2, padding=1, bias=False)
        input_index, tap = torch.arange(2)[:, None], torch.arange(4)
        scatter_1d = (torch.arange(4).view(4, 1, 1) == 2 * input_index + tap - 1).float()
        scatter_3d = torch.einsum("xia,yjb,zkc->abxyzijkc", *[scatter_1d] * 3).flatten(0, 1)
        taps = zip(scatter_3d, product(_INPUT_SLICES_BY_TAP, repeat=2), strict=True)
        columns = [matrix[..., x, y, :, :].reshape(4**3, -1) for matrix, (x, y) in taps]
        self.register_buffer("scatter_matrix", torch.cat(columns, dim=1), persistent=False)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        grid, batch_size = input.movedim(1, -1), input.shape[0]
        # For each of the 4 × 4 taps along x and y, a matrix (in, taps along z × out).
        weights = self.weight.to(input.dtype).movedim(1, -1).flatten(1, 2).flatten(2).unbind(1)
        products = [
            F.linear(grid[:, x, y].contiguous(), weight.T).view(batch_size, -1, self.out_channels)
            for weight, (x, y) in zip(weights, product(_INPUT_SLICES_BY_TAP, repeat=2), strict=True)
        ]
        output = self.scatter_matrix @ torch.cat(products, dim=1)  # (B, 4³, out)
        return output.unflatten(1, (4, 4, 4)).permute(0, 4, 1, 2, 3)


class PointwiseLinear(nn.Linear):
    """A linear layer over the channels of `(B, C, ...)`.

    With few channels, CPU kernels vectorize well only if the spatial dimensions are innermost.
    """

    def forward(self, input: Tensor) -> Tensor:
        weight, flattened = self.weight.expand(input.shape[0], -1, -1), input.flatten(2)
        output = (
            weight @ flattened
            if self.bias is None
            else torch.baddbmm(self.bias[:, None], weight, flattened)
        )
        return output.unflatten(2, input.shape[2:])


def concat_mirrored(volumes: Tensor, mirror_axes: Tensor) -> Tensor:
    """Append the mirror of `(B, C, N, N, N)` as channels. `mirror_axes` is `(B,)` or a scalar."""
    indices = torch.arange(volumes.shape[2:].numel(), device=volumes.device).view(volumes.shape[2:])
    indices = torch.where(mirror_axes.view(-1, 1, 1, 1) == 0, indices.flip(0), indices.flip(2))
    flattened = volumes.flatten(2)
    mirrored = flattened.gather(2, indices.flatten(1)[:, None].expand_as(flattened))
    return torch.cat([volumes, mirrored.view(volumes.shape)], dim=1)


def merge_feature_maps(laterals: nn.ModuleList, feature_maps: list[Tensor]) -> Tensor:
    """Sum the projected maps at the finest one's size, as in a feature pyramid network."""
    *finer_maps, merged = (layer(x) for layer, x in zip(laterals, feature_maps, strict=True))
    for features in reversed(finer_maps):
        merged = features + F.interpolate(merged, features.shape[2:], mode="bilinear")
    return merged


def resize_grids(grids: Tensor, resolution: int) -> Tensor:
    """Resize `(B, N, N, N)` to `resolution`³ by trilinear interpolation."""
    if grids.shape[1] == resolution:
        return grids
    return F.interpolate(grids[:, None], resolution, mode="trilinear")[:, 0]


def build_global_head(in_channels: int, pooled_channels: int, feature_dim: int) -> nn.Module:
    """Build a head from a feature map `(B, in_channels, H, W)` to `(B, feature_dim)`."""
    return nn.Sequential(
        nn.AdaptiveAvgPool2d(4),
        nn.Conv2d(in_channels, pooled_channels, 1, bias=False),
        nn.BatchNorm2d(pooled_channels),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(pooled_channels * 4 * 4, feature_dim, bias=False),
        nn.BatchNorm1d(feature_dim),
        nn.ReLU(inplace=True),
    )


def build_zero_linear(in_features: int, out_features: int) -> nn.Linear:
    """Build a linear layer whose weight and bias are initialized to zero."""
    layer = nn.Linear(in_features, out_features)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def build_norm_activation(channels: int) -> list[nn.Module]:
    return [nn.BatchNorm3d(channels), nn.ReLU(inplace=True)]


def build_upsampling_block(in_channels: int, out_channels: int) -> nn.Module:
    return nn.ConvTranspose3d(in_channels, out_channels, 4, stride=2, padding=1, bias=False)
