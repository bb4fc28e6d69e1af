"""Random fields and alpha-aware resampling for image batches `(B, C, S, S)`."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from ssp3d.runtime.rng import RandomGenerator
from ssp3d_layers import cell_centres


@dataclass(frozen=True)
class RandomFieldSampler:
    """Samples independently for each of `count` images, broadcastable to `(count, C, size, size)`.

    `x` and `y` are the coordinates of the pixel centers, in [-1, 1].
    """

    rng: RandomGenerator
    count: int
    size: int

    @property
    def x(self) -> Tensor:
        return cell_centres(self.size, self.rng.device)

    @property
    def y(self) -> Tensor:
        return self.x[:, None]

    def uniform(self, low: float, high: float) -> Tensor:
        return self.rng.uniform(low, high, self.count, 1, 1, 1)

    def bernoulli(self, probability: float) -> Tensor:
        return self.rng.bernoulli(probability, self.count, 1, 1, 1)

    def sample_noise(self, resolution: int, channels: int = 1, mode: str = "bilinear") -> Tensor:
        """Return Gaussian noise that is sampled at `resolution`² and interpolated to `size`²."""
        noise = self.rng.normal(self.count, channels, resolution, resolution)
        return F.interpolate(noise, self.size, mode=mode)

    def sample_blob(self, max_extent: float, min_y: float = -0.8) -> Tensor:
        """Return the soft mask of a rotated, irregular patch with its center at y ≥ `min_y`."""
        x, y = self.x - self.uniform(-0.8, 0.8), self.y - self.uniform(min_y, 0.8)
        angle = self.uniform(-0.6, 0.6)
        u = (x * angle.cos() + y * angle.sin()).abs() / self.uniform(0.1, max_extent)
        v = (y * angle.cos() - x * angle.sin()).abs() / self.uniform(0.1, max_extent)
        distance = torch.maximum(u, v).lerp(u + v, self.uniform(0, 0.5))
        return ((1 - distance + self.sample_noise(8) * self.uniform(0, 0.25)) * 10).sigmoid()

    def sample_clutter(self) -> Tensor:
        """Return RGB backgrounds in [0, 1], from uniform gray to high-frequency color blocks."""
        luminance = self.sample_noise(6) * self.uniform(0, 0.25)
        chroma = self.sample_noise(5, 3) * self.uniform(0, 0.12)
        blocks = self.sample_noise(20, 3, "nearest").lerp(self.sample_noise(20, 1, "nearest"), 0.6)
        texture = luminance + chroma + blocks * self.uniform(0, 0.3)
        return (self.uniform(0.1, 1) + texture * self.bernoulli(0.8)).clamp(0, 1)


def premultiply_alpha(rgba: Tensor) -> Tensor:
    return torch.cat([rgba[:, :3] * rgba[:, 3:], rgba[:, 3:]], dim=1)


def unpremultiply_alpha(rgba: Tensor) -> Tensor:
    return torch.cat([rgba[:, :3] / (rgba[:, 3:] + 1e-4), rgba[:, 3:]], dim=1).clamp(0, 1)


def resample_images(images: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Sample bilinearly at `x` and `y`, which broadcast to `(B, 1, S, S)`; 0 outside [-1, 1]."""
    sampling_grid = torch.stack(torch.broadcast_tensors(x, y), dim=-1)[:, 0]
    return F.grid_sample(images, sampling_grid, align_corners=False)


def resample_rgba(rgba: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Apply `resample_images` with premultiplied alpha, so that transparent pixels do not bleed."""
    return unpremultiply_alpha(resample_images(premultiply_alpha(rgba), x, y))
