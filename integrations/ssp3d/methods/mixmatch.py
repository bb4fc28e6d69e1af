"""MixMatch (Berthelot et al., 2019), as in the appendix §3."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ssp3d.config.registry import MethodContext, MethodSettings, NonNegativeFloat
from ssp3d.methods.base import Method
from ssp3d.methods.step import Step, compute_brier_loss

_COPY_COUNT, _MIXUP_ALPHA = 3, 0.75


@dataclass(frozen=True)
class MixMatchSettings(MethodSettings):
    """The second stage, with MixMatch."""

    weight: NonNegativeFloat = 5.0
    """The weight of the unsupervised loss."""

    def build_method(self, context: MethodContext) -> Method:
        return MixMatch(self.weight)


class MixMatch(Method):
    """Labels are the mean prediction over three strong copies; then all samples get mixup."""

    def __init__(self, weight: float = 5.0) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, step: Step) -> dict[str, Tensor]:
        pairs, copies, count = step.pairs(), step.strong(_COPY_COUNT), len(step.batch.unlabelled)
        predicted = copies.mirror(step.predict(step.student, copies))
        mean = predicted.unflatten(0, (_COPY_COUNT, -1)).mean(0)
        labels = copies.mirror(mean.repeat(_COPY_COUNT, 1, 1, 1))

        images = torch.cat([pairs.images, copies.images[:count]])
        targets = torch.cat([pairs.truth.grids, labels[:count]])
        partners = step.rng.sample_permutations(len(images))
        ratio = torch.distributions.Beta(_MIXUP_ALPHA, _MIXUP_ALPHA).sample().item()
        images, targets = (x.lerp(x[partners], min(ratio, 1 - ratio)) for x in (images, targets))

        categories = torch.cat([pairs.categories, copies.categories[:count]])
        logits, cameras, _, losses = step.output(step.student, images, categories)
        if cameras is not None or step.student_reads_truth:  # these losses need unmixed samples
            losses = step.supervise(pairs).losses
        return dict(losses) | {
            "reconstruction": step.reconstruction_loss(logits[:-count], targets[:-count]),
            "unsupervised": self.weight * compute_brier_loss(logits[-count:], targets[-count:]),
        }
