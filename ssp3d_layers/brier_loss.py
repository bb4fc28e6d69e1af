"""The unsupervised loss (Eq. 11)."""

from torch import Tensor, nn

from ssp3d_layers.checks import (
    as_dense,
    as_elementwise,
    as_probability_pair,
    require_choice,
    require_probabilities,
)
from ssp3d_layers.reduction import REDUCTIONS, Reduction, average_elements, average_losses


def confidence_weighted_brier_loss(
    prediction: Tensor,
    target: Tensor,
    confidence: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    reduction: Reduction = "mean",
    from_logits: bool = False,
    validate_args: bool = True,
) -> Tensor:
    """Compute the squared error, weighted by confidence (Eq. 11).

    Args:
        prediction: `(B, ...)` probabilities, or logits with `from_logits`.
        target: `(B, ...)` hard or soft labels in [0, 1].
        confidence: `(B,)` or per-element weights in [0, 1], or None for ones. They are detached,
            because the loss could otherwise be minimized by lowering them.
        mask: `(B, ...)` bool. Elements that are False are ignored.
        reduction: "mean" averages each sample's valid elements, then the samples that have any;
            "sum" adds all elements; "none" keeps them.
        from_logits: apply a sigmoid to `prediction`.
        validate_args: check the value ranges, which synchronizes with the device.

    Returns:
        A scalar in at least float32, or the shape of `prediction` with `reduction="none"`.

    >>> import torch
    >>> prediction, target = torch.full((2, 4, 4, 4), 0.5), torch.ones(2, 4, 4, 4)
    >>> confidence_weighted_brier_loss(prediction, target, torch.tensor([1.0, 0.0]))
    tensor(0.1250)
    """
    require_choice(reduction, "reduction", REDUCTIONS)
    prediction, target, mask = as_probability_pair(
        prediction, target, mask, from_logits, validate_args
    )
    errors = (prediction - target).square()
    if confidence is not None:
        confidence = _as_confidence(confidence, prediction, mask, validate_args)
        if confidence.ndim > 1:
            errors = errors * confidence
        elif reduction == "mean":  # B multiplications instead of one per element
            return average_losses(average_elements(errors, mask) * confidence, mask)
        else:
            errors = errors * confidence.reshape(-1, *[1] * (errors.ndim - 1))
    if reduction == "mean":
        return average_losses(average_elements(errors, mask), mask)
    return errors.sum() if reduction == "sum" else errors


class ConfidenceWeightedBrierLoss(nn.Module):
    """`confidence_weighted_brier_loss` as a module.

    Args:
        from_logits: apply a sigmoid to the prediction.
        validate_args: check the value ranges, which synchronizes with the device.
        reduction: "mean", "sum" or "none".

    >>> import torch
    >>> loss = ConfidenceWeightedBrierLoss(reduction="none")
    >>> loss(torch.tensor([[0.5, 0.5]]), torch.ones(1, 2), mask=torch.tensor([[True, False]]))
    tensor([[0.2500, 0.0000]])
    """

    def __init__(
        self, from_logits: bool = False, validate_args: bool = True, reduction: Reduction = "mean"
    ) -> None:
        super().__init__()
        require_choice(reduction, "reduction", REDUCTIONS)
        self.from_logits = from_logits
        self.validate_args = validate_args
        self.reduction = reduction

    def forward(
        self,
        prediction: Tensor,
        target: Tensor,
        confidence: Tensor | None = None,
        *,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Compute the loss.

        Args:
            prediction: `(B, ...)` probabilities or logits.
            target: `(B, ...)` labels in [0, 1].
            confidence: `(B,)` or per-element weights in [0, 1].
            mask: `(B, ...)` bool. Elements that are False are ignored.

        Returns:
            A scalar, or the shape of `prediction` with `reduction="none"`.
        """
        return confidence_weighted_brier_loss(
            prediction,
            target,
            confidence,
            mask=mask,
            reduction=self.reduction,
            from_logits=self.from_logits,
            validate_args=self.validate_args,
        )


def _as_confidence(
    confidence: Tensor, prediction: Tensor, mask: Tensor | None, validate_args: bool
) -> Tensor:
    """Return detached weights, of shape `(B,)` or that of `prediction`."""
    confidence = as_dense(confidence, "confidence").detach()
    if confidence.shape != (len(prediction),):
        hint = f"({len(prediction)},), one value per sample, or "
        confidence = as_elementwise(confidence, "confidence", prediction, hint)
        if mask is not None:
            confidence = confidence.masked_fill(~mask, 0)
    elif mask is not None:
        confidence = confidence.masked_fill(~mask.flatten(1).any(1), 0)
    if validate_args:
        require_probabilities(confidence, "confidence", " Use score(), not the logits.")
    return confidence
