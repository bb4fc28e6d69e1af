"""The teacher's momentum as a function of the step (§3.2)."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ssp3d_layers.checks import require_fraction, require_positive


def cosine_momentum(base: float, total_steps: int) -> Callable[[int], float]:
    """Create a cosine schedule for the `momentum` of `EMATeacher`.

    Args:
        base: the momentum at step 0, in [0, 1].
        total_steps: the step from which the momentum is 1.

    Returns:
        A picklable function from the step to the momentum.

    >>> schedule = cosine_momentum(0.9, total_steps=100)
    >>> [round(schedule(step), 3) for step in (0, 50, 100, 150)]
    [0.9, 0.95, 1.0, 1.0]
    """
    require_fraction(base, "base")
    require_positive(total_steps=total_steps)
    return _Cosine(base, total_steps)


@dataclass(frozen=True)
class _Cosine:
    """A closure cannot be pickled, and a partial in a class's body would become a method."""

    base: float
    total_steps: int

    def __call__(self, step: int) -> float:
        progress = min(step / self.total_steps, 1)
        return 1 - (1 - self.base) * (1 + math.cos(math.pi * progress)) / 2
