"""A pinhole camera that looks at the center of the voxel grid, as six or seven numbers.

The grid spans [-1, 1]³ with y up. An image spans [-1, 1]², x to the right and y down, as in
`grid_sample`. Cropping or resizing an image changes only `zoom` and the two shifts.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ssp3d_layers.camera_matrices import (
    compose_matrices,
    compute_projection_matrix,
    require_small_reprojection_error,
    validate_matrices,
)
from ssp3d_layers.checks import disable_autocast, promote_to_float32, require_tensor

_MIN_RELATIVE_DEPTH = 0.05  # of the grid center's depth; applies to points at or behind the eye


class Camera(NamedTuple):
    """A batch of cameras that look at the grid's center. Every field is `(B,)`.

    Args:
        azimuth: radians, from +x towards +z.
        elevation: radians above the horizon.
        perspective: 1 / the distance from the grid's center; 0 is orthographic.
        zoom: image units per grid unit, at the grid's center.
        shift_x: the image x coordinate of the grid's center.
        shift_y: the image y coordinate of the grid's center.
        roll: radians by which the camera's right axis turns towards its up axis, or None.

    >>> camera = Camera.from_tensor(torch.tensor([[0.0, 0.0, 0.0, 0.5, 0.0, 0.0]]))
    >>> camera.project(torch.tensor([[0.0], [1.0], [0.0]]))[0].flatten().tolist()
    [0.0, -0.5]
    """

    azimuth: Tensor
    elevation: Tensor
    perspective: Tensor
    zoom: Tensor
    shift_x: Tensor
    shift_y: Tensor
    roll: Tensor | None = None

    @classmethod
    def from_tensor(cls, cameras: Tensor, batch_size: int | None = None) -> Self:
        """Split a tensor's columns into fields.

        Args:
            cameras: `(B, 6)`, or `(B, 7)` with a roll.
            batch_size: if given, the required B.

        Returns:
            Float32 cameras.
        """
        require_tensor(cameras, "cameras")
        if cameras.ndim != 2 or cameras.shape[1] not in (6, 7):
            raise ValueError(
                f"cameras has shape {tuple(cameras.shape)}; expected (B, 6) or (B, 7), with the "
                f"columns {', '.join(cls._fields)}"
            )
        if batch_size is not None and cameras.shape[0] != batch_size:
            raise ValueError(
                f"cameras has shape {tuple(cameras.shape)}; expected one camera for each of "
                f"{batch_size} samples."
            )
        return cls(*cameras.float().unbind(1))

    @classmethod
    def from_matrices(
        cls,
        extrinsics: Tensor,
        intrinsics: Tensor,
        image_size: int | Sequence[int],
        *,
        max_error: float = 0.5,
        validate_args: bool = True,
    ) -> Self:
        """Convert pinhole matrices with OpenCV axes: x right, y down, z forward. Differentiable.

        The result is exact for a camera with square pixels and no skew whose optical axis passes
        through the grid's center. Any other is approximated: the eye and the projection of the
        grid's center are preserved, and the zoom and roll are fitted there by least squares.

        Args:
            extrinsics: `(B, 3, 4)` or `(B, 4, 4)`, from grid coordinates to the camera's.
            intrinsics: `(B, 3, 3)` or `(3, 3)` in pixels, with the origin at the image's top left
                corner. The center of the first pixel is (0.5, 0.5).
            image_size: pixels, as one integer or `(height, width)`. For a non-square image, the
                result describes the image padded to a square, equally on both sides.
            max_error: raise if the approximation moves a point of the grid by more pixels.
            validate_args: check the matrices and `max_error`, which synchronizes with the device.

        Returns:
            Cameras with a roll, in at least float32, on the device of `extrinsics`.

        >>> camera = Camera.from_tensor(torch.tensor([[0.7, 0.4, 0.25, 0.6, 0.1, -0.1, 0.2]]))
        >>> Camera.from_matrices(*camera.to_matrices(128), 128).to_tensor()
        tensor([[ 0.7000,  0.4000,  0.2500,  0.6000,  0.1000, -0.1000,  0.2000]])
        """
        validate_args = validate_args and not torch.compiler.is_compiling()
        extrinsics, intrinsics = validate_matrices(extrinsics, intrinsics, validate_args)
        with disable_autocast(extrinsics):
            projection = compute_projection_matrix(extrinsics, intrinsics, image_size)
            eye = -(torch.linalg.inv_ex(extrinsics[..., :3]).inverse @ extrinsics[..., 3:])[..., 0]
            distance = eye.norm(dim=1)
            x, y, z = (eye / distance[:, None]).unbind(1)
            # Directly above or below, the azimuth is undefined and the roll compensates for any.
            x = torch.where(x.square() + z.square() < 1e-14, x + 1e-6, x)
            shifts = projection[:, :2, 3]
            azimuth, elevation = z.atan2(x), y.atan2(x.hypot(z))
            camera = cls(azimuth, elevation, 1 / distance, torch.ones_like(x), *shifts.unbind(1))
            # (B, 2, 2): the projection's derivative at the grid's center, along right and down.
            jacobian = projection[:, :2, :3] - shifts[..., None] * projection[:, 2:, :3]
            jacobian = jacobian @ camera.compute_axes()[:, :2].mT
            cos = (jacobian[:, 0, 0] + jacobian[:, 1, 1]) / 2
            sin = (jacobian[:, 1, 0] - jacobian[:, 0, 1]) / 2
            zoom, roll = cos.hypot(sin), sin.atan2(cos)
            camera = cls(azimuth, elevation, 1 / distance, zoom, shifts[:, 0], shifts[:, 1], roll)
            if validate_args:
                fitted = camera.to_matrices(image_size, validate_args=False)
                require_small_reprojection_error((extrinsics, intrinsics), fitted, max_error)
        return camera

    def to_matrices(
        self, image_size: int | Sequence[int], *, validate_args: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Convert to pinhole matrices, in the conventions of `from_matrices`. Differentiable.

        Args:
            image_size: pixels, as one integer or `(height, width)`.
            validate_args: raise on an orthographic camera, which has no such matrices. This
                synchronizes with the device.

        Returns:
            Extrinsics `(B, 4, 4)` and intrinsics `(B, 3, 3)`, in at least float32.
        """
        camera = Camera(*[promote_to_float32(field) for field in self if field is not None])
        if validate_args and not torch.compiler.is_compiling() and (self.perspective <= 0).any():
            raise ValueError(
                f"perspective is {self.perspective.min():.4g}; expected more than 0, because an "
                "orthographic camera has no pinhole matrices. To approximate one, use "
                "camera._replace(perspective=camera.perspective.clamp(min=1e-3))."
            )
        right, down, back = camera.compute_axes().unbind(1)
        return compose_matrices(
            rotation=torch.stack([right, down, -back], dim=1),
            distance=1 / camera.perspective,
            focal_length=camera.zoom / camera.perspective,
            principal_point=torch.stack([camera.shift_x, camera.shift_y], dim=1),
            image_size=image_size,
        )

    def to_tensor(self) -> Tensor:
        """Stack the fields as columns.

        Returns:
            `(B, 7)`, or `(B, 6)` without a roll.
        """
        return torch.stack([field for field in self if field is not None], dim=1)

    def compute_axes(self) -> Tensor:
        """Compute the camera's axes in grid coordinates.

        Returns:
            `(B, 3, 3)`, whose rows are unit vectors: right, down, and towards the eye.
        """
        sin, cos = self.azimuth.sin(), self.azimuth.cos()
        sin_elevation, cos_elevation = self.elevation.sin(), self.elevation.cos()
        right = torch.stack([sin, torch.zeros_like(sin), -cos], dim=1)
        down = torch.stack([sin_elevation * cos, -cos_elevation, sin_elevation * sin], dim=1)
        back = torch.stack([cos_elevation * cos, sin_elevation, cos_elevation * sin], dim=1)
        if self.roll is not None:
            cos, sin = self.roll.cos()[:, None], self.roll.sin()[:, None]
            right, down = cos * right - sin * down, sin * right + cos * down
        return torch.stack([right, down, back], dim=1)

    def project(self, points: Tensor, extents: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Project points into the images.

        Args:
            points: `(3, K)` or `(B, 3, K)` grid coordinates.
            extents: `(B, 3)` factors by which the points are first scaled along x, y and z.

        Returns:
            Image coordinates `(B, 2, K)`, and the nearness `(B, 1, K)`: the distance from the
            grid's center towards the eye.
        """
        coordinates, nearness = self.project_unframed(points, extents)
        return self.apply_framing(coordinates), nearness

    def project_unframed(
        self, points: Tensor, extents: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Project points at a zoom of 1 and without the shifts.

        Args:
            points: `(3, K)` or `(B, 3, K)` grid coordinates.
            extents: `(B, 3)` scale factors, as for `project`.

        Returns:
            Unframed coordinates `(B, 2, K)`, and the nearness `(B, 1, K)`.
        """
        axes = (
            self.compute_axes()
            if extents is None
            else self.compute_axes() * extents[:, None].float()
        )
        axes = promote_to_float32(axes)
        with disable_autocast(points):
            coordinates, nearness = (axes @ points.to(axes.dtype)).split((2, 1), dim=1)
        depth = (1 - self.perspective.view(-1, 1, 1) * nearness).clamp(min=_MIN_RELATIVE_DEPTH)
        return coordinates / depth, nearness

    def apply_framing(self, coordinates: Tensor) -> Tensor:
        """Apply the zoom and the shifts.

        Args:
            coordinates: `(B, 2, K)` from `project_unframed`.

        Returns:
            Image coordinates `(B, 2, K)`.
        """
        shifts = torch.stack([self.shift_x, self.shift_y], dim=1)
        return torch.addcmul(shifts[..., None], coordinates, self.zoom.view(-1, 1, 1))

    def fit_framing(self, low: Tensor, high: Tensor, margin: float) -> Self:
        """Fit the zoom and the shifts to a bounding box.

        Args:
            low: `(B, 2)` minimum unframed coordinates.
            high: `(B, 2)` maximum unframed coordinates.
            margin: the ratio of the image's size to the box's longer side.

        Returns:
            Cameras whose images are centered on the boxes.
        """
        zoom = 2 / (margin * (high - low).amax(1).clamp(min=1e-2))
        shift_x, shift_y = (-(low + high) / 2 * zoom[:, None]).unbind(1)
        # torch 2.8 cannot compile `_replace`.
        return type(self)(
            self.azimuth, self.elevation, self.perspective, zoom, shift_x, shift_y, self.roll
        )

    def compute_rays(self, size: int) -> tuple[Tensor, Tensor]:
        """Compute each pixel's ray.

        Args:
            size: the image's side in pixels.

        Returns:
            A point on each ray, and its direction from the eye: both `(B, 3, size, size)`.
        """
        right, down, back = self.compute_axes()[..., None, None].unbind(1)
        perspective, zoom, shift_x, shift_y = (
            field.view(-1, 1, 1, 1)
            for field in (self.perspective, self.zoom, self.shift_x, self.shift_y)
        )
        pixels = cell_centres(size, zoom.device)
        points = (right * (pixels - shift_x) + down * (pixels[:, None] - shift_y)) / zoom
        return points, perspective * points - back


def cell_centres(count: int, device: torch.device) -> Tensor:
    """Compute the centers of equal cells that tile [-1, 1].

    Args:
        count: the number of cells.
        device: the result's device.

    Returns:
        Float32 `(count,)`, increasing.

    >>> cell_centres(2, torch.device("cpu"))
    tensor([-0.5000,  0.5000])
    """
    return (torch.arange(count, device=device, dtype=torch.float32) * 2 + 1) / count - 1
