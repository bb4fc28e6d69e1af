"""What a method works with in one training step, and the losses on logits that methods share."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ssp3d.data.batches import Batch
from ssp3d.images.preprocessing import has_no_mask
from ssp3d.methods.batch_transform import BatchTransform, LabelledBatch, UnlabelledBatch
from ssp3d.models.base import Model, ModelOutput, as_model, compute_camera_losses
from ssp3d.runtime.rng import RandomGenerator
from ssp3d.synthesis.corruption import OOD_CATEGORY
from ssp3d_layers import (
    UNKNOWN_CATEGORY,
    CameraFinder,
    ShapeNaturalnessDiscriminator,
    confidence_weighted_brier_loss,
    soft_iou_loss,
)


class StudentPass(NamedTuple):
    losses: dict[str, Tensor]  # on the labelled samples, with the network's own
    labelled: ModelOutput
    unlabelled: ModelOutput


@dataclass(frozen=True)
class Step:
    """This rank's batch, the networks and the augmentations. No call synchronizes the device.

    Attributes:
        batch: the images as they were loaded, `(B, 4, S, S)` uint8.
        student: the network that is trained.
        teacher: the student's moving average, or the student if the stage keeps none.
        discriminator: None if `adversarial_weight` is 0.
        progress: the fraction of the stage that is done.
        rng: like torch's global generator, it depends only on seed, stage, step and rank.
        transform: builds the results of `pairs`, `weak` and `strong`.
        iou_weight: the weight of the soft IoU term in `reconstruction_loss`.
        camera_finder: predicts the cameras for a student that returns none.
    """

    batch: Batch
    student: nn.Module
    teacher: nn.Module
    discriminator: ShapeNaturalnessDiscriminator | None
    progress: float
    rng: RandomGenerator
    transform: BatchTransform
    iou_weight: float = 0.0
    camera_finder: CameraFinder | None = None

    @property
    def student_reads_truth(self) -> bool:
        """Whether it overrides `Model.estimate`, and so may have losses that need the labels."""
        return type(as_model(self.student)).estimate is not Model.estimate

    def pairs(self) -> LabelledBatch:
        """Sample the labelled batch.

        Returns:
            The `images` `(L, C, H, W)`, strongly augmented or synthetic, their `categories` `(L,)`
            and their `truth`.
        """
        return self.transform.build_labelled_batch(self.batch, self.rng)

    def weak(self) -> UnlabelledBatch:
        """Augment the unlabelled images weakly.

        Returns:
            The `images` `(U, C, H, W)`, their `categories` `(U,)` and `masks` `(U, 1, H, W)`.
        """
        batch = self.batch
        return self.transform.augment_weakly(
            batch.unlabelled, batch.unlabelled_categories, self.rng
        )

    def strong(self, copies: int = 1) -> UnlabelledBatch:
        """Augment the unlabelled images strongly, which flips half of them.

        Args:
            copies: the number of independently augmented copies of the batch to concatenate.

        Returns:
            As `weak`, with `copies` × U rows.
        """
        images = self.batch.unlabelled.repeat(copies, 1, 1, 1)
        categories = self.batch.unlabelled_categories.repeat(copies)
        return self.transform.augment_strongly(images, categories, self.rng)

    def has_mask(self, pictures: UnlabelledBatch) -> Tensor:
        """Tell which images came with a mask. That of any other is a rectangle.

        Args:
            pictures: from `weak` or `strong`.

        Returns:
            `(U,)` bool.
        """
        return ~has_no_mask(pictures.masks)

    def predict(self, network: nn.Module, pictures: UnlabelledBatch) -> Tensor:
        """Predict without gradient.

        Args:
            network: `teacher` or `student`.
            pictures: from `weak` or `strong`.

        Returns:
            Probabilities `(U, N, N, N)`.
        """
        # Autocast would cache the student's cast weights without their gradient.
        device_type = pictures.images.device.type
        is_mixed = torch.is_autocast_enabled(device_type)
        with torch.no_grad(), torch.autocast(device_type, enabled=is_mixed, cache_enabled=False):
            return self.logits(network, pictures.images, pictures.categories).sigmoid()

    def logits(self, network: nn.Module, images: Tensor, categories: Tensor) -> Tensor:
        """Run a network on inputs of your own.

        Args:
            network, images, categories: as for `output`.

        Returns:
            Float32 logits `(B, N, N, N)`.
        """
        return self.output(network, images, categories).logits

    def output(self, network: nn.Module, images: Tensor, categories: Tensor) -> ModelOutput:
        """Run a network on inputs of your own.

        Args:
            network: `teacher` or `student`.
            images: `(B, C, H, W)`, normalized.
            categories: `(B,)` indices.

        Returns:
            The logits, with any cameras and those of the network's losses that need no labels.
        """
        return as_model(network).estimate(images, categories, None)

    def supervise(
        self, pairs: LabelledBatch, unlabelled: UnlabelledBatch | None = None, decode: bool = True
    ) -> StudentPass:
        """Run the student once, on the labelled and any unlabelled images.

        Args:
            pairs: from `pairs`.
            unlabelled: from `weak` or `strong`.
            decode: if False, the network may give the unlabelled images cameras but no logits.

        Returns:
            The labelled samples' `losses`, and the `labelled` and `unlabelled` outputs.
        """
        parts = [(pairs.images, pairs.categories, pairs.truth.categories)]
        if unlabelled is not None:
            parts.append((unlabelled.images, unlabelled.categories, unlabelled.true_categories))
        labelled_count, total_count = len(pairs.images), sum(len(part[0]) for part in parts)
        if pairs.ood_images is not None:
            unknown = pairs.categories.new_full((len(pairs.ood_images),), UNKNOWN_CATEGORY)
            parts.append((pairs.ood_images, unknown, torch.full_like(unknown, OOD_CATEGORY)))
        images, categories, true_categories = map(torch.cat, zip(*parts, strict=True))
        decoded_count = total_count if decode else labelled_count
        truth = pairs.truth._replace(categories=true_categories, decoded=decoded_count)
        output = as_model(self.student).estimate(images, categories, truth)
        if self.camera_finder is not None:
            output = output._replace(**self.camera_finder(images)._asdict())
            camera_losses = compute_camera_losses(output, truth)
            output = output._replace(losses={**output.losses, **camera_losses})

        labelled_output = _select_rows(output, slice(labelled_count))
        unlabelled_output = _select_rows(output, slice(labelled_count, total_count))
        if unlabelled is not None and unlabelled_output.cameras is not None:
            self.transform.record_cameras(unlabelled_output.cameras, unlabelled.true_categories)
        reconstruction = self.reconstruction_loss(labelled_output.logits, truth.grids)
        losses = {**output.losses, "reconstruction": reconstruction}
        return StudentPass(losses, labelled_output, unlabelled_output)

    def reconstruction_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Compute Eq. 9, plus the soft IoU loss if the run has an `iou_weight`.

        Args:
            logits, targets: `(B, N, N, N)`; the targets in [0, 1].

        Returns:
            A scalar.
        """
        loss = compute_cross_entropy(logits, targets).mean()
        if self.iou_weight:
            iou_loss = soft_iou_loss(logits, targets, from_logits=True, validate_args=False)
            return loss + self.iou_weight * iou_loss
        return loss


def compute_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Eq. 9 for each sample: `(B,)`."""
    losses = F.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="none")
    return losses.mean((1, 2, 3))


def compute_brier_loss(logits: Tensor, targets: Tensor, confidence: Tensor | None = None) -> Tensor:
    """Eq. 11, without the range checks, which would synchronize the device."""
    return confidence_weighted_brier_loss(
        logits, targets, confidence, from_logits=True, validate_args=False
    )


def _select_rows(output: ModelOutput, rows: slice) -> ModelOutput:
    cameras, azimuth_logits = (
        x if x is None else x[rows] for x in (output.cameras, output.azimuth_logits)
    )
    return ModelOutput(output.logits[rows], cameras, azimuth_logits)
