"""Pinhole matrices K[R|t] with OpenCV axes, and their relation to [-1, 1] image coordinates."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ssp3d_layers.checks import (
    is_sequence,
    promote_to_float32,
    require_finite,
    require_shape,
    require_tensor,
)

_LATTICE_SIZE = 5  # points per grid axis at which the reprojection error is measured
_MIN_RELATIVE_DEPTH = 0.25  # of the grid center's depth; nearer points would amplify rounding


def validate_matrices(
    extrinsics: Tensor, intrinsics: Tensor, check_values: bool
) -> tuple[Tensor, Tensor]:
    """Return `(B, 3, 4)` extrinsics and `(B, 3, 3)` intrinsics, in at least float32."""
    require_tensor(extrinsics, "extrinsics")
    require_tensor(intrinsics, "intrinsics")
    if extrinsics.shape[1:] not in ((3, 4), (4, 4)):
        raise ValueError(
            f"extrinsics has shape {tuple(extrinsics.shape)}; expected (B, 3, 4) or (B, 4, 4)."
        )
    extrinsics = promote_to_float32(extrinsics)
    if intrinsics.shape == (3, 3):
        intrinsics = intrinsics.expand(len(extrinsics), 3, 3)
    require_shape(intrinsics, "intrinsics", len(extrinsics), 3, 3)
    intrinsics = intrinsics.to(extrinsics)
    if check_values:
        _validate_values(extrinsics.detach(), intrinsics.detach())
    return extrinsics[:, :3], intrinsics


def compute_projection_matrix(
    extrinsics: Tensor, intrinsics: Tensor, image_size: int | Sequence[int]
) -> Tensor:
    """Return `(B, 3, 4)` projections to [-1, 1] coordinates, with the grid's center at depth 1."""
    center_x, center_y, scale = _get_pixel_frame(image_size)
    x, y, depth = (intrinsics @ extrinsics).unbind(1)
    rows = (x - center_x * depth) / scale, (y - center_y * depth) / scale, depth
    return torch.stack(rows, dim=1) / depth[:, None, 3:]


def compose_matrices(
    rotation: Tensor,
    distance: Tensor,
    focal_length: Tensor,
    principal_point: Tensor,
    image_size: int | Sequence[int],
) -> tuple[Tensor, Tensor]:
    """Build extrinsics and pixel intrinsics, from intrinsic parameters in [-1, 1] coordinates."""
    center_x, center_y, scale = _get_pixel_frame(image_size)
    zero, one = torch.zeros_like(distance), torch.ones_like(distance)
    translation = torch.stack([zero, zero, distance, one], dim=1)
    extrinsics = torch.cat([F.pad(rotation, (0, 0, 0, 1)), translation[..., None]], dim=2)
    focal_length, (x, y) = focal_length * scale, (principal_point * scale).unbind(1)
    entries = focal_length, zero, x + center_x, zero, focal_length, y + center_y, zero, zero, one
    return extrinsics, torch.stack(entries, dim=1).unflatten(1, (3, 3))


@torch.no_grad()
def require_small_reprojection_error(
    original: tuple[Tensor, Tensor], fitted: tuple[Tensor, Tensor], max_error: float
) -> None:
    """Raise if two (extrinsics, intrinsics) pairs disagree on the grid by over `max_error` px."""
    extrinsics, intrinsics = original
    steps = torch.linspace(-1, 1, _LATTICE_SIZE, dtype=extrinsics.dtype, device=extrinsics.device)
    points = F.pad(torch.cartesian_prod(steps, steps, steps), (0, 1), value=1).T
    expected, actual = (pair[1] @ pair[0][:, :3] @ points for pair in (original, fitted))
    errors = (expected[:, :2] / expected[:, 2:] - actual[:, :2] / actual[:, 2:]).norm(dim=1)
    is_in_front = expected[:, 2] > _MIN_RELATIVE_DEPTH * extrinsics[:, 2, 3:]
    errors = errors.masked_fill(~is_in_front, 0).amax(1)
    if (errors <= max_error).all():
        return
    index = int(errors.argmax())
    x, y, depth = extrinsics[index, :, 3].tolist()
    (focal_x, skew, _), (_, focal_y, _), _ = intrinsics[index].tolist()
    singular_values = torch.linalg.svdvals(extrinsics[index, :, :3])
    anisotropy = float(singular_values[0] / singular_values[-1])
    angle = math.atan2(math.hypot(x, y), depth)
    deviations = {
        f"its optical axis misses the grid's center by {math.degrees(angle):.3g}°": angle,
        f"its pixels are not square (fx={focal_x:.5g}, fy={focal_y:.5g})": focal_x / focal_y - 1,
        f"it has a skew of {skew:.4g}": skew / focal_x,
        f"its rotation scales the axes unequally, by a ratio of {anisotropy:.4g}": anisotropy - 1,
    }
    causes = [cause for cause, deviation in deviations.items() if abs(deviation) > 1e-5]
    raise ValueError(
        f"Camera {index} is not representable within max_error={max_error} pixels, because "
        f"{' and '.join(causes) or 'of floating-point rounding'}. The approximation moves points "
        f"of the grid by up to {errors[index]:.3g} pixels; increase max_error to accept it."
    )


def _get_pixel_frame(image_size: int | Sequence[int]) -> tuple[float, float, float]:
    """Return the image's center x and y, and the pixels per unit of [-1, 1] coordinates."""
    sizes = torch.Size(image_size if is_sequence(image_size) else [image_size] * 2)  # type: ignore[arg-type,list-item]
    if len(sizes) != 2 or min(sizes) < 1:
        raise ValueError(
            f"image_size is {image_size}; expected a positive integer or (height, width)."
        )
    return sizes[1] / 2, sizes[0] / 2, max(sizes) / 2


def _validate_values(extrinsics: Tensor, intrinsics: Tensor) -> None:
    require_finite(extrinsics, "extrinsics")
    require_finite(intrinsics, "intrinsics")
    identity = torch.eye(4, dtype=extrinsics.dtype, device=extrinsics.device)
    failures = {
        "extrinsics[{}] has a last row other than (0, 0, 0, 1); it may be transposed": (
            (extrinsics[:, 3:] - identity[3]).abs().gt(1e-4).flatten(1).any(1)
        ),
        "intrinsics[{}] has a last row other than (0, 0, 1); it may be transposed, or "
        "orthographic, which needs a Camera with perspective=0": (
            (intrinsics[:, 2] - identity[2, :3]).abs().gt(1e-4).any(1)
        ),
        "intrinsics[{}] has a focal length of 0 or less": (
            (intrinsics.diagonal(dim1=1, dim2=2) <= 0).any(1)
        ),
        "extrinsics[{}] is a reflection or is singular; expected a rotation": (
            torch.linalg.det(extrinsics[:, :3, :3]) <= 0
        ),
        "extrinsics[{}] puts the grid's center behind the camera; expected a world-to-camera "
        "matrix with z forward (for OpenGL axes, negate rows 1 and 2)": extrinsics[:, 2, 3] <= 0,
    }
    for message, has_failed in failures.items():
        if has_failed.any():
            raise ValueError(message.format(int(has_failed.nonzero()[0])) + ".")
