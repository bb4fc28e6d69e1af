"""Grayscale dilation and erosion of images `(B, C, H, W)`."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ssp3d_layers.checks import require_shape


def dilate(pictures: Tensor, radius: int) -> Tensor:
    """Compute the maximum over a square window, with replicate padding.

    Args:
        pictures: `(B, C, H, W)` images.
        radius: the window's side is `2 * radius + 1` pixels.

    Returns:
        `(B, C, H, W)`.

    >>> dilate(torch.tensor([[[[0.0, 0, 1, 1]]]]), 1).flatten().tolist()
    [0.0, 1.0, 1.0, 1.0]
    """
    require_shape(pictures, "pictures", "B", "C", "H", "W")
    height, width = pictures.shape[2:]
    pictures = F.pad(pictures, (radius,) * 4, mode="replicate")
    # On a CPU, shifted copies are several times faster than max pooling.
    for axis, length in (2, height), (3, width):
        padded, pictures = pictures, pictures.narrow(axis, 0, length)
        for shift in range(1, 2 * radius + 1):
            pictures = torch.maximum(pictures, padded.narrow(axis, shift, length))
    return pictures


def erode(pictures: Tensor, radius: int) -> Tensor:
    """Compute the minimum over a square window, with replicate padding.

    Args:
        pictures: `(B, C, H, W)` images.
        radius: the window's side is `2 * radius + 1` pixels.

    Returns:
        `(B, C, H, W)`.

    >>> erode(torch.tensor([[[[0.0, 0, 1, 1]]]]), 1).flatten().tolist()
    [0.0, 0.0, 0.0, 1.0]
    """
    return -dilate(-pictures, radius)
