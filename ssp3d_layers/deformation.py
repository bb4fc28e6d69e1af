"""Shape augmentation by uniform and piecewise linear scaling of each axis."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ssp3d_layers.camera import cell_centres
from ssp3d_layers.checks import as_cubes, as_occupied, require_fraction
from ssp3d_layers.grids import bounding_extents, find_occupied_slices, resample_grids
from ssp3d_layers.iou_loss import soft_iou

_SEGMENT_COUNT = 8
_MIN_SYMMETRY_IOU = 0.75  # IoU of a shape with its mirror image, or with its x-z transpose
_KEEP_SQUARE_PROBABILITY = 0.85


class Deformation(NamedTuple):
    """For each shape and axis, an increasing piecewise linear map of the grid's [-1, 1].

    Args:
        source_knots: `(B, 3, K)` coordinates before the deformation.
        target_knots: `(B, 3, K)` coordinates after it.
        signs: `(B, 3, 1)`: -1 where the result is mirrored, and 1 elsewhere.

    >>> knots = torch.tensor([-1.0, 1.0]).expand(1, 3, 2)
    >>> Deformation(knots, knots / 2, torch.ones(1, 3, 1)).extents
    tensor([[0.5000, 0.5000, 0.5000]])
    """

    source_knots: Tensor
    target_knots: Tensor
    signs: Tensor

    @property
    def extents(self) -> Tensor:
        """The `(B, 3)` half-extents of the deformed shapes' bounding boxes."""
        return self.target_knots[..., -1]

    def mirrored(self, axes: Tensor) -> Self:
        """Add a reflection.

        Args:
            axes: `(B,)`: the axis along which each result is mirrored, or -1 for none.

        Returns:
            A new deformation.
        """
        is_flipped = torch.arange(3, device=axes.device) == axes[:, None]
        return self._replace(signs=self.signs * (1 - 2 * is_flipped[..., None].float()))

    def at(self, coordinates: Tensor) -> Tensor:
        """Evaluate the maps.

        Args:
            coordinates: `(C,)` in [-1, 1], used for every axis.

        Returns:
            `(B, 3, C)` deformed coordinates.
        """
        starts, lengths = self.source_knots[:, :, None, :-1], self.source_knots.diff()[:, :, None]
        fractions = ((coordinates[:, None] - starts) / lengths).clamp(0, 1)  # (B, 3, C, segments)
        return (
            self.target_knots[..., :1] + (fractions * self.target_knots.diff()[:, :, None]).sum(3)
        ) * self.signs

    def apply(self, grids: Tensor, resolution: int | None = None) -> Tensor:
        """Deform grids, so that thin parts neither vanish nor thicken.

        An output slice is the union of the input slices that map into it. If there is none, it is
        the intersection of its two neighbors.

        Args:
            grids: `(B, N, N, N)` or `(B, 1, N, N, N)`, occupied above 0.5.
            resolution: the output resolution M; by default, N.

        Returns:
            Float32 `(B, M, M, M)` zeros and ones.
        """
        occupancy = as_occupied(as_cubes(grids, "grids"))
        if len(occupancy) != len(self.signs):
            raise ValueError(
                f"grids has shape {tuple(grids.shape)}; expected one grid for each of "
                f"{len(self.signs)} deformations."
            )
        output_size, device = resolution or occupancy.shape[1], occupancy.device
        is_occupied = find_occupied_slices(occupancy.byte())
        is_inside = is_occupied.cummax(2).values * is_occupied.flip(2).cummax(2).values.flip(
            2
        )  # (B, 3, old)
        positions = self.at(cell_centres(occupancy.shape[1], device))
        target_indices = (
            ((positions + 1) * output_size / 2).floor().clamp(0, output_size - 1)[:, :, None]
        )
        offsets = (
            target_indices - torch.arange(output_size, device=device)[:, None]
        )  # (B, 3, new, old)
        spans = (offsets[..., :-1] * offsets[..., 1:] < 0) * is_inside[:, :, None, 1:]
        weights = (offsets == 0) + (F.pad(spans, (1, 0)) | F.pad(spans, (0, 1))).float() * 0.5
        return resample_grids(occupancy, weights, threshold=0.75)


