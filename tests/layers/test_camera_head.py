import pytest
import torch
from torch.testing import assert_close

from ssp3d_layers import CameraHead, CameraLoss

CAMERAS = torch.tensor([[0.05, 0.3, 0.2, 0.6, 0.1, -0.1, 0.2], [2.0, 0.6, 0.4, 0.9, 0, 0.05, 0]])


@pytest.mark.parametrize("roll", [False, True])
def test_head_converges_to_dominant_azimuth_mode(roll):
    opposite = CAMERAS + torch.tensor([torch.pi, 0, 0, 0, 0, 0, 0])
    head, features, loss = CameraHead(2, roll=roll), torch.eye(2), CameraLoss()
    head.bias.data[head.bins + 1] = (
        5  # a perspective beyond its limit must still receive a gradient
    )
    optimizer = torch.optim.Adam(head.parameters())
    for step in range(300):
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / 300)
        optimizer.zero_grad()
        cameras, logits = head(features)
        (2 * loss(cameras, CAMERAS, logits) + loss(cameras, opposite, logits)).backward()
        optimizer.step()
    assert_close(head(features).cameras, CAMERAS[:, : 6 + roll], atol=0.01, rtol=0)


def test_loss_rejects_invalid_cameras():
    with pytest.raises(ValueError, match=r"target has a zoom of -0\.9"):
        CameraLoss()(CAMERAS, -CAMERAS)
    with pytest.raises(ValueError, match="cameras has shape \\(1, 7\\)"):
        CameraLoss()(CAMERAS, CAMERAS[:1])
