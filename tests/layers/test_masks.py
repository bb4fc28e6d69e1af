"""Masks, per-element confidence and reductions on `(B, ...)` tensors."""

import pytest
import torch
from torch.testing import assert_close

from ssp3d_layers import ConfidenceWeightedBrierLoss, SoftIoULoss, VoxelIoU, voxel_iou

pytestmark = pytest.mark.parametrize("shape", [(3, 40), (3, 2, 4, 3, 5)])


def make_inputs(shape):
    """Return logits, labels and a mask. Excluded elements are invalid, and sample 2 is excluded."""
    torch.manual_seed(0)
    mask = torch.rand(shape) > 0.4
    mask[2] = False
    logits = torch.randn(shape).masked_fill(~mask, torch.nan).requires_grad_()
    return logits, torch.randint(2, shape).masked_fill(~mask, 255), mask


@pytest.mark.parametrize("per_element", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_masked_brier_loss_matches_loop(shape, reduction, per_element):
    logits, target, mask = make_inputs(shape)
    confidence = torch.rand(shape if per_element else 3)
    errors = [
        confidence[i].expand(shape[1:])[mask[i]]
        * (logits[i][mask[i]].sigmoid() - target[i][mask[i]]).square()
        for i in range(2)
    ]
    expected = {
        "mean": (errors[0].mean() + errors[1].mean()) / 2,
        "sum": torch.cat(errors).sum(),
        "none": torch.zeros(shape).masked_scatter(mask, torch.cat(errors)),
    }[reduction]
    loss = ConfidenceWeightedBrierLoss(from_logits=True, reduction=reduction)
    actual = loss(logits, target, confidence, mask=mask)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(value.sum(), logits) for value in (actual, expected)))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_masked_soft_iou_loss_matches_loop(shape, reduction):
    logits, target, mask = make_inputs(shape)
    pairs = [(logits[i][mask[i]].sigmoid(), target[i][mask[i]]) for i in range(2)]
    losses = [1 - (p * t).sum() / (p + t - p * t).sum() for p, t in pairs]
    expected = {
        "mean": sum(losses) / 2,
        "sum": sum(losses),
        "none": torch.stack([*losses, torch.tensor(0.0)]),
    }[reduction]
    actual = SoftIoULoss(from_logits=True, reduction=reduction)(logits, target, mask=mask)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(value.sum(), logits) for value in (actual, expected)))


def test_masked_iou_ignores_excluded_elements_and_objects(shape):
    logits, target, mask = make_inputs(shape)
    pairs = [(logits[i][mask[i]].sigmoid() > 0.3, target[i][mask[i]] == 1) for i in range(2)]
    expected = torch.tensor([(p & t).sum() / (p | t).sum() for p, t in pairs] + [torch.nan])
    assert_close(voxel_iou(logits, target, mask=mask, from_logits=True), expected, equal_nan=True)
    metric = VoxelIoU()
    metric.update(logits.sigmoid(), target, mask=mask.byte().to_sparse())
    assert_close(metric.compute(), expected[:2].mean())


def test_invalid_mask_and_reduction_are_rejected(shape):
    values = torch.full(shape, 0.5)
    with pytest.raises(ValueError, match="mask has shape"):
        voxel_iou(values, values, mask=values[:1] > 0)
    with pytest.raises(ValueError, match=r"mask contains 0\.5"):
        voxel_iou(values, values, mask=values)
    with pytest.raises(ValueError, match="reduction is 'average'"):
        SoftIoULoss(reduction="average")


def test_confidence_of_excluded_sample_is_ignored(shape):
    logits, target, mask = make_inputs(shape)
    loss = ConfidenceWeightedBrierLoss(from_logits=True)
    actual = loss(logits, target, torch.tensor([1, 1, torch.nan]), mask=mask)
    assert_close(actual, loss(logits[:2], target[:2], mask=mask[:2]))
