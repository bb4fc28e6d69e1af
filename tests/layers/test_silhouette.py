import math

import pytest
import torch
from einops import rearrange
from torch.nn import functional as F
from torch.testing import assert_close

from ssp3d_layers import (
    Camera,
    SilhouetteLoss,
    VoxelProjection,
    expected_iou,
    lift_features,
    silhouette_loss,
    spare_thin_parts,
)
from ssp3d_layers.projection import sample_rays


def make_cameras(count, seed=0):
    unit = torch.rand(count, 6, generator=torch.Generator().manual_seed(seed))
    low = torch.tensor([0, -1.3, 0, 0.5, -0.1, -0.1])
    return low + unit * torch.tensor([2 * math.pi, 2.6, 0.35, 0.3, 0.2, 0.2])


def project_pinhole(row, point):
    """Project with a look-at camera, then rotate the image by the roll."""
    azimuth, elevation, perspective, zoom, shift_x, shift_y, roll = row
    level = elevation.cos()
    eye = torch.stack([level * azimuth.cos(), elevation.sin(), level * azimuth.sin()])
    eye, forward = eye / perspective, -eye
    right = F.normalize(torch.linalg.cross(forward, torch.tensor([0.0, 1, 0])), dim=0)
    up, ray = torch.linalg.cross(right, forward), point - eye
    position = torch.complex(ray @ right, ray @ up) * (-1j * roll).exp()
    position = position * zoom / perspective / (ray @ forward)
    return torch.stack([shift_x + position.real, shift_y - position.imag])


def make_rolled_cameras(count):
    return torch.column_stack([make_cameras(count), torch.linspace(-1, 1, count)])


def test_projection_matches_look_at_pinhole_camera():
    point = torch.tensor([0.3, -0.5, 0.7])
    for cameras, cameras_with_roll in (
        (make_rolled_cameras(8), make_rolled_cameras(8)),
        (make_cameras(8), F.pad(make_cameras(8), (0, 1))),
    ):
        coordinates, _ = Camera.from_tensor(cameras).project(point[:, None])
        expected = torch.stack([project_pinhole(row, point) for row in cameras_with_roll])
        assert_close(coordinates[..., 0], expected, atol=1e-4, rtol=1e-4)


def test_lifted_cell_holds_its_image_coordinates():
    centers, extents = torch.linspace(-31 / 32, 31 / 32, 32), torch.tensor([0.8, 0.3, 0.5])
    coordinates = torch.stack(torch.meshgrid(centers, centers, indexing="xy")).expand(4, -1, -1, -1)
    views = make_rolled_cameras(4).requires_grad_()
    lifted, _ = lift_features(coordinates, views, 4, extents=extents.expand(4, 3))
    point = torch.tensor([0.75, -0.25, 0.25]) * extents
    expected = torch.stack([project_pinhole(row, point) for row in views])
    assert_close(lifted[:, :, 3, 1, 2], expected, atol=1e-4, rtol=0)
    gradients = (torch.autograd.grad(x.sum(), views) for x in (lifted[:, :, 3, 1, 2], expected))
    assert_close(*gradients, atol=1e-2, rtol=0)


def test_block_channels_match_finer_grid():
    features = torch.rand(2, 3, 9, 9)
    coarse, fine = (
        lift_features(features, make_rolled_cameras(2), 4, 2),
        lift_features(features, make_rolled_cameras(2), 8),
    )
    pattern = "b c (x i) (y j) (z k) -> b (c i j k) x y z"
    assert_close(list(coarse), [rearrange(grid, pattern, i=2, j=2, k=2) for grid in fine])


@pytest.mark.parametrize("dense", [False, True])
def test_ray_samples_match_trilinear_interpolation(dense):
    torch.manual_seed(0)
    grids, camera = (
        torch.rand(24, 8, 8, 8, requires_grad=True),
        Camera.from_tensor(make_rolled_cameras(24)),
    )
    assert set(camera.compute_axes()[:, 2].abs().argmax(1).tolist()) == {0, 1, 2}
    values, first, stride = sample_rays(grids, camera, 6, dense=dense)
    points = first[:, :, None] + stride[:, :, None] * torch.arange(values.shape[1])[:, None, None]
    naive = F.grid_sample(grids[:, None], points.flip(1).movedim(1, -1), align_corners=False)[:, 0]
    assert_close(values, naive, atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad(v.square().sum(), grids)[0] for v in (values, naive)]
    assert_close(*gradients, atol=1e-3, rtol=0)

    x, y, nearness = torch.cat(camera.project(points.flatten(2)), 1).view(points.shape).unbind(1)
    pixels, inside = torch.linspace(-5 / 6, 5 / 6, 6), values > 0
    assert (x - pixels)[inside].abs().max() < 1e-4
    assert (y - pixels[:, None])[inside].abs().max() < 1e-4
    assert (nearness.diff(dim=1) < 0).all()


