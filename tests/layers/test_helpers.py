"""The public helpers follow the layers' conventions."""

import pytest
import torch

import ssp3d_layers as layers
from ssp3d.config import settings
from ssp3d_layers import checks

GRIDS = torch.ones(2, 8, 8, 8)
CAMERAS = torch.tensor([[0.0, 0.3, 0.2, 0.6, 0.0, 0.0]] * 2)
WEIGHTS = torch.eye(8).expand(2, 3, 8, 8)


@pytest.mark.parametrize(
    "call",
    [
        lambda: layers.soft_iou(GRIDS[:1], GRIDS),
        lambda: layers.soft_iou(GRIDS[:, :4], GRIDS[:, :, :4]),
        lambda: layers.resample_grids(GRIDS[:1], WEIGHTS),
        lambda: layers.bounding_extents(GRIDS[0]),
        lambda: layers.render_voxels(GRIDS, CAMERAS, 8, layers.Appearance.random(1, GRIDS.device)),
        lambda: layers.render_voxels(GRIDS, CAMERAS, 8, layers.Appearance.random(3, GRIDS.device)),
        lambda: layers.RandomDeformation().sample(GRIDS[:1]).apply(GRIDS),
        lambda: layers.camera_loss(CAMERAS, CAMERAS, torch.zeros(1, 24)),
        lambda: layers.decode_azimuth(torch.zeros(24)),
        lambda: layers.dilate(GRIDS[0], 1),
        lambda: layers.rasterize_points(torch.zeros(1, 3, 5), CAMERAS[:1]).gather(GRIDS[:, 0]),
    ],
)
def test_helpers_reject_wrong_shapes(call):
    with pytest.raises(ValueError, match="has shape"):
        call()


def test_helpers_accept_channel_axis():
    assert layers.bounding_extents(GRIDS[:, None]).tolist() == [[1, 1, 1]] * 2
    assert layers.soft_iou(GRIDS[:, None], GRIDS).tolist() == [1, 1]
    assert torch.equal(layers.resample_grids(GRIDS[:, None], WEIGHTS), GRIDS)


def test_soft_iou_does_not_overflow_in_half_precision():
    full = torch.ones(1, 64, 64, 64).half()
    assert layers.soft_iou(full, full).item() == 1


def test_recipe_and_layers_share_threshold():
    assert settings.THRESHOLD == checks.THRESHOLD
