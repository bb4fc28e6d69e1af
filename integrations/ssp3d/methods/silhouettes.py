"""The method `silhouettes`: predicted shapes must project onto the unlabelled images' masks."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from ssp3d.config.registry import MethodContext, MethodSettings, NonNegativeFloat
from ssp3d.config.settings import THRESHOLD
from ssp3d.errors import InputError
from ssp3d.methods.base import Method
from ssp3d.methods.step import Step
from ssp3d_layers import silhouette_loss, spare_thin_parts

# Silhouettes are projected at the occupancy threshold. At 0.5, shapes would grow thicker.
_THRESHOLD_LOGIT = math.log(THRESHOLD / (1 - THRESHOLD))
_MASK_SIZE = 32


@dataclass(frozen=True)
class SilhouetteSettings(MethodSettings):
    """The second stage, with a silhouette loss."""

    is_baseline = False
    uses_cameras = True
    supports_cuda_graphs = True

    silhouette_weight: NonNegativeFloat = 0.0
    """The weight of the silhouette loss."""

    def build_method(self, context: MethodContext) -> Method:
        if not context.statistics.has_silhouette_targets:
            return Recognition()
        view_count = context.statistics.unlabelled_view_count
        return SilhouetteConsistency(self.silhouette_weight, view_count)

    def find_unused_fields(self, context: MethodContext) -> dict[str, str]:
        cause = "no unlabelled object has a second view or a ground-truth mask"
        return {} if context.statistics.has_silhouette_targets else {"silhouette_weight": cause}

    def validate_new_run(self) -> None:
        if not self.silhouette_weight:
            raise InputError(
                "mutual.silhouette_weight: got 0; expected more for the method silhouettes. For "
                "pseudo-labels, choose the method ssp3d"
            )


class SilhouetteConsistency(Method):
    """A shape must match its image's mask, and the mask in another view of the same object.

    A single image has no second view to expose a wrong camera or mask. So it counts only with a
    ground-truth mask, its loss does not reach the camera, and it cannot erode thin parts.
    """

    def __init__(self, weight: float, view_count: int = 2) -> None:
        super().__init__()
        self.weight, self.unlabelled_views = weight, view_count

    def forward(self, step: Step) -> dict[str, Tensor]:
        images, strong = step.batch.unlabelled, step.strong()
        losses, _, output = step.supervise(step.pairs(), strong)
        assert output.cameras is not None, "silhouettes need cameras"
        object_count = len(images) // self.unlabelled_views  # rolling by it swaps the views
        is_multi_view = (images != images.roll(object_count, 0)).flatten(1).any(1)
        has_mask = step.has_mask(strong)
        masks = F.adaptive_avg_pool2d(strong.masks.float(), _MASK_SIZE)
        single_view_masks = spare_thin_parts(strong.masks, _MASK_SIZE)
        masks = masks.where(is_multi_view.view(-1, 1, 1, 1), single_view_masks)
        cameras = output.cameras.where(is_multi_view[:, None], output.cameras.detach())

        shapes = (output.logits - _THRESHOLD_LOGIT).sigmoid()
        comparisons = [(shapes, is_multi_view | ~step.batch.found_masks)]
        if self.unlabelled_views > 1:
            swapped = strong.mirror(strong.mirror(shapes).roll(object_count, 0))
            comparisons.append((swapped, is_multi_view))
        errors = [
            silhouette_loss(grids, cameras, masks, is_valid & has_mask, validate_args=False)
            for grids, is_valid in comparisons
        ]
        return losses | {"silhouette": self.weight * torch.stack(errors).mean()}


class Recognition(Method):
    """For single photos with predicted masks, which teach categories and the camera distribution.

    Their shapes get no loss: a predicted mask lacks occluded parts, and may include other objects.
    """

    def forward(self, step: Step) -> dict[str, Tensor]:
        strong = step.strong()
        return step.supervise(step.pairs(), strong, decode=False).losses
