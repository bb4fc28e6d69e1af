"""The boxed network's pose head: a regressed initial pose, refined on dense correspondences."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ssp3d.models.blocks import build_zero_linear, merge_feature_maps
from ssp3d.models.boxed.pose_solver import Correspondences, solve_pose
from ssp3d.models.boxed.poses import (
    AZIMUTH_ENCODING_DIM,
    POSE_DIM,
    POSE_MEAN,
    POSE_STD,
    SOLVED_DIM,
    encode_azimuth,
)
from ssp3d_layers import cell_centres

_HIDDEN_DIM = 128
_MIN_EXTENT_SCALE, _MIN_POINT_SCALE = 0.02, 0.01
_MAX_COORDINATE = 1.1  # above 1, so that tanh reaches the box's faces with a finite input
# Adjacent pixels have correlated errors, so a map is weighted as if it had this resolution.
_EFFECTIVE_MAP_SIZE = 6.4


class PoseEstimate(NamedTuple):
    """The output of `PoseHead`."""

    initial_poses: Tensor  # (B, 11), regressed from the global features
    poses: Tensor  # (B, 11), after the solver
    extent_scale: Tensor  # (B, 3), the expected absolute error of each log extent
    predicted_iou: Tensor  # (B,)
    correspondences: Correspondences
    features: Tensor  # (B, D), the global features plus the pooled pixel features
    pixel_features: Tensor  # (B, C, H, W)


class CoordinateHead(nn.Module):
    """Predicts normalized object coordinates for each pixel of the finest feature map."""

    def __init__(self, map_channels: Sequence[int], feature_dim: int, width: int) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(
            nn.Conv2d(channels, width, 1, bias=False) for channels in map_channels
        )
        self.position_embedding = nn.Conv2d(5, width, 1)
        self.context = nn.Linear(feature_dim + AZIMUTH_ENCODING_DIM, width)
        self.azimuth_modulation = nn.Linear(AZIMUTH_ENCODING_DIM, 2 * width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.BatchNorm2d(width),
                nn.ReLU(inplace=True),
                nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation, bias=False),
            )
            for dilation in (1, 2, 1)
        )
        self.norm = nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(inplace=True))
        self.output = nn.Conv2d(width, 3 + 3 + 1, 1)  # point, scale and weight
        self.output.weight.data *= 0.1

    def forward(
        self, feature_maps: list[Tensor], masks: Tensor, features: Tensor, azimuth: Tensor
    ) -> tuple[Correspondences, Tensor]:
        """Return the correspondences and the last hidden feature map `(B, width, H, W)`."""
        hidden = merge_feature_maps(self.laterals, feature_maps)
        azimuth_encoding, map_size = encode_azimuth(azimuth), hidden.shape[-1]
        mask_grid = _create_pixel_grid(masks.shape[-1], masks.device)
        map_grid = _create_pixel_grid(map_size, masks.device)
        # A pixel's position is the centroid of its masked part, for sub-pixel silhouettes.
        pooled = F.adaptive_avg_pool2d(torch.cat([masks, masks * mask_grid], dim=1), map_size)
        coverage, moments = pooled.split((1, 2), dim=1)
        coverage = coverage.clamp(min=0.0)  # resampling can round it below 0
        centroids = moments / (coverage + 1e-5)
        offsets = (centroids - map_grid) * map_size * (coverage > 0.01)
        positions = torch.cat([coverage, 2 * map_grid.expand_as(centroids), offsets], dim=1)
        hidden = hidden + self.position_embedding(positions)
        context = self.context(torch.cat([features, azimuth_encoding], dim=1))
        hidden = hidden + context[..., None, None]
        gain, bias = self.azimuth_modulation(azimuth_encoding)[..., None, None].chunk(2, dim=1)
        first_block, *other_blocks = self.blocks
        hidden = hidden + first_block(hidden) * (1 + gain) + bias
        for block in other_blocks:
            hidden = hidden + block(hidden)
        hidden = self.norm(hidden)

        points, scale, weights = self.output(hidden).float().flatten(2).split((3, 3, 1), dim=1)
        # Points are predicted relative to the azimuth, so that all four corners share features.
        right, up, near = points.unbind(1)
        cos, sin = azimuth_encoding[:, :1], azimuth_encoding[:, 1:2]
        points = torch.stack([sin * right + cos * near, up, sin * near - cos * right], dim=1)
        correspondences = Correspondences(
            centroids.flatten(2),
            _MAX_COORDINATE * points.tanh(),
            _MIN_POINT_SCALE + 0.3 * F.softplus(scale),
            coverage.flatten(1).sqrt() * weights[:, 0].sigmoid() * (_EFFECTIVE_MAP_SIZE / map_size),
        )
        return correspondences, hidden


class PoseHead(nn.Module):
    """Estimates poses and their uncertainty, given an approximate azimuth.

    It is conditioned on the azimuth because that determines which extent is foreshortened.
    """

    pose_mean: Tensor
    pose_std: Tensor

    def __init__(self, map_channels: Sequence[int], feature_dim: int, width: int) -> None:
        super().__init__()
        self.register_buffer("pose_mean", torch.tensor(POSE_MEAN), persistent=False)
        self.register_buffer("pose_std", torch.tensor(POSE_STD), persistent=False)
        self.initial_pose_head = nn.Sequential(
            nn.Linear(feature_dim + AZIMUTH_ENCODING_DIM, 2 * _HIDDEN_DIM),
            nn.ReLU(),
            nn.Linear(2 * _HIDDEN_DIM, _HIDDEN_DIM),
            nn.ReLU(),
            build_zero_linear(_HIDDEN_DIM, POSE_DIM),
        )
        self.precision_head = build_zero_linear(feature_dim, SOLVED_DIM)
        self.coordinate_head = CoordinateHead(map_channels, feature_dim, width)
        self.pixel_projection = nn.Linear(2 * width, feature_dim)
        statistics_dim = AZIMUTH_ENCODING_DIM + (POSE_DIM - 1) + SOLVED_DIM + 3
        self.uncertainty_head = nn.Sequential(
            nn.Linear(feature_dim + statistics_dim, _HIDDEN_DIM),
            nn.ReLU(),
            build_zero_linear(_HIDDEN_DIM, 3 + 1),  # extent scale and IoU
        )

    def forward(
        self, feature_maps: list[Tensor], masks: Tensor, features: Tensor, azimuth: Tensor
    ) -> PoseEstimate:
        azimuth_encoding = encode_azimuth(azimuth)
        mean_poses = self.pose_mean + F.pad(azimuth[:, None], (0, POSE_DIM - 1))
        offsets = self.initial_pose_head(torch.cat([features, 3 * azimuth_encoding], dim=1))
        initial_poses = mean_poses + self.pose_std * offsets.float()
        correspondences, pixel_features = self.coordinate_head(
            feature_maps, masks, features, azimuth
        )
        precision = self.precision_head(features).float().clamp(-4, 6).exp()
        poses = solve_pose(initial_poses.detach(), precision, self.pose_std, correspondences)

        weights = correspondences.weights.detach()[:, None]
        weights = weights / (weights.sum(2, keepdim=True) + 1e-3)
        flattened = pixel_features.flatten(2)
        pooled = torch.cat([(flattened * weights).sum(2), 0.3 * flattened.amax(2)], dim=1)
        features = features + 0.5 * self.pixel_projection(pooled)
        statistics = [
            azimuth_encoding,
            ((poses - self.pose_mean) / self.pose_std)[:, 1:] / 2,
            ((poses - initial_poses) / self.pose_std)[:, :SOLVED_DIM].abs(),
            5 * (correspondences.scale * weights).sum(2),
        ]
        inputs = torch.cat([features, torch.cat(statistics, dim=1).detach()], dim=1)
        uncertainty = self.uncertainty_head(inputs).float()
        extent_scale = _MIN_EXTENT_SCALE + 0.1 * F.softplus(uncertainty[:, :3])
        predicted_iou = uncertainty[:, 3].sigmoid()
        return PoseEstimate(
            initial_poses,
            poses,
            extent_scale,
            predicted_iou,
            correspondences,
            features,
            pixel_features,
        )


def compute_coordinate_loss(correspondences: Correspondences, coordinates: Tensor) -> Tensor:
    """Return the Laplace negative log-likelihood of `Truth.coordinates` `(R, 4, H, W)`.

    Only the first R images of the batch, which are the rendered ones, contribute.
    """
    rendered_count, map_size = len(coordinates), round(correspondences.points.shape[2] ** 0.5)
    coverage, moments = F.adaptive_avg_pool2d(coordinates, map_size).flatten(2).split((1, 3), dim=1)
    errors = (correspondences.points[:rendered_count] - moments / (coverage + 1e-5)).abs()
    scale = correspondences.scale[:rendered_count]
    # The factor sqrt(scale) keeps low-error pixels from dominating the gradient, as in β-NLL.
    losses = (errors / scale + scale.log()) * scale.detach().sqrt()
    weights = coverage[:, 0].clamp(min=0).sqrt()
    return ((losses.mean(1) * weights).sum(1) / weights.sum(1).clamp(min=1)).mean()


def _create_pixel_grid(size: int, device: torch.device) -> Tensor:
    """Return the x and y coordinates `(2, size, size)` of the pixel centers, in [-1, 1]."""
    centers = cell_centres(size, device)
    return torch.stack(torch.meshgrid(centers, centers, indexing="xy"))
