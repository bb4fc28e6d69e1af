"""FixMatch (Sohn et al., 2020), as in the appendix §3."""

from dataclasses import dataclass

from torch import Tensor

from ssp3d.config.registry import Fraction, MethodContext, MethodSettings
from ssp3d.config.settings import THRESHOLD
from ssp3d.methods.base import Method
from ssp3d.methods.step import Step, compute_cross_entropy
from ssp3d_layers import binarize


@dataclass(frozen=True)
class FixMatchSettings(MethodSettings):
    """The second stage, with FixMatch."""

    supports_cuda_graphs = True

    threshold: Fraction = THRESHOLD
    """The probability at which pseudo-labels are binarized."""

    def build_method(self, context: MethodContext) -> Method:
        return FixMatch(self.threshold)


class FixMatch(Method):
    """The student's own hard prediction for a weak view is its label for a strong one."""

    def __init__(self, threshold: float = THRESHOLD) -> None:
        super().__init__()
        self.threshold = threshold

    def forward(self, step: Step) -> dict[str, Tensor]:
        predicted, strong = step.predict(step.student, step.weak()), step.strong()
        labels = strong.mirror(binarize(predicted, self.threshold, validate_args=False))
        losses, _, output = step.supervise(step.pairs(), strong)
        return losses | {"unsupervised": compute_cross_entropy(output.logits, labels).mean()}
