"""The boxed network's pose parametrization: a camera and an object's bounding box.

A pose is a vector of 11 numbers. Lengths are in half-diagonals of the box, which makes zoom and
perspective independent of its aspect ratio.

| Column | Meaning |
|---|---|
| 0, 1, 2 | Azimuth, elevation and perspective, as in `Camera` |
| 3, 4, 5 | Log zoom, x shift and y shift |
| 6 | Roll |
| 7, 8, 9 | The box's log extents, up to a common offset |
| 10 | The log of its largest extent |

A box is centered in the grid. Its extents are its half-lengths, where the grid's is 1.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from ssp3d_layers import Camera, LiftedFeatures, lift_features

CAMERA_COLUMNS, EXTENT_COLUMNS, MAX_EXTENT_COLUMN = slice(0, 7), slice(7, 10), slice(10, 11)
POSE_DIM = 11
SOLVED_DIM = 10  # the leading columns; an image cannot determine the box's size in its grid
POSE_MEAN = (0, 0.35, 0.3, 0.1, 0, 0, 0, 0, 0, 0, 0)
POSE_STD = (0.15, 0.15, 0.15, 0.1, 0.08, 0.08, 0.08, 0.15, 0.15, 0.15, 0.1)
POSE_LOSS_WEIGHTS = (1, 1, 0.5, 1, 0.7, 0.7, 0.5, 1.5, 1.5, 1.5, 0.3)
AZIMUTH_ENCODING_DIM = 6

_FUSION_ITERATIONS = 12


def encode_poses(cameras: Tensor, extents: Tensor) -> Tensor:
    """Convert cameras `(B, 7)` and box extents `(B, 3)`, in grid units, to poses `(B, 11)`."""
    angles, perspective, zoom, shift_and_roll = cameras.split((2, 1, 1, 3), dim=1)
    half_diagonal, log_extents = extents.norm(dim=1, keepdim=True), extents.log()
    box = [log_extents - log_extents.mean(1, keepdim=True), log_extents.amax(1, keepdim=True)]
    camera = [angles, perspective * half_diagonal, (zoom * half_diagonal).log(), shift_and_roll]
    return torch.cat([*camera, *box], dim=1)


def decode_log_extents(poses: Tensor) -> Tensor:
    """Return the boxes' log extents `(B, 3)` in grid units."""
    relative = poses[:, EXTENT_COLUMNS]
    return relative - relative.amax(1, keepdim=True) + poses[:, MAX_EXTENT_COLUMN]


def decode_cameras(poses: Tensor) -> Tensor:
    """Return the cameras `(B, 7)` in grid units."""
    return _decode_scaled_cameras(poses, decode_log_extents(poses).exp().norm(dim=1, keepdim=True))


def decode_unit_extents(poses: Tensor) -> Tensor:
    """Return the boxes' extents `(B, 3)`, normalized to a half-diagonal of 1."""
    return F.normalize(poses[:, EXTENT_COLUMNS].exp(), dim=1)


def decode_unit_cameras(poses: Tensor) -> Camera:
    """Return the cameras in the units of `decode_unit_extents`."""
    return Camera.from_tensor(_decode_scaled_cameras(poses, 1.0))


def lift_into_box(
    features: Tensor, poses: Tensor, resolution: int, block_size: int = 1
) -> LiftedFeatures:
    """Apply `lift_features` to a grid of `resolution`³ cells that spans each pose's box."""
    cameras = _decode_scaled_cameras(poses, 1.0)
    return lift_features(features, cameras, resolution, block_size, decode_unit_extents(poses))


def compute_pose_errors(poses: Tensor, targets: Tensor) -> Tensor:
    """Return `poses - targets`, with the azimuth wrapped to ±π and the extents' offset removed."""
    errors = poses - targets
    azimuth = (errors[:, :1] + math.pi) % (2 * math.pi) - math.pi
    extents = errors[:, EXTENT_COLUMNS] - errors[:, EXTENT_COLUMNS].mean(1, keepdim=True)
    return torch.cat([azimuth, errors[:, 1:7], extents, errors[:, MAX_EXTENT_COLUMN]], dim=1)


def fuse_boxes(poses: Tensor, extent_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Estimate one box from several views of an object, by iteratively reweighted least squares.

    Args:
        poses: `(V, 11)`.
        extent_scale: `(V, 3)`, the expected error of each view's log extents.

    Returns:
        The poses `(V, 11)` with the fused box, and the expected error `(1, 3)` of its log extents.
    """
    log_extents, precision = poses[:, EXTENT_COLUMNS], extent_scale**-2
    box = log_extents.mean(0)
    for _ in range(_FUSION_ITERATIONS):
        # A view determines only ratios, so its offset is removed first.
        axis_weights = precision / precision.sum(1, keepdim=True)
        aligned = log_extents - ((log_extents - box) * axis_weights).sum(1, keepdim=True)
        cauchy_weights = precision / (1 + (aligned - box).square() * precision / 8)
        box = (aligned * cauchy_weights).sum(0) / cauchy_weights.sum(0)
    box = torch.cat([box, poses[:, MAX_EXTENT_COLUMN].mean(0)]).expand(len(poses), -1)
    # The views' errors are correlated, so the scale falls as V^-0.25 rather than V^-0.5.
    fused_scale = precision.mean(0, keepdim=True).rsqrt() / len(poses) ** 0.25
    return torch.cat([poses[:, CAMERA_COLUMNS], box], dim=1), fused_scale


def encode_azimuth(azimuth: Tensor) -> Tensor:
    """Return `(B, 6)` periodic features. The last four are invariant to a half turn, like a box."""
    cos, sin = azimuth.cos(), azimuth.sin()
    return torch.stack([cos, sin, cos * cos - sin * sin, 2 * sin * cos, cos.abs(), sin.abs()], 1)


def mirror_azimuth_logits(logits: Tensor, mirror_axes: Tensor) -> Tensor:
    """Permute azimuth logits `(B, bins)` for objects mirrored along `mirror_axes` `(B,)`."""
    bin_count = logits.shape[1]
    offsets = (mirror_axes[:, None] == 0) * (bin_count // 2)
    indices = offsets - torch.arange(bin_count, device=mirror_axes.device)
    return logits.gather(1, indices % bin_count)


def _decode_scaled_cameras(poses: Tensor, half_diagonal: Tensor | float) -> Tensor:
    """Return cameras `(B, 7)` in the units in which the box has this `half_diagonal`."""
    angles, perspective, log_zoom, shift_and_roll = poses[:, CAMERA_COLUMNS].split((2, 1, 1, 3), 1)
    scaled = torch.cat([perspective.clamp(0.0, 0.7), log_zoom.exp()], dim=1) / half_diagonal
    return torch.cat([angles, scaled, shift_and_roll], dim=1)
