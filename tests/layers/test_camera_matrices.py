import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ssp3d_layers import Camera

# Three arms of different lengths and one off-axis point: no rotation maps them to their mirror.
CHIRAL_POINTS = torch.tensor(
    [[0.0, 0, 0], [0.9, 0, 0], [0, 0.6, 0], [0, 0, 0.3], [-0.7, 0.2, 0.8]], dtype=torch.float64
).T


def build_extrinsics(eye=(2.0, 1.5, -3.0), target=(0.0, 0.0, 0.0), up=(0.2, 1.0, 0.1)):
    eye, target, up = torch.tensor([eye, target, up], dtype=torch.float64)
    forward = F.normalize(target - eye, dim=0)
    right = F.normalize(torch.linalg.cross(forward, up), dim=0)
    rotation = torch.stack([right, torch.linalg.cross(forward, right), forward])
    return torch.column_stack([rotation, -rotation @ eye])[None]


def build_intrinsics(focal_y=150.0, skew=0.0):
    return torch.tensor([[150, skew, 70], [0, focal_y, 41], [0, 0, 1]], dtype=torch.float64)


def project_with_matrices(extrinsics, intrinsics):
    points = intrinsics @ (extrinsics[:, :3, :3] @ CHIRAL_POINTS + extrinsics[:, :3, 3:])
    return points[:, :2] / points[:, 2:]


def project_with_camera(camera, height=128, width=128):
    coordinates, _ = camera.project(CHIRAL_POINTS)
    return coordinates * max(height, width) / 2 + torch.tensor([[width / 2], [height / 2]])


@pytest.mark.parametrize("size", [(128, 128), (90, 160), (160, 90)])
def test_from_matrices_matches_pinhole_projection(size):
    extrinsics = torch.cat(
        [
            build_extrinsics(),
            build_extrinsics(eye=(-3.0, -1.0, 0.5), up=(0.0, -1.0, 0.3)),
            build_extrinsics(eye=(0.0, 4.0, 0.0), up=(1.0, 0.0, 2.0)),  # directly above
            build_extrinsics() * 0.4,  # a grid with another scale in the world
        ]
    ).requires_grad_()
    expected = project_with_matrices(extrinsics, build_intrinsics())
    camera = Camera.from_matrices(extrinsics, build_intrinsics(), size)
    assert_close(project_with_camera(camera, *size), expected, atol=1e-3, rtol=0)
    assert_close(project_with_matrices(*camera.to_matrices(size)), expected, atol=1e-3, rtol=0)
    assert torch.autograd.grad(camera.to_tensor().sum(), extrinsics)[0].isfinite().all()


def test_to_matrices_inverts_from_matrices_under_autocast():
    extrinsics, intrinsics = build_extrinsics().float(), build_intrinsics().float()[None]
    with torch.autocast("cpu"):
        matrices = Camera.from_matrices(extrinsics, intrinsics, 128).to_matrices(128)
    assert_close(matrices[0], torch.cat([extrinsics, torch.eye(4)[None, 3:]], 1))
    assert_close(matrices[1], intrinsics)


def test_conversions_pass_gradcheck():
    def convert_matrices(extrinsics, intrinsics):
        camera = Camera.from_matrices(extrinsics, intrinsics, 128, validate_args=False)
        return camera.to_tensor(), *camera.to_matrices(128)

    inputs = build_extrinsics().requires_grad_(), build_intrinsics().requires_grad_()
    assert torch.autograd.gradcheck(convert_matrices, inputs)


def test_conversions_read_no_values_without_validation():
    matrices = build_extrinsics().to("meta"), build_intrinsics().to("meta")
    camera = Camera.from_matrices(*matrices, 128, validate_args=False)
    assert all(matrix.is_meta for matrix in camera.to_matrices(128, validate_args=False))


@pytest.mark.parametrize(
    ("extrinsics", "intrinsics", "cause"),
    [
        (build_extrinsics(target=(0.0, 0.4, 0.0)), build_intrinsics(), "optical axis"),
        (build_extrinsics(), build_intrinsics(focal_y=160.0), "fy=160"),
        (build_extrinsics(), build_intrinsics(skew=9.0), "skew of 9"),
    ],
)
def test_from_matrices_approximates_only_within_max_error(extrinsics, intrinsics, cause):
    with pytest.raises(ValueError, match=cause):
        Camera.from_matrices(extrinsics, intrinsics, 128)
    camera = Camera.from_matrices(extrinsics, intrinsics, 128, max_error=math.inf)
    expected = project_with_matrices(extrinsics, intrinsics)
    errors = (project_with_camera(camera) - expected).norm(dim=1)[0]
    assert errors[0] < 1e-6 and errors.max() < 2
    # The eye is preserved, so a homography maps one image to the other exactly.
    new_extrinsics, new_intrinsics = camera.to_matrices(128)
    inverse = (intrinsics @ extrinsics[:, :, :3]).inverse()
    homography = new_intrinsics @ new_extrinsics[:, :3, :3] @ inverse
    warped = homography @ F.pad(expected, (0, 0, 0, 1), value=1)
    assert_close(warped[:, :2] / warped[:, 2:], project_with_camera(camera))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"extrinsics": build_extrinsics()[0]}, r"extrinsics has shape \(3, 4\)"),
        ({"extrinsics": build_extrinsics() * torch.tensor([[1], [-1], [-1]])}, "OpenGL"),
        ({"extrinsics": build_extrinsics() * torch.tensor([[1], [-1], [1]])}, "reflection"),
        ({"extrinsics": build_extrinsics() * torch.nan}, "extrinsics contains NaN"),
        ({"intrinsics": build_intrinsics().T}, "transposed"),
        ({"intrinsics": build_intrinsics(focal_y=-150.0)}, "focal length"),
        ({"image_size": (3, 128, 128)}, "image_size"),
    ],
)
def test_from_matrices_rejects_invalid_arguments(override, message):
    valid = {"extrinsics": build_extrinsics(), "intrinsics": build_intrinsics(), "image_size": 128}
    with pytest.raises(ValueError, match=message):
        Camera.from_matrices(**valid | override)


def test_to_matrices_rejects_orthographic_camera():
    with pytest.raises(ValueError, match="perspective is 0"):
        Camera.from_tensor(torch.tensor([[0.0, 0, 0, 1, 0, 0]])).to_matrices(64)
