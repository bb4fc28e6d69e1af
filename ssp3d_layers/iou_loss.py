"""A differentiable IoU. Added to cross entropy, it gives thin shapes more weight."""

from torch import Tensor, nn

from ssp3d_layers.checks import (
    as_matching_pair,
    as_probability_pair,
    promote_to_float32,
    require_choice,
)
from ssp3d_layers.reduction import REDUCTIONS, Reduction, average_losses


def soft_iou(first: Tensor, second: Tensor) -> Tensor:
    """Compute each sample's IoU on soft values.

    Args:
        first: `(B, ...)` values in [0, 1].
        second: values of the same shape. A singleton channel axis may differ.

    Returns:
        `(B,)` in at least float32; 0 where both samples are empty.

    >>> import torch
    >>> soft_iou(torch.tensor([[1.0, 0.5]]), torch.tensor([[1.0, 1.0]]))
    tensor([0.7500])
    """
    first, second = as_matching_pair(first, second, ("first", "second"))
    first, second = promote_to_float32(first.flatten(1)), promote_to_float32(second.flatten(1))
    intersection = (first * second).sum(1)
    return intersection / (first.sum(1) + second.sum(1) - intersection).clamp(min=1e-6)


def soft_iou_loss(
    prediction: Tensor,
    target: Tensor,
    *,
    mask: Tensor | None = None,
    reduction: Reduction = "mean",
    from_logits: bool = False,
    validate_args: bool = True,
) -> Tensor:
    """Compute one minus each sample's `soft_iou`.

    Args:
        prediction: `(B, ...)` probabilities, or logits with `from_logits`.
        target: `(B, ...)` hard or soft labels in [0, 1].
        mask: `(B, ...)` bool. Elements that are False are ignored. A sample without valid
            elements has a loss of 0 and is excluded from the mean.
        reduction: "mean", "sum" or "none", over the samples.
        from_logits: apply a sigmoid to `prediction`.
        validate_args: check the value ranges, which synchronizes with the device.

    Returns:
        A scalar in at least float32, or `(B,)` with `reduction="none"`.

    >>> import torch
    >>> soft_iou_loss(torch.full((2, 4, 4, 4), 0.75), torch.ones(2, 4, 4, 4))
    tensor(0.2500)
    """
    require_choice(reduction, "reduction", REDUCTIONS)
    prediction, target, mask = as_probability_pair(
        prediction, target, mask, from_logits, validate_args
    )
    losses = 1 - soft_iou(prediction, target)
    if reduction == "mean":
        return average_losses(losses, mask)
    if mask is not None:
        losses = losses * mask.flatten(1).any(1)
    return losses.sum() if reduction == "sum" else losses


class SoftIoULoss(nn.Module):
    """`soft_iou_loss` as a module.

    Args:
        from_logits: apply a sigmoid to the prediction.
        validate_args: check the value ranges, which synchronizes with the device.
        reduction: "mean", "sum" or "none".

    >>> import torch
    >>> SoftIoULoss(reduction="none")(torch.full((2, 8), 0.75), torch.ones(2, 8))
    tensor([0.2500, 0.2500])
    """

    def __init__(
        self, from_logits: bool = False, validate_args: bool = True, reduction: Reduction = "mean"
    ) -> None:
        super().__init__()
        require_choice(reduction, "reduction", REDUCTIONS)
        self.from_logits, self.validate_args, self.reduction = from_logits, validate_args, reduction

    def forward(self, prediction: Tensor, target: Tensor, *, mask: Tensor | None = None) -> Tensor:
        """Compute the loss.

        Args:
            prediction: `(B, ...)` probabilities or logits.
            target: `(B, ...)` labels in [0, 1].
            mask: `(B, ...)` bool. Elements that are False are ignored.

        Returns:
            A scalar, or `(B,)` with `reduction="none"`.
        """
        return soft_iou_loss(
            prediction,
            target,
            mask=mask,
            reduction=self.reduction,
            from_logits=self.from_logits,
            validate_args=self.validate_args,
        )