def test_lifting_returns_silhouette_to_its_voxels():
    grid = torch.zeros(6, 16, 16, 16)
    grid[:, 2:5, 11:14, 8:11] = 1
    views = make_cameras(6, seed=1)
    lifted, _ = lift_features(VoxelProjection(48)(grid, views)[:, None], views, 16)
    assert (lifted[:, 0, 3, 12, 9] > 0.95).all()
    assert lifted.mean() < 0.1


def test_weighted_loss_matches_manual_computation():
    grids = torch.zeros(2, 4, 4, 4)
    grids[:, 0, 2:] = 0.5  # the upper half, seen from +x
    front_camera, masks = torch.tensor([[0.0, 0, 0, 1, 0, 0]] * 2), torch.zeros(2, 4, 4)
    masks[0, :2], masks[1, 2:] = 1, 1
    assert_close(SilhouetteLoss(4)(grids, front_camera, masks), torch.tensor((0.5 + 1) / 2))
    weighted = SilhouetteLoss(4)(
        grids[:, None], front_camera, masks[:, None], torch.tensor([1.0, 0])
    )
    assert_close(weighted, torch.tensor(0.25))


def test_loss_compiles_and_runs_under_autocast():
    logits, masks = torch.randn(3, 8, 8, 8, requires_grad=True), torch.rand(3, 16, 16)
    loss = SilhouetteLoss(8, from_logits=True)
    expected = loss(logits, make_cameras(3), masks)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    assert_close(compiled(logits, make_cameras(3), masks), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(loss(logits, make_cameras(3), masks), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"occupancy": torch.full((2, 4, 4, 4), 2.0)}, "from_logits=True"),
        ({"cameras": torch.zeros(2, 5)}, r"\(2, 5\); expected \(B, 6\)"),
        ({"cameras": make_cameras(3)}, "one camera for each"),
        ({"masks": torch.ones(2, 4, 5)}, r"\(2, 4, 5\); expected \(2, H, H\)"),
        ({"masks": torch.full((2, 4, 4), 255)}, "masks has values"),
    ],
)
def test_loss_rejects_invalid_input(change, message):
    valid = {
        "occupancy": torch.ones(2, 4, 4, 4),
        "cameras": make_cameras(2),
        "masks": torch.ones(2, 4, 4),
    }
    with pytest.raises(ValueError, match=message):
        SilhouetteLoss()(**valid | change)


def test_expected_iou_matches_manual_computation():
    probabilities = torch.tensor([[0.9, 0.6, 0.2], [0.1, 0.1, 0.1]]).view(2, 1, 1, 3)
    assert_close(expected_iou(probabilities), torch.tensor([1.5 / 2.2, 0]))


@pytest.mark.parametrize("position", range(28, 36))
def test_spare_thin_parts_penalizes_only_spurious_legs(position):
    front_camera = torch.tensor([[0.0, 0.0, 0.0, 1.0, 0.0, 0.0]])
    masks = torch.zeros(1, 64, 64)
    masks[:, 8:24, 8:56], masks[:, 24:56, position] = 1, 0.6
    grids = torch.zeros(1, 32, 32, 32)
    grids[:, 16, 20:28, 4:28] = 1
    leg, spurious = torch.zeros(2, *grids.shape)
    leg[:, 16, 4:20, 31 - position // 2] = spurious[:, 16, 4:20, 5] = 1

    def compute_loss_increase(part, masks):
        return silhouette_loss(grids + part, front_camera, masks) - silhouette_loss(
            grids, front_camera, masks
        )

    spared = spare_thin_parts(masks)
    assert compute_loss_increase(leg, masks) > 0.01 > 0.003 > compute_loss_increase(leg, spared)
    assert compute_loss_increase(spurious, spared) > 0.04
    assert torch.equal(spared[:, 0, :11], F.avg_pool2d(masks, 2)[:, :11])  # the top is unchanged