class RandomDeformation(nn.Module):
    """Randomly rescales centered shapes, preserving their symmetries and their longest extent.

    The order of the x and z extents is preserved, and shapes that are round or square from above
    usually remain so. The strength varies between shapes.

    Args:
        stretch: the standard deviation of each axis's log scale.
        warp: the standard deviation of the log scale of each segment of an axis.

    >>> RandomDeformation()(torch.ones(2, 8, 8, 8)).shape
    torch.Size([2, 8, 8, 8])
    """

    def __init__(self, stretch: float = 0.2, warp: float = 0.2) -> None:
        super().__init__()
        require_fraction(stretch, "stretch")
        require_fraction(warp, "warp")
        self.stretch, self.warp = stretch, warp

    def forward(self, grids: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Sample deformations and apply them.

        Args:
            grids: `(B, N, N, N)` or `(B, 1, N, N, N)`, occupied above 0.5.
            generator: the random number generator; by default, the global one.

        Returns:
            Float32 `(B, N, N, N)` zeros and ones.
        """
        return self.sample(grids, generator).apply(grids)

    def sample(self, grids: Tensor, generator: torch.Generator | None = None) -> Deformation:
        """Sample deformations, to apply to a shape's points or to its grids at any resolution.

        Args:
            grids: `(B, N, N, N)` or `(B, 1, N, N, N)`, occupied above 0.5.
            generator: the random number generator; by default, the global one.

        Returns:
            One deformation per shape.
        """
        occupancy = as_occupied(as_cubes(grids, "grids")).float()
        batch_size, device, extents = len(occupancy), occupancy.device, bounding_extents(occupancy)
        dtype = torch.float32  # whatever the default dtype

        def sample_normal(*shape: int) -> Tensor:
            return torch.randn(batch_size, *shape, dtype=dtype, device=device, generator=generator)

        warp, stretch, square_sample = torch.rand(
            3, batch_size, 1, dtype=dtype, device=device, generator=generator
        )
        # Segments are shortest and vary most at the ends, which sets the thickness of legs.
        knots = (
            torch.linspace(-1, 1, _SEGMENT_COUNT + 1, dtype=dtype, device=device) * math.pi / 2
        ).sin()
        edge_gain = 1 + cell_centres(_SEGMENT_COUNT, device) ** 4
        scales = sample_normal(3, _SEGMENT_COUNT) * self.warp * (0.5 + warp[..., None]) * edge_gain
        for axis in (0, 2):
            symmetrized = (scales[:, axis] + scales[:, axis].flip(1)) / math.sqrt(2)
            is_symmetric = (
                soft_iou(occupancy, occupancy.flip(axis + 1))[:, None] > _MIN_SYMMETRY_IOU
            )
            scales[:, axis] = torch.where(is_symmetric, symmetrized, scales[:, axis])
        positions = F.pad((knots.diff() * scales.exp()).cumsum(2), (1, 0))

        new_extents = extents * (sample_normal(3) * self.stretch * (0.3 + 1.4 * stretch)).exp()
        is_swapped = (extents[:, :1] - extents[:, 2:]) * (
            new_extents[:, :1] - new_extents[:, 2:]
        ) < 0
        new_extents = torch.where(is_swapped, new_extents.flip(1), new_extents)
        target_knots = (2 * positions / positions[..., -1:] - 1) * new_extents[..., None]
        is_square = soft_iou(occupancy, occupancy.transpose(1, 3)) > _MIN_SYMMETRY_IOU
        is_square &= (extents[:, 0] == extents[:, 2]) & (
            square_sample[:, 0] < _KEEP_SQUARE_PROBABILITY
        )
        target_knots[:, 2] = torch.where(is_square[:, None], target_knots[:, 0], target_knots[:, 2])
        target_knots *= (extents.amax(1) / target_knots[..., -1].amax(1)).view(-1, 1, 1)
        return Deformation(
            knots * extents[..., None], target_knots, extents.new_ones(batch_size, 3, 1)
        )
