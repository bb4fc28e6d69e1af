"""A semi-supervised method of your own: pseudo-labels for the confident voxels alone.

    python examples/own_method.py [OUT]

Stop it at any time, and run it again: it resumes.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import ssp3d


class ConfidentVoxels(ssp3d.Method):
    """The confidence threshold follows the moving average of the teacher's confidence."""

    momentum = 0.95  # gives `step.teacher`, which is also the model that is saved
    threshold: Tensor

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        self.weight = weight
        self.register_buffer("threshold", torch.tensor(0.5))  # saved, and shared by devices

    def forward(self, step: ssp3d.Step) -> dict[str, Tensor]:
        predicted = step.predict(step.teacher, step.weak())  # (B, N, N, N), without gradient
        strong = step.strong()
        predicted = strong.mirror(predicted)  # a flipped image shows the mirrored shape
        confidence = torch.maximum(predicted, 1 - predicted)
        self.threshold.lerp_(confidence.mean(), 0.05)

        losses, _, output = step.supervise(step.pairs(), strong)
        is_confident = (confidence >= self.threshold).float()
        loss = F.binary_cross_entropy_with_logits(output.logits, predicted.round(), is_confident)
        return losses | {"unsupervised": self.weight * loss}


if __name__ == "__main__":
    out = Path(sys.argv[1] if sys.argv[1:] else "runs/own-method")
    ssp3d.write_furniture(out / "furniture", per_category=40, labelled_ratio=0.2)
    # `ssp3d.fit(network, labelled, unlabelled, method=...)` takes it too.
    results = ssp3d.train(
        "demo",
        out / "furniture",
        out,
        method=ConfidentVoxels(),
        warmup_steps=60,
        mutual_steps=40,
        hardware={"checkpoint_seconds": 5},
    )
    print(f"Test IoU: {results['iou']:.3f}; after the warm-up, {results['warmup_iou']:.3f}")
