"""The solver against autograd and known poses, and the fusion of several views' boxes."""

import pytest
import torch
from torch.autograd.functional import jacobian
from torch.testing import assert_close

from ssp3d.models.boxed.pose_solver import Correspondences, compute_projection_jacobian, solve_pose
from ssp3d.models.boxed.poses import (
    EXTENT_COLUMNS,
    POSE_STD,
    SOLVED_DIM,
    compute_pose_errors,
    decode_unit_cameras,
    decode_unit_extents,
    encode_poses,
    fuse_boxes,
)

CAMERAS = torch.tensor([[1, 0.4, 0.3, 0.6, 0.1, 0, 0.2], [4, 0.2, 0.15, 0.5, 0, 0.2, -0.1]])
POSES = encode_poses(CAMERAS, torch.tensor([[1, 0.5, 0.25], [0.4, 1, 0.6]]))
STD, LOW_PRECISION = torch.tensor(POSE_STD), torch.full((2, SOLVED_DIM), 1e-2)


def project_points(poses, points):
    return decode_unit_cameras(poses).project(points, decode_unit_extents(poses))[0]


@pytest.fixture
def correspondences():
    points = torch.rand(2, 3, 200, generator=torch.Generator().manual_seed(0)) * 2 - 1
    return Correspondences(
        project_points(POSES, points), points, torch.full_like(points, 0.05), torch.ones(2, 200)
    )


def compute_solver_errors(observations):
    initial_poses = POSES + STD * torch.linspace(-0.8, 0.8, 11)
    actual = solve_pose(initial_poses, LOW_PRECISION, STD, observations)
    return compute_pose_errors(actual, POSES)[:, :SOLVED_DIM].abs()


def test_jacobian_matches_autograd(correspondences):
    points = correspondences.points[..., :5]
    d_pose, d_point = jacobian(project_points, (POSES, points))
    actual = compute_projection_jacobian(POSES, points)
    assert_close(actual[0], torch.einsum("bupbk->bukp", d_pose)[:, :, :SOLVED_DIM])
    assert_close(actual[1], torch.einsum("bupbcp->bucp", d_point))


def test_exact_correspondences_recover_pose(correspondences):
    assert compute_solver_errors(correspondences).max() < 2e-3


def test_zero_weights_return_initial_pose(correspondences):
    unweighted = correspondences._replace(weights=torch.zeros(2, 200))
    assert_close(solve_pose(POSES, LOW_PRECISION, STD, unweighted), POSES)


def test_uncertain_coordinates_are_downweighted(correspondences):
    offsets = torch.zeros_like(correspondences.points)
    offsets[:, 0, ::2] = 0.3
    perturbed = correspondences._replace(points=correspondences.points + offsets)
    calibrated = perturbed._replace(scale=correspondences.scale + 5 * offsets)
    assert compute_solver_errors(calibrated).sum() < compute_solver_errors(perturbed).sum() / 4


def test_outliers_are_downweighted(correspondences):
    pixels = correspondences.pixels.clone()
    pixels[..., :20] += 1
    assert compute_solver_errors(correspondences._replace(pixels=pixels)).max() < 0.05


def test_fuse_boxes_recovers_extent_that_each_view_misses():
    poses, expected = POSES[:1].repeat(2, 1), POSES[0, EXTENT_COLUMNS]
    poses[:, EXTENT_COLUMNS] += torch.tensor([[0.3, 0, 0], [0, 0, -0.3]])
    fused, _ = fuse_boxes(poses, torch.tensor([[0.3, 0.02, 0.02], [0.02, 0.02, 0.3]]))
    log_extents = fused[:, EXTENT_COLUMNS] - fused[:, EXTENT_COLUMNS].mean(1, keepdim=True)
    assert_close(log_extents, expected.expand(2, 3), atol=0.01, rtol=0)
