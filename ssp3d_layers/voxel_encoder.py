"""The 3D encoders: the paper's for 32³ grids, and its strided one for 128³."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ssp3d_layers.checks import (
    Resolution,
    as_channel_grids,
    as_grid_size,
    disable_autocast,
    require_positive,
)

PAPER_WIDTHS = (32, 64, 128, 256)
PAPER_STRIDED_WIDTHS = (8, 16, 16, 32, 32)


class GridConv(nn.Conv3d):
    """A Conv3d that is fast on single-channel grids, for which its output is channels-last.

    Library kernels are slow with one input channel, especially for the input's gradient, so the
    kernel's taps along z are laid out as channels. The function and weights are Conv3d's.
    """

    def __init__(
        self,
        out_channels: int,
        kernel_size: Resolution,
        stride: Resolution = 1,
        padding: Resolution = 0,
        in_channels: int = 1,
    ) -> None:
        require_positive(in_channels=in_channels)
        super().__init__(
            in_channels,
            out_channels,
            as_grid_size(kernel_size),
            as_grid_size(stride),
            as_grid_size(padding),
        )

    def forward(self, input: Tensor) -> Tensor:
        if self.in_channels > 1:
            return super().forward(input)
        padding_x, padding_y, padding_z = (int(padding) for padding in self.padding)
        padded = F.pad(input, (padding_z, padding_z)) if padding_z else input
        taps = padded[:, 0].unfold(3, self.kernel_size[2], self.stride[2]).contiguous()
        return F.conv3d(
            rearrange(taps, "b x y z tap -> b tap x y z"),
            rearrange(self.weight, "c 1 x y tap -> c tap x y 1"),
            self.bias,
            stride=(self.stride[0], self.stride[1], 1),
            padding=(padding_x, padding_y, 0),
        )


class _PaddedConv(nn.Conv3d):
    """Pads explicitly: on a 2³ grid in bfloat16, the CPU kernel's weight gradient is incorrect."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(F.pad(input, (1,) * 6))


class _MaxPool(nn.MaxPool3d):
    """Bypasses CPU autocast, which would upcast the input: a maximum is exact in any precision."""

    def forward(self, input: Tensor) -> Tensor:
        with disable_autocast(input):
            return super().forward(input)


class _GridEncoder(nn.Module):
    def __init__(
        self, resolution: Resolution, in_channels: int, layers: list[nn.Module], out_features: int
    ) -> None:
        super().__init__()
        self.resolution = resolution
        self.in_channels = in_channels
        self.out_features = out_features
        self.layers = nn.Sequential(*layers)

    def forward(self, grids: Tensor) -> Tensor:
        """Encode grids.

        Args:
            grids: `(B, in_channels, X, Y, Z)` of any dtype, or `(B, X, Y, Z)` for one channel.

        Returns:
            `(B, out_features)`.
        """
        grids = as_channel_grids(grids, "grids", self.resolution, self.in_channels)
        weight = self.layers[0].weight
        assert isinstance(weight, Tensor)
        return self.layers(grids.to(weight.dtype)).flatten(1)


class VoxelEncoder(_GridEncoder):
    """Four convolutions that reduce a grid to `widths[-1]` channels of 2³ (appendix §2).

    At 32³ this is the paper's network: kernels 5, 3, 3, 3, unpadded, the first two pooled. Those
    sizes fit no other resolution, so elsewhere the convolutions are padded and pooled down to 2³,
    and the first one is strided along axes longer than 32.

    Args:
        resolution: R for cubic grids, or `(X, Y, Z)`; at least 8 along each axis.
        widths: the output channels of the four convolutions.
        in_channels: the channels of the grids.

    >>> VoxelEncoder(32).out_features
    2048
    """

    MIN_RESOLUTION, PAPER_RESOLUTION = 8, 32

    def __init__(
        self, resolution: Resolution, widths: Sequence[int] = PAPER_WIDTHS, in_channels: int = 1
    ) -> None:
        size = as_grid_size(resolution)
        if min(size) < self.MIN_RESOLUTION:
            raise ValueError(
                f"resolution is {resolution}; expected at least {self.MIN_RESOLUTION}."
            )
        if len(widths) != 4 or min(widths) < 1:
            raise ValueError(f"widths is {widths}; expected four channel counts: {PAPER_WIDTHS}.")
        layers = (
            _build_paper_layers(widths, in_channels)
            if size == as_grid_size(self.PAPER_RESOLUTION)
            else _build_padded_layers(size, widths, in_channels)
        )
        super().__init__(resolution, in_channels, layers, widths[-1] * 2**3)


class StridedVoxelEncoder(_GridEncoder):
    """One stride-2 convolution per width: the paper's network for 128³ grids (appendix §2)."""

    def __init__(
        self,
        resolution: Resolution,
        widths: Sequence[int] = PAPER_STRIDED_WIDTHS,
        in_channels: int = 1,
    ) -> None:
        size = as_grid_size(resolution)
        require_positive(resolution=min(size))
        if min(widths, default=0) < 1:
            raise ValueError(
                f"widths is {widths}; expected channel counts: {PAPER_STRIDED_WIDTHS}."
            )
        layers: list[nn.Module] = [GridConv(widths[0], 3, 2, 1, in_channels), nn.ReLU()]
        for in_width, out_width in pairwise(widths):
            layers += [nn.Conv3d(in_width, out_width, 3, stride=2, padding=1), nn.ReLU()]
        cell_count = math.prod(math.ceil(length / 2 ** len(widths)) for length in size)
        super().__init__(resolution, in_channels, layers, widths[-1] * cell_count)


def _build_paper_layers(widths: Sequence[int], in_channels: int) -> list[nn.Module]:
    # Pooling commutes with ReLU, and reduces its input to an eighth when it comes first.
    return [
        *(GridConv(widths[0], 5, in_channels=in_channels), _MaxPool(2), nn.ReLU()),
        *(nn.Conv3d(widths[0], widths[1], 3), _MaxPool(2), nn.ReLU()),
        *(nn.Conv3d(widths[1], widths[2], 3), nn.ReLU()),
        *(nn.Conv3d(widths[2], widths[3], 3), nn.ReLU()),
    ]


def _build_padded_layers(
    size: Sequence[int], widths: Sequence[int], in_channels: int
) -> list[nn.Module]:
    strides = [math.ceil(length / VoxelEncoder.PAPER_RESOLUTION) for length in size]
    radii = [max(2, stride) for stride in strides]  # so that the windows cover every voxel
    kernel_size = [2 * radius + 1 for radius in radii]
    convolutions: list[nn.Module] = [GridConv(widths[0], kernel_size, strides, radii, in_channels)]
    convolutions += [_PaddedConv(*channels, 3) for channels in pairwise(widths)]
    layers: list[nn.Module] = []
    size = [math.ceil(length / stride) for length, stride in zip(size, strides, strict=True)]
    for convolution in convolutions:
        layers.append(convolution)
        if max(size) > 2:
            window = tuple(2 if length > 2 else 1 for length in size)
            layers.append(_MaxPool(window, ceil_mode=True))
            size = [max(2, math.ceil(length / 2)) for length in size]
        layers.append(nn.ReLU())
    return layers
