"""Rasterization of point clouds, whose parts may be thinner than a voxel."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ssp3d_layers.camera import Camera
from ssp3d_layers.checks import require_positive, require_shape, require_tensor
from ssp3d_layers.morphology import dilate, erode

# A point's key packs its depth level and its index; float32 holds it for up to 2**15 points.
_DEPTH_LEVELS, _LEVELS_PER_UNIT, _MAX_FLOAT32_POINTS = 512, 140, 2**15


class Fragments(NamedTuple):
    """The point that each pixel shows.

    Args:
        indices: `(B, 1, size, size)` point indices; 0 for the background.
        nearness: `(B, 1, size, size)` in grid units, increasing towards the eye; 0 for the
            background.
        cameras: `(B, 6)` or `(B, 7)`, after any framing.

    >>> rasterize_points(torch.zeros(1, 3, 5), torch.ones(1, 6), size=8).mask.shape
    torch.Size([1, 1, 8, 8])
    """

    indices: Tensor
    nearness: Tensor
    cameras: Tensor

    @property
    def mask(self) -> Tensor:
        """`(B, 1, size, size)` bool: whether each pixel shows a point."""
        return self.nearness > 0

    def gather(self, values: Tensor) -> Tensor:
        """Convert per-point values to images.

        Args:
            values: `(B, C, K)`.

        Returns:
            `(B, C, size, size)`. Background pixels hold point 0's values, so apply `mask`.
        """
        require_shape(values, "values", len(self.indices), "C", "K")
        index = self.indices.flatten(2).expand(-1, values.shape[1], -1)
        return values.gather(2, index).unflatten(2, self.indices.shape[2:])


@torch.no_grad()
def rasterize_points(
    points: Tensor, cameras: Tensor, size: int = 128, margin: float | None = None
) -> Fragments:
    """Find each pixel's nearest point, and close gaps of up to two pixels between points.

    Args:
        points: `(B, 3, K)` in [-1, 1]³. A closed surface needs about two per pixel.
        cameras: `(B, 6)` or `(B, 7)`, the fields of `Camera`.
        size: the image's side in pixels.
        margin: if given, above 1: each camera is zoomed and shifted so that its image is this many
            times as large as the silhouette.

    Returns:
        Fragments of shape `(B, 1, size, size)`, without gradient.

    >>> cameras = torch.tensor([[0.0, 0.0, 0.0, 1.0, 0.0, 0.0]])  # orthographic, from +x
    >>> far_and_near = torch.tensor([[[-0.5, 0.5], [0.1, 0.1], [0.1, 0.1]]])
    >>> fragments = rasterize_points(far_and_near, cameras, size=8)
    >>> fragments.indices[fragments.mask]
    tensor([1])
    """
    _validate_options(size, margin)
    require_tensor(points, "points")
    if points.ndim != 3 or points.shape[1] != 3 or not points.shape[2]:
        raise ValueError(f"points has shape {tuple(points.shape)}; expected (B, 3, K).")
    camera, point_count = Camera.from_tensor(cameras, len(points)), points.shape[2]
    coordinates, nearness = camera.project_unframed(points)
    if margin is not None:
        camera = camera.fit_framing(coordinates.amin(2), coordinates.amax(2), margin)
    pixels = (
        camera.apply_framing(coordinates).add_(1).mul_(size / 2).floor_()
    )  # (B, 2, K): column and row

    index_range = _MAX_FLOAT32_POINTS
    while index_range < point_count:
        index_range *= 2
    levels = (
        nearness[:, 0]
        .mul(_LEVELS_PER_UNIT)
        .add_(_DEPTH_LEVELS / 2)
        .floor_()
        .clamp_(1, _DEPTH_LEVELS - 1)
    )
    keys = levels if index_range == _MAX_FLOAT32_POINTS else levels.double()
    keys = keys.mul_(index_range).add_(torch.arange(point_count, device=points.device))
    if margin is None:
        keys *= ((pixels >= 0) & (pixels < size)).all(1)
        pixels.clamp_(0, size - 1)
    depth_buffer = keys.new_zeros(len(keys), size**2)
    depth_buffer.scatter_reduce_(1, pixels[:, 0].add(pixels[:, 1], alpha=size).long(), keys, "amax")
    depth_buffer = erode(dilate(depth_buffer.view(len(keys), 1, size, size), 1), 1)
    return Fragments(
        depth_buffer.long() & index_range - 1,
        (depth_buffer / index_range / _LEVELS_PER_UNIT).float(),
        camera.to_tensor(),
    )


class PointRasterizer(nn.Module):
    """`rasterize_points` as a module.

    Args:
        size: the image's side in pixels.
        margin: if given, the ratio of the image's size to the silhouette's, above 1.

    >>> PointRasterizer(8)(torch.zeros(1, 3, 5), torch.ones(1, 6)).indices.shape
    torch.Size([1, 1, 8, 8])
    """

    def __init__(self, size: int = 128, margin: float | None = None) -> None:
        super().__init__()
        _validate_options(size, margin)
        self.size, self.margin = size, margin

    def forward(self, points: Tensor, cameras: Tensor) -> Fragments:
        """Rasterize points.

        Args:
            points: `(B, 3, K)` in [-1, 1]³.
            cameras: `(B, 6)` or `(B, 7)`, the fields of `Camera`.

        Returns:
            Fragments of shape `(B, 1, size, size)`.
        """
        return rasterize_points(points, cameras, self.size, self.margin)


def _validate_options(size: int, margin: float | None) -> None:
    require_positive(size=size)
    if margin is not None and not margin > 1:
        raise ValueError(f"margin is {margin}; expected more than 1.")
