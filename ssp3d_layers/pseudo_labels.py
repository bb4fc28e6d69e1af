"""Hard pseudo-labels from the teacher's probabilities (Eq. 6)."""

import torch
from torch import Tensor

from ssp3d_layers.checks import (
    SIGMOID_HINT,
    THRESHOLD,
    as_dense,
    promote_to_float32,
    require_fraction,
    require_probabilities,
)


def binarize(
    probabilities: Tensor, threshold: float = THRESHOLD, *, validate_args: bool = True
) -> Tensor:
    """Convert probabilities to hard labels (Eq. 6).

    Args:
        probabilities: values in [0, 1], of any shape.
        threshold: a label is 1 strictly above this probability, and 0 elsewhere.
        validate_args: check the value range, which synchronizes with the device.

    Returns:
        Dense labels in the input's shape and dtype, without gradient.

    >>> binarize(torch.tensor([0.1, 0.3, 0.31]))
    tensor([0., 0., 1.])
    """
    probabilities = as_dense(probabilities, "probabilities")
    require_fraction(threshold, "threshold")
    if validate_args:
        require_probabilities(probabilities, "probabilities", SIGMOID_HINT)
    return torch.gt(promote_to_float32(probabilities), threshold).to(probabilities.dtype)
