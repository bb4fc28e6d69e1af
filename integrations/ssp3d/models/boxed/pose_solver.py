"""A differentiable Gauss-Newton solver for poses, from 2D-3D correspondences.

The network predicts which point of the box each pixel shows, and least squares on the reprojection
error gives the camera and the aspect ratio. That generalizes to new shapes better than regression.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ssp3d.models.boxed.poses import SOLVED_DIM, decode_unit_cameras, decode_unit_extents

# One for each iteration: the squared whitened residual at which the Cauchy weight is 1/2.
_OUTLIER_SCALES = 16, 4, 4
_MAX_STEP = 4  # in units of `pose_std`
_MIN_VARIANCE = 1e-4
_DAMPING = 1e-5  # the log extents' offset is unconstrained, and float32 needs a nonzero pivot


class Correspondences(NamedTuple):
    """The point of the box that each of an image's P pixels shows."""

    pixels: Tensor  # (B, 2, P) in [-1, 1]
    points: Tensor  # (B, 3, P), where the box spans [-1, 1]³
    scale: Tensor  # (B, 3, P), the expected absolute error of each coordinate
    weights: Tensor  # (B, P)


def solve_pose(
    initial_poses: Tensor, precision: Tensor, pose_std: Tensor, correspondences: Correspondences
) -> Tensor:
    """Minimize the robust reprojection error, with a Gaussian prior around `initial_poses`.

    Args:
        initial_poses: `(B, 11)`.
        precision: `(B, SOLVED_DIM)`, the prior's inverse variance in units of `pose_std`.
        pose_std: `(11,)`, the unit of each column.
        correspondences: the observations.

    Returns:
        Poses `(B, 11)`. The columns from `SOLVED_DIM` on are those of `initial_poses`.
    """
    prior_mean, unsolved = initial_poses.tensor_split([SOLVED_DIM], dim=1)
    poses, pose_std = prior_mean, pose_std[:SOLVED_DIM]
    with torch.autocast(poses.device.type, enabled=False):
        for iteration, outlier_scale in enumerate(_OUTLIER_SCALES, 1):
            # At the optimum, the last step's gradient equals the gradient of the solution.
            observations = correspondences
            if iteration < len(_OUTLIER_SCALES):
                observations = Correspondences(*(field.detach() for field in correspondences))
            poses = poses.detach()
            jacobian, residuals = _linearize_reprojection(poses, observations, outlier_scale)
            jacobian = jacobian * pose_std[:, None]
            prior_term = (precision * (prior_mean - poses) / pose_std)[..., None]
            damping = _DAMPING * jacobian.detach().square().sum(2)
            hessian = jacobian @ jacobian.mT + (precision + damping).diag_embed()
            step = _solve_linear_system(hessian, jacobian @ residuals + prior_term)
            poses = poses + pose_std * step.clamp(-_MAX_STEP, _MAX_STEP)
    return torch.cat([poses, unsolved], dim=1)


def compute_projection_jacobian(poses: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Differentiate the projections of `points` `(B, 3, P)` analytically.

    Returns:
        The Jacobians with respect to the pose, `(B, 2, SOLVED_DIM, P)`, and to the point,
        `(B, 2, 3, P)`.
    """
    camera, extents = decode_unit_cameras(poses), decode_unit_extents(poses)
    axes, world_points = camera.compute_axes(), points * extents[..., None]
    camera_points = axes @ world_points  # right, down and towards the camera
    perspective, nearness = camera.perspective.view(-1, 1, 1), camera_points[:, 2:]
    magnification = 1 / (1 - perspective * nearness).clamp(min=0.3)  # bounds the Jacobian
    scale = camera.zoom.view(-1, 1, 1) * magnification
    projected = camera_points[:, :2] * scale

    def project_tangents(tangents: Tensor) -> Tensor:
        """Map `(B, 3, K, P)` in camera coordinates to `(B, 2, K, P)` in image coordinates."""
        d_nearness = projected * perspective * magnification
        return tangents[:, :2] * scale[:, None] + tangents[:, 2:] * d_nearness[:, :, None]

    x, y, z = world_points.unbind(1)
    right, down, near = camera_points.unbind(1)
    cos_roll, sin_roll = poses[:, 6:7].cos(), poses[:, 6:7].sin()
    d_azimuth = axes @ torch.stack([z, torch.zeros_like(y), -x], dim=1)
    d_elevation = torch.stack(
        [-sin_roll * near, cos_roll * near, sin_roll * right - cos_roll * down], dim=1
    )
    d_point = project_tangents((axes * extents[:, None])[..., None])
    d_extents = d_point * points[:, None]
    d_shift = torch.eye(2, device=poses.device)[..., None]
    d_pose = [
        project_tangents(torch.stack([d_azimuth, d_elevation], dim=2)),
        torch.stack([projected * magnification * nearness, projected], dim=2),  # perspective, zoom
        d_shift.expand(poses.shape[0], 2, 2, points.shape[2]),
        torch.stack([-projected[:, 1], projected[:, 0]], dim=1)[:, :, None],  # roll
        d_extents - d_extents.sum(2, keepdim=True) * extents.square()[:, None, :, None],
    ]
    return torch.cat(d_pose, dim=2), d_point


def _linearize_reprojection(
    poses: Tensor, correspondences: Correspondences, outlier_scale: float
) -> tuple[Tensor, Tensor]:
    """Return the weighted Jacobian `(B, SOLVED_DIM, 2P)` and residuals `(B, 2P, 1)`.

    Both are whitened by each pixel's 2 × 2 covariance, so a pixel on an edge, whose point is
    uncertain along that edge, constrains only the perpendicular direction.
    """
    points = correspondences.points
    projected, _ = decode_unit_cameras(poses).project(points, decode_unit_extents(poses))
    d_pose, d_point = compute_projection_jacobian(poses, points.detach())
    x_error, y_error = (d_point * correspondences.scale[:, None]).unbind(1)
    variance_x = x_error.square().sum(1) + _MIN_VARIANCE
    covariance = (x_error * y_error).sum(1)
    variance_y_given_x = y_error.square().sum(1) - covariance.square() / variance_x
    variance_y_given_x = variance_y_given_x.clamp(min=0) + _MIN_VARIANCE

    def whiten_rows(rows: Tensor) -> Tensor:
        """Map `(B, 2, K, P)` to `(B, K, 2, P)`."""
        x, y = rows.unbind(1)
        y = y - (covariance / variance_x)[:, None] * x
        whitened = [x * variance_x.rsqrt()[:, None], y * variance_y_given_x.rsqrt()[:, None]]
        return torch.stack(whitened, dim=2)

    residuals = whiten_rows((correspondences.pixels - projected)[:, :, None])
    robust_weights = (1 + residuals.detach().square().sum(2, keepdim=True) / outlier_scale).rsqrt()
    weights = correspondences.weights[:, None, None] * robust_weights
    return (whiten_rows(d_pose) * weights).flatten(2), (residuals * weights).flatten(2).mT


def _solve_linear_system(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Solve positive definite systems by Gauss-Jordan, since `torch.linalg` has no ONNX export."""
    augmented = torch.cat([matrices, vectors], dim=2)
    for index, one_hot in enumerate(torch.eye(matrices.shape[1], device=augmented.device)):
        pivot_row = augmented[:, index, None] / augmented[:, index, None, index, None]
        augmented = augmented - (augmented[:, :, index, None] - one_hot[:, None]) * pivot_row
    return augmented[:, :, -1]
