"""The behavior that the torchmetrics metrics of this package share."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric


class ShapeMetric(Metric):
    """A plottable metric whose state is never cast, nor shared with one configured differently."""

    full_state_update = False
    plot_lower_bound = 0.0

    def __init__(self, arguments: tuple[object, ...], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # MetricCollection merges metrics permanently if their states have equal names, and equal
        # values after the first batch. A state named after the arguments prevents that.
        description = repr((type(self).__qualname__, arguments)).encode()
        self._arguments_state = f"arguments_{hashlib.sha256(description).hexdigest()[:16]}"
        self.add_state(self._arguments_state, torch.zeros(1, dtype=torch.long), "sum")

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Plot results with matplotlib.

        Args:
            val: one result, or a sequence of results over time. By default, `compute()`.
            ax: the axes to draw on. By default, those of a new figure.

        Returns:
            The figure and the axes.
        """
        # torchmetrics plots one series per element of a vector, so categories × thresholds flatten.
        val = self.compute() if val is None else val
        if isinstance(val, Tensor):
            return self._plot(val.flatten(), ax)
        return self._plot([result.flatten().squeeze(0) for result in val], ax)

    def persistent(self, mode: bool = False) -> None:
        """Set whether `state_dict` includes the accumulated totals.

        Args:
            mode: True to include them.
        """
        super().persistent(mode)
        self._persistent[self._arguments_state] = False

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> nn.Module:
        # A parent's `.to(torch.float16)` would otherwise round the totals, or overflow them.
        def move_tensor(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

        return super()._apply(move_tensor, *args, **kwargs)
