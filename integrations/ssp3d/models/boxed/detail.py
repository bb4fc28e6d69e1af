"""An implicit occupancy decoder for resolutions above 32³.

It refines the coarse shape. It trains on sampled query points and is evaluated only near the coarse
surface, so its cost does not grow with the grid's volume.
"""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from ssp3d.config.settings import THRESHOLD
from ssp3d.models.blocks import PointwiseLinear, resize_grids
from ssp3d_layers import cell_centres, resample_grids, soft_iou_loss

COARSE_RESOLUTION = 32

_POINT_FEATURE_DIM, _HIDDEN_DIM = 5, 32
_FACE_DISTANCE_SCALES = (0.03, 0.08, 0.2)  # where the grid's half-length is 1
_QUERY_CHUNK_SIZE = 2**14
_QUERY_THRESHOLD = 0.1  # voxels with a lower coarse probability are not evaluated
_MIN_PEAK_PROBABILITY = 0.1
_SHARPENING_EXPONENT = 1.6  # maps about half of the local peak to THRESHOLD
_IOU_LOSS_WEIGHT = 0.5


class DetailDecoder(nn.Module):
    """An MLP from interpolated box features and a point's position to its occupancy logit."""

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.feature_head = PointwiseLinear(in_channels, _POINT_FEATURE_DIM * 2**3)
        for parameter in self.feature_head.parameters():  # a cell's 2³ outputs start equal (ICNR)
            parameter.data = parameter.data[:: 2**3].repeat_interleave(2**3, dim=0)
        input_dim = _POINT_FEATURE_DIM + 1 + 3 + 3 * len(_FACE_DISTANCE_SCALES)
        self.mlp = nn.Sequential(
            PointwiseLinear(input_dim, _HIDDEN_DIM),
            nn.ReLU(),
            PointwiseLinear(_HIDDEN_DIM, _HIDDEN_DIM),
            nn.ReLU(),
            PointwiseLinear(_HIDDEN_DIM, 1),
        )

    def forward(self, volumes: Tensor, points: Tensor, extents: Tensor) -> Tensor:
        """Return logits `(B, K)` for `points` `(B, 3, K)` in grid coordinates.

        The position inputs are mirror-invariant, so `volumes` may be averaged with their mirror.
        """
        box_points = points / extents[..., None]
        sampling_grid = box_points.flip(1).mT[:, None, None]
        features = F.grid_sample(volumes, sampling_grid, padding_mode="border", align_corners=True)
        distances = extents[..., None] - points.abs()
        x, y, z = box_points.split(1, dim=1)
        face_distances = [(distances / scale).clamp(-1.0, 1.0) for scale in _FACE_DISTANCE_SCALES]
        inputs = torch.cat([features.flatten(2), x.abs(), y, z.abs(), *face_distances], dim=1)
        return self.mlp(inputs)[:, 0].float()

    def compute_point_features(self, decoder_features: Tensor) -> Tensor:
        """Map the box decoder's features `(B, in_channels, 16³)` to `(B, C, 32, 32, 32)`."""
        sizes = {"i": 2, "j": 2, "k": 2, "x": COARSE_RESOLUTION // 2, "y": COARSE_RESOLUTION // 2}
        pattern = "b (c i j k) (x y z) -> b c (x i) (y j) (z k)"
        return rearrange(self.feature_head(decoder_features), pattern, **sizes).float()

    def compute_loss(
        self, box_logits: Tensor, point_features: Tensor, query_points: Tensor
    ) -> Tensor:
        """Return the loss at `query_points` `(B, 4, K)`, in the box of the occupied ones."""
        points, occupancy = query_points[:, :3], query_points[:, 3]
        extents = (points.abs() * occupancy[:, None]).amax(2).clamp(min=1 / COARSE_RESOLUTION)
        logits = self(_build_corner_volumes(box_logits.detach(), point_features), points, extents)
        iou_loss = soft_iou_loss(
            logits[:, None, None], occupancy[:, None, None], from_logits=True, validate_args=False
        )
        return F.binary_cross_entropy_with_logits(logits, occupancy) + _IOU_LOSS_WEIGHT * iou_loss

    def decode_high_resolution(
        self,
        coarse_grids: Tensor,
        box_probabilities: Tensor,
        point_features: Tensor,
        extents: Tensor,
        resolution: int,
    ) -> Tensor:
        """Refine `coarse_grids` to probabilities `(B, resolution, resolution, resolution)`.

        Args:
            coarse_grids: `(B, 32, 32, 32)`, probabilities in the grid, which bound the result.
            box_probabilities: `(B, 32, 32, 32)`, the same shapes normalized to their boxes.
            point_features: the output of `compute_point_features`.
            extents: `(B, 3)`, of the coarse boxes.
            resolution: of the result.
        """
        # A coarse box exceeds its shape by half a voxel on average, except along its longest axis.
        margins = (extents.amax(1, keepdim=True) - extents).clamp(max=1 / COARSE_RESOLUTION)
        extents = (extents - margins).clamp(min=1 / COARSE_RESOLUTION)
        upsampled = resize_grids(coarse_grids, resolution)
        eroded = -_apply_maximum_filter(-coarse_grids, 2)
        is_interior = resize_grids(eroded, resolution) > 2 * THRESHOLD
        query_mask = (upsampled > _QUERY_THRESHOLD) & ~is_interior
        volumes = _build_corner_volumes(box_probabilities.logit(1e-4), point_features)
        probabilities = self._query_voxels(volumes, extents, query_mask).masked_fill(is_interior, 1)
        # A thin part at an uncertain position has low probabilities everywhere. Dividing by the
        # local maximum keeps it above the threshold.
        stride = round(resolution / COARSE_RESOLUTION)
        peaks = F.max_pool3d(probabilities[:, None], stride, ceil_mode=True)[:, 0]
        peaks = resize_grids(_apply_maximum_filter(peaks, 1), resolution)
        normalized = probabilities / peaks.clamp(min=_MIN_PEAK_PROBABILITY)
        return torch.minimum(upsampled, normalized**_SHARPENING_EXPONENT)

    def _query_voxels(self, volumes: Tensor, extents: Tensor, query_mask: Tensor) -> Tensor:
        """Return probabilities where `query_mask` `(B, N, N, N)` is true, and 0 elsewhere."""
        centers = cell_centres(query_mask.shape[1], query_mask.device)
        if torch.compiler.is_exporting():  # an exported graph needs a static point count
            points = torch.cartesian_prod(centers, centers, centers).T[None]
            return self(volumes, points, extents).sigmoid().view(query_mask.shape) * query_mask
        probabilities = torch.zeros_like(query_mask, dtype=torch.float32)
        for row, mask in enumerate(query_mask):
            for indices in mask.nonzero().T.split(_QUERY_CHUNK_SIZE, dim=1):
                logits = self(volumes[row, None], centers[indices][None], extents[row, None])
                probabilities[row][tuple(indices)] = logits[0].sigmoid()
        return probabilities


def _build_corner_volumes(box_logits: Tensor, point_features: Tensor) -> Tensor:
    """Average both inputs at the voxel corners, which cancels the decoder's checkerboard."""
    volumes = torch.cat([box_logits[:, None].clamp(-8.0, 8.0) / 2, point_features], dim=1)
    corners = torch.arange(COARSE_RESOLUTION + 1, device=box_logits.device)
    is_adjacent = (corners[:, None] - corners[:-1] - 0.5).abs() < 1
    weights = is_adjacent / is_adjacent.sum(1, keepdim=True)
    grids = volumes.flatten(0, 1)
    corner_values = resample_grids(grids, weights.expand(grids.shape[0], 3, -1, -1))
    return corner_values.unflatten(0, (-1, _POINT_FEATURE_DIM + 1))


def _apply_maximum_filter(grids: Tensor, radius: int) -> Tensor:
    """Return each voxel's maximum over a cubic window, with zero padding."""
    grids = F.pad(grids[:, None], [radius] * 6)
    for axis in range(3):
        grids = F.max_pool3d(grids, [2 * radius + 1 if dim == axis else 1 for dim in range(3)], 1)
    return grids[:, 0]
