"""Reductions shared by the losses."""

from typing import Literal

from torch import Tensor

Reduction = Literal["mean", "sum", "none"]
REDUCTIONS = ("mean", "sum", "none")


def average_losses(losses: Tensor, mask: Tensor | None = None) -> Tensor:
    """Average `(B,)` losses over the samples that have a valid element in `mask` `(B, ...)`.

    Without such samples the result is 0, with zero gradients, instead of NaN.
    """
    if mask is None:
        return losses.mean() if losses.numel() else losses.sum()
    is_valid = mask.flatten(1).any(1)
    return (losses * is_valid).sum() / is_valid.sum().clamp(min=1)


def average_elements(values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Average `(B, ...)` values to `(B,)`. They must be zero wherever `mask` is False."""
    dims = tuple(range(1, values.ndim))
    if not dims:
        return values
    return values.mean(dims) if mask is None else values.sum(dims) / mask.sum(dims).clamp(min=1)
