"""Intersection over union of each object (Eq. 13)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ssp3d_layers.checks import (
    THRESHOLD,
    as_masked_pair,
    as_occupied,
    is_sequence,
    promote_to_float32,
    require_fraction,
    require_no_nan,
)


def voxel_iou(
    prediction: Tensor,
    target: Tensor,
    threshold: float | Sequence[float] = THRESHOLD,
    *,
    mask: Tensor | None = None,
    from_logits: bool = False,
    validate_args: bool = True,
) -> Tensor:
    """Compute each object's IoU. Two empty shapes agree, so an empty union scores 1.

    Args:
        prediction: `(B, ...)` probabilities, or logits with `from_logits`.
        target: `(B, ...)` occupancy in [0, 1]; occupied above 0.5.
        threshold: an element is predicted where its probability is strictly above this. One
            value, or a sequence of T.
        mask: `(B, ...)` bool. Elements that are False are ignored.
        from_logits: whether `prediction` holds logits.
        validate_args: check the value ranges, which synchronizes with the device.

    Returns:
        Float32 `(B,)`, or `(B, T)` for a sequence of thresholds; NaN for an object that `mask`
        excludes entirely.

    >>> prediction = torch.tensor([0.9, 0.4, 0.1, 0.1]).view(1, 1, 2, 2)
    >>> target = torch.tensor([1, 1, 0, 0]).view(1, 1, 2, 2)
    >>> voxel_iou(prediction, target, threshold=[0.3, 0.5])
    tensor([[1.0000, 0.5000]])
    """
    thresholds = as_thresholds(threshold)
    prediction, target, mask = as_masked_pair(prediction, target, mask, from_logits, validate_args)
    if from_logits:
        if validate_args:
            require_no_nan(prediction, "prediction")
        thresholds = [_to_logit(value) for value in thresholds]

    prediction = promote_to_float32(prediction.detach())
    if mask is not None:
        prediction = prediction.masked_fill(~mask, -math.inf)
    prediction, occupied = prediction.flatten(1), as_occupied(target).flatten(1)
    target_count, columns = occupied.count_nonzero(1), []
    for value in thresholds:
        predicted = prediction > value
        intersection = (predicted & occupied).count_nonzero(1)
        union = target_count + predicted.count_nonzero(1) - intersection
        # Dividing integers would give the default dtype, which may be float16.
        columns.append(torch.where(union > 0, intersection.float() / union.float(), 1.0))
    iou = torch.stack(columns, dim=1)
    if mask is not None:
        iou = iou.masked_fill(~mask.flatten(1).any(1, keepdim=True), math.nan)
    return iou if is_sequence(threshold) else iou[:, 0]


def as_thresholds(threshold: Any) -> list[float]:
    """Validate one probability threshold, or a sequence of them, and return a list."""
    thresholds = [float(value) for value in (threshold if is_sequence(threshold) else [threshold])]
    if not thresholds:
        raise ValueError("threshold is empty; expected a number in [0, 1], or a sequence of them.")
    for value in thresholds:
        require_fraction(value, "threshold")
    return thresholds


def _to_logit(probability: float) -> float:
    if probability in (0, 1):
        return math.inf if probability else -math.inf
    return math.log(probability / (1 - probability))
