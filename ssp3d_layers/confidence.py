"""A label-free estimate of a prediction's IoU."""

from torch import Tensor

from ssp3d_layers.checks import THRESHOLD, as_dense, promote_to_float32
from ssp3d_layers.iou_loss import soft_iou
from ssp3d_layers.pseudo_labels import binarize


def expected_iou(
    probabilities: Tensor, threshold: float = THRESHOLD, *, validate_args: bool = True
) -> Tensor:
    """Compute the soft IoU of probabilities with their own binarization.

    If the probabilities are calibrated, this estimates the true IoU without a label.

    Args:
        probabilities: `(B, ...)` in [0, 1].
        threshold: an element is occupied strictly above this probability.
        validate_args: check the value range, which synchronizes with the device.

    Returns:
        `(B,)` in at least float32; 0 where the binarization is empty.

    >>> import torch
    >>> expected_iou(torch.tensor([[1.0, 0.0], [0.5, 0.5]]))
    tensor([1.0000, 0.5000])
    """
    probabilities = promote_to_float32(as_dense(probabilities, "probabilities"))
    return soft_iou(probabilities, binarize(probabilities, threshold, validate_args=validate_args))
