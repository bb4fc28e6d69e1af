"""A pinhole camera in pixel units, with OpenCV's axes."""

from typing import NamedTuple, Self

import numpy as np


class PinholeCamera(NamedTuple):
    """Looks along +z, with x right and y down. The image's top left corner is pixel (0, 0)."""

    intrinsics: np.ndarray  # (3, 3)
    extrinsics: np.ndarray  # (3, 4): the rotation and the translation from mesh to camera
    size: tuple[int, int]  # the image's width and height

    def project(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixel coordinates `(P, 2)` and depths `(P,)` of `points` `(P, 3)`."""
        matrix = self.intrinsics @ self.extrinsics
        homogeneous = points @ matrix[:, :3].T + matrix[:, 3]
        return homogeneous[:, :2] / homogeneous[:, 2:].clip(min=1e-9), homogeneous[:, 2]

    def crop_to_window(self, window: tuple[float, float, float], image_size: int) -> Self:
        """Return the camera of the square `window` (center x, center y, size) at `image_size`."""
        x, y, window_size = window
        scale, center = image_size / window_size, image_size / 2
        crop = np.array([[scale, 0, center - scale * x], [0, scale, center - scale * y], [0, 0, 1]])
        return self._replace(intrinsics=crop @ self.intrinsics, size=(image_size, image_size))

    def apply_transform(self, transform: np.ndarray) -> Self:
        """Return the camera with the same image after a `(4, 4)` similarity moves the mesh."""
        scale = np.linalg.norm(transform[:3, 0])
        return self._replace(extrinsics=scale * self.extrinsics @ np.linalg.inv(transform))
