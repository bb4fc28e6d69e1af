"""Back-projection of image features into a voxel grid."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ssp3d_layers.camera import Camera, cell_centres
from ssp3d_layers.checks import require_positive, require_tensor


class LiftedFeatures(NamedTuple):
    """The output of `lift_features`.

    Args:
        features: float32 `(B, C * block³, N, N, N)`; 0 outside the image.
        nearness: `(B, block³, N, N, N)`: the distance from the grid's center towards the eye.

    >>> lift_features(torch.ones(1, 2, 4, 4), torch.ones(1, 6), 3).nearness.shape
    torch.Size([1, 1, 3, 3, 3])
    """

    features: Tensor
    nearness: Tensor


def lift_features(
    features: Tensor,
    cameras: Tensor,
    resolution: int,
    block: int = 1,
    extents: Tensor | None = None,
) -> LiftedFeatures:
    """Assign each cell of a grid the features of the pixel that it projects to.

    Args:
        features: `(B, C, H, W)`, a map that spans the image.
        cameras: `(B, 6)` or `(B, 7)`, the fields of `Camera`.
        resolution: the grid's resolution N.
        block: each cell is sampled at `block`³ points, which become channels.
        extents: `(B, 3)` half-extents of a box for the cells to span, instead of [-1, 1]³.

    Returns:
        Features `(B, C * block³, N, N, N)` and nearness `(B, block³, N, N, N)`, with gradients for
        the feature map and the cameras.

    >>> cameras = torch.tensor([[0.0, 0.0, 0.0, 1.0, 0.0, 0.0]])  # orthographic, from +x
    >>> feature_map = torch.tensor([[[[1.0, 1.0], [0.0, 0.0]]]])
    >>> lift_features(feature_map, cameras, resolution=2).features[0, 0, 0, :, 0]  # along y
    tensor([0., 1.])
    """
    require_positive(resolution=resolution, block=block)
    require_tensor(features, "features")
    if features.ndim != 4:
        raise ValueError(f"features has shape {tuple(features.shape)}; expected (B, C, H, W).")
    batch_size, channels = features.shape[:2]
    camera = Camera.from_tensor(cameras, batch_size)
    if extents is not None and extents.shape != (batch_size, 3):
        raise ValueError(f"extents has shape {tuple(extents.shape)}; expected ({batch_size}, 3).")

    steps = cell_centres(resolution * block, features.device).view(resolution, block).T
    x = steps.reshape(-1, 1, 1, resolution, 1, 1)
    y = steps.reshape(1, -1, 1, 1, resolution, 1)
    z = steps.reshape(1, 1, -1, 1, 1, resolution)
    points = torch.stack(torch.broadcast_tensors(x, y, z)).flatten(1)  # (3, block³ * N³)
    coordinates, nearness = camera.project(points, extents)
    sampling_grid = coordinates.mT.reshape(batch_size, block**3, resolution**3, 2)
    lifted = F.grid_sample(
        features.float(), sampling_grid, align_corners=False
    )  # (B, C, block³, N³)
    grid_size = (resolution,) * 3
    return LiftedFeatures(
        lifted.view(batch_size, channels * block**3, *grid_size),
        nearness.view(batch_size, block**3, *grid_size),
    )


class FeatureLifting(nn.Module):
    """`lift_features` as a module.

    Args:
        resolution: the grid's resolution N.
        block: each cell is sampled at `block`³ points, which become channels.

    >>> FeatureLifting(3)(torch.ones(1, 2, 4, 4), torch.ones(1, 6)).features.shape
    torch.Size([1, 2, 3, 3, 3])
    """

    def __init__(self, resolution: int, block: int = 1) -> None:
        super().__init__()
        require_positive(resolution=resolution, block=block)
        self.resolution, self.block = resolution, block

    def forward(
        self, features: Tensor, cameras: Tensor, extents: Tensor | None = None
    ) -> LiftedFeatures:
        """Lift a feature map.

        Args:
            features: `(B, C, H, W)`, a map that spans the image.
            cameras: `(B, 6)` or `(B, 7)`, the fields of `Camera`.
            extents: `(B, 3)` half-extents of a box for the cells to span.

        Returns:
            Features `(B, C * block³, N, N, N)` and nearness `(B, block³, N, N, N)`.
        """
        return lift_features(features, cameras, self.resolution, self.block, extents)
