"""Chamfer distance and F-score as torchmetrics metrics."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ssp3d_layers.checks import is_sequence
from ssp3d_layers.metric_base import ShapeMetric
from ssp3d_layers.point_metrics import as_distance_thresholds, chamfer_distance, f_score
from ssp3d_layers.reduction import average_losses


class _SurfaceMetric(ShapeMetric):
    """The mean of a per-object function of two point clouds. Its state follows their device."""

    total: Tensor
    count: Tensor
    _forward_cache: Any

    def __init__(self, arguments: tuple[object, ...], shape: Sequence[int], **kwargs: Any) -> None:
        super().__init__(arguments, **kwargs)
        if self.dist_sync_on_step:
            raise ValueError(
                "dist_sync_on_step is True; expected False, because a call returns this rank's "
                "result. compute() averages over all ranks."
            )
        self.add_state("total", torch.zeros(shape, dtype=torch.float32), "sum")
        self.add_state("count", torch.zeros((), dtype=torch.long), "sum")

    def update(self, prediction: Tensor, target: Tensor) -> None:
        """Accumulate a batch.

        Args:
            prediction: `(B, P, 3)` points.
            target: `(B, Q, 3)` points.
        """
        self._accumulate_values(self._compute_values(prediction, target))

    def compute(self) -> Tensor:
        """Average over all objects seen, on all ranks.

        Returns:
            A float32 scalar, or `(T,)` for a sequence of T thresholds.
        """
        return self.total / self.count

    def _compute_values(self, prediction: Tensor, target: Tensor) -> Tensor:
        raise NotImplementedError

    def _accumulate_values(self, values: Tensor) -> None:
        self.total = self.total.to(values.device) + values.detach().float().sum(0)
        self.count = self.count.to(values.device) + len(values)
        marker = getattr(self, self._arguments_state)
        setattr(self, self._arguments_state, marker.to(values.device))

    def _evaluate_batch(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Replace `Metric.forward`, which neither compiles nor returns per-object values."""
        values = self._compute_values(prediction, target)
        if torch.compiler.is_exporting() or torch._C._are_functorch_transforms_active():
            return values  # these tensors are invalid outside the transform
        self._accumulate_values(values)
        self._computed, self._forward_cache = None, values.detach().mean(0)
        # Reading the counter would recompile the graph at every call.
        self._update_count = 1 if torch.compiler.is_compiling() else self._update_count + 1
        return values


class ChamferDistance(_SurfaceMetric):
    """The mean `chamfer_distance`: a loss when called, and a torchmetrics `Metric`.

    Args:
        squared: square the distances before averaging.
        kwargs: passed to `torchmetrics.Metric`.

    >>> metric = ChamferDistance()
    >>> metric.update(torch.zeros(1, 1, 3), torch.tensor([[[1.0, 0, 0], [3.0, 0, 0]]]))
    >>> metric.compute()
    tensor(3.)
    """

    is_differentiable = True
    higher_is_better = False

    def __init__(self, squared: bool = False, **kwargs: Any) -> None:
        super().__init__((squared,), (), **kwargs)
        self.squared = squared

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Evaluate and accumulate a batch.

        Args:
            prediction: `(B, P, 3)` points.
            target: `(B, Q, 3)` points.

        Returns:
            The batch's mean, with gradients for both clouds.
        """
        return average_losses(self._evaluate_batch(prediction, target))

    def _compute_values(self, prediction: Tensor, target: Tensor) -> Tensor:
        return chamfer_distance(prediction, target, squared=self.squared)


class FScore(_SurfaceMetric):
    """`f_score` as a torchmetrics `Metric`. It has no gradient.

    Args:
        threshold: a distance in the clouds' units, or a sequence of T.
        kwargs: passed to `torchmetrics.Metric`.

    >>> metric = FScore([2, 4])
    >>> metric.update(torch.zeros(1, 1, 3), torch.tensor([[[1.0, 0, 0], [3.0, 0, 0]]]))
    >>> metric.compute()
    tensor([0.6667, 1.0000])
    """

    is_differentiable = False
    higher_is_better = True
    plot_upper_bound = 1.0

    def __init__(self, threshold: float | Sequence[float] = 0.01, **kwargs: Any) -> None:
        distances = as_distance_thresholds(threshold)
        shape = (len(distances),) if is_sequence(threshold) else ()
        super().__init__((distances,), shape, **kwargs)
        self.threshold = threshold

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Evaluate and accumulate a batch.

        Args:
            prediction: `(B, P, 3)` points.
            target: `(B, Q, 3)` points.

        Returns:
            Each object's score: `(B,)`, or `(B, T)` for a sequence of thresholds.
        """
        return self._evaluate_batch(prediction, target)

    def _compute_values(self, prediction: Tensor, target: Tensor) -> Tensor:
        return f_score(prediction, target, self.threshold)
