"""Camera sampling for synthetic samples. A viewpoint is (azimuth, elevation, perspective)."""

import torch
from torch import Tensor, nn

from ssp3d.config.settings import CameraRange
from ssp3d.runtime.rng import RandomGenerator
from ssp3d_layers import UNKNOWN_CATEGORY

_BUFFER_CAPACITY = 512
_VIEWPOINT_NOISE_STD = 0.25, 0.06, 0.05  # about the error of a predicted viewpoint
_EMPTY_ROW_VALUE = -9.0  # matches no category


class ViewpointBuffer(nn.Module):
    """A FIFO buffer of the viewpoints predicted for unlabelled images, to sample cameras from.

    Photos of a category favor some azimuths, such as a wardrobe's front. A network trained on
    uniform azimuths lacks that prior, which a silhouette alone cannot replace.
    """

    rows: Tensor  # (capacity, 4): viewpoint and category, newest first

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("rows", torch.full((_BUFFER_CAPACITY, 4), _EMPTY_ROW_VALUE))

    def update(self, viewpoints: Tensor, categories: Tensor) -> None:
        """Insert `viewpoints` `(B, 3)` with their `categories` `(B,)`, evicting the oldest rows."""
        new_rows = torch.cat([viewpoints.detach(), categories[:, None]], dim=1)
        self.rows.copy_(torch.cat([new_rows, self.rows])[:_BUFFER_CAPACITY])

    def resample_viewpoints(
        self, viewpoints: Tensor, categories: Tensor, probability: float, rng: RandomGenerator
    ) -> Tensor:
        """With `probability`, replace each viewpoint by a perturbed row of the buffer.

        The row has the same category or an unknown one. If there is none, the viewpoint stays.
        """
        count, row_categories = len(viewpoints), self.rows[:, 3]
        is_match = (row_categories == categories[:, None]) | (row_categories == UNKNOWN_CATEGORY)
        samples = self.rows[(rng.uniform(1, 2, count, _BUFFER_CAPACITY) * is_match).argmax(1), :3]
        samples = samples + torch.stack([rng.normal(count) * s for s in _VIEWPOINT_NOISE_STD], 1)
        samples[:, 1].clamp_(-1.5, 1.5)
        samples[:, 2].clamp_(0, 0.45)
        is_replaced = rng.bernoulli(probability, count) & is_match.any(1)
        return torch.where(is_replaced[:, None], samples, viewpoints)


def sample_viewpoints(limits: CameraRange, count: int, rng: RandomGenerator) -> Tensor:
    """Return `(count, 3)` in the units of `Camera`."""
    (min_distance, max_distance), (low, high) = limits.distance, limits.elevation
    azimuth, elevation = rng.uniform(*limits.azimuth, count), rng.uniform(low, high, count)
    if (mode := limits.usual_elevation) is not None and low < mode < high:
        elevation = torch.where(  # the inverse CDF of the triangular distribution
            elevation < mode,
            low + ((elevation - low) * (mode - low)).sqrt(),
            high - ((high - elevation) * (high - mode)).sqrt(),
        )
    perspective = rng.uniform(0.5 / max_distance, 0.5 / min_distance, count)
    return torch.stack([azimuth.deg2rad(), elevation.deg2rad(), perspective], dim=1)


def build_cameras(viewpoints: Tensor, roll: Tensor) -> Tensor:
    """Return cameras `(B, 7)` with a zoom of 1 and no shift."""
    zeros = torch.zeros_like(roll)
    return torch.column_stack([viewpoints, zeros + 1, zeros, zeros, roll])


def sample_cameras(limits: CameraRange, count: int, rng: RandomGenerator) -> Tensor:
    """Return cameras `(count, 7)` within `limits`, with a zoom of 1 and no shift or roll."""
    roll = torch.zeros(count, device=rng.device)
    return build_cameras(sample_viewpoints(limits, count, rng), roll)
