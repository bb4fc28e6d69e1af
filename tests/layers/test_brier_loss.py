import pytest
import torch
from torch.testing import assert_close

from ssp3d_layers import ConfidenceWeightedBrierLoss, binarize, confidence_weighted_brier_loss


@pytest.mark.parametrize("from_logits", [False, True])
def test_loss_and_gradients_match_equation_11(from_logits):
    torch.manual_seed(0)
    logits = torch.randn(3, 2, 3, 4, requires_grad=True)
    target = torch.rand(3, 2, 3, 4) > 0.5
    confidence = torch.tensor([0.0, 0.2, 1.0], requires_grad=True)
    expected = sum(
        confidence[i] * ((logits[i].sigmoid() - target[i].float()) ** 2).mean() for i in range(3)
    )
    prediction = logits if from_logits else logits.sigmoid()
    loss = ConfidenceWeightedBrierLoss(from_logits)(prediction, target, confidence)
    assert_close(loss, expected / 3)
    loss.backward()
    assert_close(logits.grad, torch.autograd.grad(expected / 3, logits)[0])
    assert confidence.grad is None


def test_loss_has_gradient_for_saturated_half_precision_logits():
    logits = torch.full((1, 2, 2, 2), 8.0, dtype=torch.bfloat16, requires_grad=True)
    confidence_weighted_brier_loss(logits, torch.zeros(1, 2, 2, 2), from_logits=True).backward()
    assert (logits.grad > 0).all()


def test_loss_rejects_invalid_input():
    loss, half = ConfidenceWeightedBrierLoss(), torch.full((2, 2, 2, 2), 0.5)
    with pytest.raises(ValueError, match=r"from -0\.5 to -0\.5.*from_logits=True"):
        loss(-half, half)
    with pytest.raises(ValueError, match="prediction contains NaN"):
        loss(half * torch.nan, half)
    with pytest.raises(ValueError, match="target has values from 2 to 2"):
        loss(half, 4 * half)
    with pytest.raises(ValueError, match=r"target \(1, 2, 2, 2\)"):
        loss(half, half[:1])
    with pytest.raises(ValueError, match=r"confidence has shape \(2, 1\)"):
        loss(half, half, torch.ones(2, 1))
    with pytest.raises(ValueError, match="confidence has values from -3 to 1"):
        loss(half, half, torch.tensor([-3.0, 1.0]))


def test_binarize_does_not_round_the_threshold():
    just_above = torch.tensor([0.3], dtype=torch.bfloat16)  # 0.30078
    assert_close(binarize(just_above), torch.ones_like(just_above))


def test_binarize_rejects_logits():
    with pytest.raises(ValueError, match="Apply a sigmoid"):
        binarize(torch.tensor([-1.0, 2.0]))


def test_mask_and_confidence_may_omit_only_channel_axis():
    grids, images = torch.full((2, 4, 4, 4), 0.5), torch.ones(2, 4, 4, dtype=torch.bool)
    loss = ConfidenceWeightedBrierLoss(reduction="sum")
    with pytest.raises(ValueError, match=r"mask has shape \(2, 4, 4\)"):
        loss(grids, grids, mask=images)
    with pytest.raises(ValueError, match=r"confidence has shape \(2, 4, 4\)"):
        loss(grids, grids, images)
    channels, mask = torch.ones(2, 3, 4, 4, 4), torch.zeros(2, 4, 4, 4, dtype=torch.bool)
    mask[0, 1, 2, 3] = True
    assert loss(channels, 0 * channels, grids, mask=mask) == 3 * 0.5
