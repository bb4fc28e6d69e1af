"""Mean Teacher (Tarvainen and Valpola, 2017), as in the appendix §3."""

import math
from dataclasses import dataclass

from torch import Tensor

from ssp3d.config.registry import Fraction, MethodContext, MethodSettings, NonNegativeFloat
from ssp3d.methods.base import Method
from ssp3d.methods.step import Step, compute_brier_loss

_RAMP_FRACTION = 80 / 250  # of the epochs


@dataclass(frozen=True)
class MeanTeacherSettings(MethodSettings):
    """The second stage, with Mean Teacher."""

    weight: NonNegativeFloat = 5.0
    """The weight of the unsupervised loss (Eq. 12)."""
    momentum: Fraction = 0.9996
    """The teacher's momentum at the first step (Eq. 8)."""

    def build_method(self, context: MethodContext) -> Method:
        return MeanTeacher(self.weight, None if context.average_weights else self.momentum)

    def find_unused_fields(self, context: MethodContext) -> dict[str, str]:
        return {"momentum": "average_weights sets the momentum"} if context.average_weights else {}


class MeanTeacher(Method):
    """The student matches the teacher's soft prediction, with a weight that ramps up."""

    def __init__(self, weight: float = 5.0, momentum: float | None = 0.9996) -> None:
        super().__init__()
        self.weight, self.momentum = weight, momentum

    def forward(self, step: Step) -> dict[str, Tensor]:
        targets, strong = step.predict(step.teacher, step.weak()), step.strong()
        losses, _, output = step.supervise(step.pairs(), strong)
        ramp = math.exp(-5 * (1 - min(1, step.progress / _RAMP_FRACTION)) ** 2)
        consistency = compute_brier_loss(output.logits, strong.mirror(targets))
        return losses | {"unsupervised": ramp * self.weight * consistency}
