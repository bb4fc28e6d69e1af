"""Mean IoU over a dataset (Eq. 13)."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ssp3d_layers.checks import (
    THRESHOLD,
    UNKNOWN_CATEGORY,
    as_categories,
    is_sequence,
    require_choice,
    require_known_categories,
    require_positive,
)
from ssp3d_layers.iou import as_thresholds, voxel_iou
from ssp3d_layers.metric_base import ShapeMetric

# IoUs are summed as integers, so that no order or split of the objects changes the result.
FIXED_POINT_ONE = 2**32


class VoxelIoU(ShapeMetric):
    """The mean of `voxel_iou` over all objects seen, on all ranks. An empty union scores 1.

    Args:
        threshold: one value, or a sequence of T, which adds a last axis of T to the result.
        num_categories: required to average by category.
        average: "sample" for the mean over objects; "category" for the mean over the categories
            seen; "none" for one mean per category, NaN where none was seen.
        from_logits: whether predictions are logits.
        validate_args: check the value ranges, which synchronizes with the device.
        kwargs: passed to `torchmetrics.Metric`.

    >>> metric = VoxelIoU(num_categories=2, average="none")
    >>> metric.update(torch.tensor([[0.9, 0.8], [0.9, 0.1]]), torch.ones(2, 2), categories=[0, 1])
    >>> metric.compute()
    tensor([1.0000, 0.5000])
    """

    is_differentiable = False
    higher_is_better = True
    plot_upper_bound = 1.0

    # One row per category, and a last one for objects of unknown category.
    total: Tensor
    count: Tensor

    def __init__(
        self,
        threshold: float | Sequence[float] = THRESHOLD,
        *,
        num_categories: int | None = None,
        average: Literal["sample", "category", "none"] = "sample",
        from_logits: bool = False,
        validate_args: bool = True,
        **kwargs: Any,
    ) -> None:
        thresholds = as_thresholds(threshold)
        require_choice(average, "average", ("sample", "category", "none"))
        if num_categories is not None:
            require_positive(num_categories=num_categories)
        elif average != "sample":
            raise ValueError(
                f"average={average!r} needs num_categories. For each object's IoU, use voxel_iou."
            )
        arguments = thresholds, num_categories, average, from_logits, validate_args
        super().__init__(arguments, **kwargs)
        self.thresholds = thresholds
        self.num_categories = num_categories
        self.average = average
        self.from_logits = from_logits
        self.validate_args = validate_args
        self._has_threshold_axis = is_sequence(threshold)
        row_count = (num_categories or 0) + 1
        self.add_state("total", torch.zeros(row_count, len(thresholds), dtype=torch.long), "sum")
        self.add_state("count", torch.zeros(row_count, dtype=torch.long), "sum")

    def update(
        self,
        prediction: Tensor,
        target: Tensor,
        categories: Tensor | Sequence[int] | None = None,
        *,
        mask: Tensor | None = None,
    ) -> None:
        """Accumulate a batch.

        Args:
            prediction: `(B, ...)` probabilities or logits.
            target: `(B, ...)` occupancy in [0, 1]; occupied above 0.5.
            categories: `(B,)` indices. Objects of category -1 count only in the mean over objects.
            mask: `(B, ...)` bool. Elements that are False are ignored, and so is an object
                without valid elements.
        """
        iou = voxel_iou(
            prediction,
            target,
            self.thresholds,
            mask=mask,
            from_logits=self.from_logits,
            validate_args=self.validate_args,
        )
        rows = self._get_state_rows(categories, len(iou), iou.device)
        fixed_point = (iou.nan_to_num(0) * FIXED_POINT_ONE).round().long()
        self.total = self.total.index_add(0, rows, fixed_point)
        self.count = self.count.index_add(0, rows, (~iou[:, 0].isnan()).long())

    def compute(self) -> Tensor:
        """Average the accumulated IoUs.

        Returns:
            A float32 scalar, or `(num_categories,)` with `average="none"`. A sequence of T
            thresholds adds a last axis of T.
        """
        if self.average == "sample":
            total, count = self.total.sum(0), self.count.sum()
        else:
            total, count = self.total[:-1], self.count[:-1, None]
        # Dividing integers would give the default dtype, which may be float16.
        mean = total.float() / count.float() / FIXED_POINT_ONE
        if self.average == "category":
            mean = mean.nanmean(0)
        return mean if self._has_threshold_axis else mean[..., 0]

    def _get_state_rows(
        self, categories: Tensor | Sequence[int] | None, batch_size: int, device: torch.device
    ) -> Tensor:
        unknown_row = len(self.count) - 1
        if categories is None and self.average != "sample":
            raise ValueError(
                f"categories is None; average={self.average!r} needs ({batch_size},) indices."
            )
        if categories is None or self.num_categories is None:
            return torch.full((batch_size,), unknown_row, device=device)
        categories = as_categories(categories, batch_size, device)
        if self.validate_args:
            require_known_categories(categories, self.num_categories)
        return torch.where(categories == UNKNOWN_CATEGORY, unknown_row, categories)
