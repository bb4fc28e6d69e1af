"""Camera prediction from image features, and its supervised loss."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ssp3d_layers.camera import Camera
from ssp3d_layers.checks import promote_to_float32, require_positive, require_shape, require_tensor
from ssp3d_layers.reduction import average_losses

# All but the azimuth are predicted as offsets from a typical camera, in units of _OFFSET_SCALE.
_TYPICAL_ELEVATION, _TYPICAL_PERSPECTIVE, _TYPICAL_LOG_ZOOM, _OFFSET_SCALE = 0.48, 0.3, -0.3, 0.1
_MAX_PERSPECTIVE = 0.55  # the eye stays outside the grid


class CameraPrediction(NamedTuple):
    """The output of `CameraHead`.

    Args:
        cameras: `(B, 7)`, or `(B, 6)` without a roll.
        azimuth_logits: `(B, bins)`.

    >>> CameraHead(10)(torch.randn(3, 10))._fields
    ('cameras', 'azimuth_logits')
    """

    cameras: Tensor
    azimuth_logits: Tensor


class CameraHead(nn.Linear):
    """A linear layer from features to cameras, initialized to predict a typical camera.

    The azimuth is classified, because a table looks the same from both ends and regression would
    converge between the two.

    Args:
        in_features: the width C of the features.
        bins: the number of azimuth classes.
        roll: also predict the roll.

    >>> cameras, azimuth_logits = CameraHead(10)(torch.randn(3, 10))
    >>> cameras.shape, azimuth_logits.shape
    (torch.Size([3, 7]), torch.Size([3, 24]))
    """

    def __init__(self, in_features: int, bins: int = 24, roll: bool = True) -> None:
        require_positive(in_features=in_features, bins=bins)
        super().__init__(in_features, bins + 5 + roll)
        self.bins = bins
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, features: Tensor) -> CameraPrediction:  # type: ignore[override]
        """Predict cameras.

        Args:
            features: `(B, C)`.

        Returns:
            Float32 `(B, 7)` cameras, or `(B, 6)` without a roll, and `(B, bins)` azimuth logits.
        """
        require_tensor(features, "features")
        if features.shape[1:] != (self.in_features,):
            raise ValueError(
                f"features has shape {tuple(features.shape)}; expected (B, {self.in_features})."
            )
        outputs = super().forward(features).float()
        logits, offsets = outputs[:, : self.bins], outputs[:, self.bins :] * _OFFSET_SCALE
        elevation, perspective, log_zoom, *shifts_and_roll = offsets.unbind(1)
        perspective = perspective + _TYPICAL_PERSPECTIVE
        excess = perspective - perspective.clamp(0.0, _MAX_PERSPECTIVE)
        camera = Camera(
            decode_azimuth(logits),
            elevation + _TYPICAL_ELEVATION,
            perspective - excess.detach(),  # a clamp whose gradient passes straight through
            (log_zoom + _TYPICAL_LOG_ZOOM).exp(),
            *shifts_and_roll,
        )
        return CameraPrediction(camera.to_tensor(), logits)


def decode_azimuth(logits: Tensor) -> Tensor:
    """Compute the mean azimuth around the most probable bin.

    Args:
        logits: `(B, bins)`. Bin 0 is centered on azimuth 0.

    Returns:
        `(B,)` radians.

    >>> decode_azimuth(torch.tensor([[0.0, 50, 0, 0]]))
    tensor([1.5708])
    """
    require_shape(logits, "logits", "B", "bins")
    probabilities, bins = logits.softmax(1), logits.shape[1]
    bin_width = 2 * math.pi / bins
    smoothed = probabilities + (probabilities.roll(1, 1) + probabilities.roll(-1, 1)) / 2
    mode = smoothed.argmax(1).float() * bin_width
    offsets = _compute_bin_offsets(mode, bins)
    local_weights = probabilities * (offsets.abs() < 2.5)
    return mode + (local_weights * offsets).sum(1) / local_weights.sum(1) * bin_width


def azimuth_loss(logits: Tensor, azimuth: Tensor) -> Tensor:
    """Compute the cross entropy with the two bins around each azimuth, linearly weighted.

    Args:
        logits: `(B, bins)`.
        azimuth: `(B,)` ground-truth radians.

    Returns:
        The mean over the batch.

    >>> azimuth_loss(torch.zeros(1, 4), torch.zeros(1))
    tensor(1.3863)
    """
    require_shape(logits, "logits", "B", "bins")
    require_shape(azimuth, "azimuth", len(logits))
    soft_labels = (1 - _compute_bin_offsets(azimuth, logits.shape[1]).abs()).clamp(min=0)
    return average_losses(F.cross_entropy(logits.float(), soft_labels, reduction="none"))


def camera_loss(
    cameras: Tensor,
    target: Tensor,
    azimuth_logits: Tensor | None = None,
    *,
    validate_args: bool = True,
) -> Tensor:
    """Compute the azimuth's loss plus five times the L1 error of the other columns.

    Args:
        cameras: `(B, 6)` or `(B, 7)` predictions. The zoom is compared as its logarithm.
        target: `(B, 6)` or `(B, 7)` ground truth. The roll counts if both have one.
        azimuth_logits: `(B, bins)`. Without them, the azimuth's loss is its error in radians.
        validate_args: check that the zooms are positive, which synchronizes with the device.

    Returns:
        The mean over the batch.

    >>> target = torch.tensor([[6.0, 0.4, 0.3, 0.6, 0.0, 0.0]])
    >>> camera_loss(target + torch.tensor([0.5 - 2 * math.pi, 0, 0, 0, 0.05, 0]), target)
    tensor(0.7500)
    """
    predicted = Camera.from_tensor(cameras)
    expected = Camera.from_tensor(target, len(cameras))
    if validate_args and not torch.compiler.is_compiling():
        for name, camera in ("cameras", predicted), ("target", expected):
            if not (camera.zoom > 0).all():
                raise ValueError(f"{name} has a zoom of {camera.zoom.min():.4g}; expected > 0.")
    if azimuth_logits is None:
        angle_error = (predicted.azimuth - expected.azimuth + math.pi) % (2 * math.pi) - math.pi
        azimuth_term = average_losses(angle_error.abs())
    else:
        azimuth_term = azimuth_loss(azimuth_logits, expected.azimuth)
    column_count = min(cameras.shape[1], target.shape[1])
    first = _stack_regression_targets(predicted)[:, 1:column_count]
    second = _stack_regression_targets(expected)[:, 1:column_count]
    return azimuth_term + average_losses((first - second).abs().sum(1)) / (2 * _OFFSET_SCALE)


class CameraLoss(nn.Module):
    """`camera_loss` as a module.

    Args:
        validate_args: check that the zooms are positive, which synchronizes with the device.

    >>> CameraLoss()(torch.ones(2, 6), torch.ones(2, 6))
    tensor(0.)
    """

    def __init__(self, validate_args: bool = True) -> None:
        super().__init__()
        self.validate_args = validate_args

    def forward(
        self, cameras: Tensor, target: Tensor, azimuth_logits: Tensor | None = None
    ) -> Tensor:
        """Compute the loss.

        Args:
            cameras: `(B, 6)` or `(B, 7)` predictions.
            target: `(B, 6)` or `(B, 7)` ground truth.
            azimuth_logits: `(B, bins)` from `CameraHead`.

        Returns:
            The mean over the batch.
        """
        return camera_loss(cameras, target, azimuth_logits, validate_args=self.validate_args)


def _stack_regression_targets(camera: Camera) -> Tensor:
    """Return the camera's columns, with the zoom as its logarithm."""
    columns = camera.to_tensor()
    return torch.cat([columns[:, :3], camera.zoom.log()[:, None], columns[:, 4:]], dim=1)


def _compute_bin_offsets(azimuth: Tensor, bins: int) -> Tensor:
    """Return `(B, bins)`: the signed offset from each azimuth to each bin's center, in bins."""
    offsets = torch.arange(bins, device=azimuth.device) - promote_to_float32(azimuth)[:, None] / (
        2 * math.pi / bins
    )
    return (offsets + bins / 2) % bins - bins / 2
