"""The prototype shapes of §3.1."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from ssp3d_layers.autoencoder import encode_in_batches, train_autoencoder
from ssp3d_layers.checks import (
    as_categories,
    as_dense,
    require_finite,
    require_positive,
    require_probabilities,
    require_shape,
)
from ssp3d_layers.clustering import downsample_grids, find_distinct_shapes, select_nearest_rows
from ssp3d_layers.voxel_encoder import PAPER_WIDTHS, VoxelEncoder


class PrototypeBank(nn.Module):
    """Prototype shapes and their categories, held as buffers so that they are saved with a model.

    `load_state_dict` accepts any number of prototypes and categories, if each prototype has the
    same tensor shape as this bank's.

    Args:
        voxels: `(P, ...)` shapes: occupancy grids `(P, X, Y, Z)` or `(P, C, X, Y, Z)`, or any
            floating-point representation that a custom encoder takes.
        categories: `(P,)` indices from 0. Without them, all prototypes are of category 0.
        num_categories: by default, the highest index plus one.

    >>> bank = PrototypeBank(torch.ones(3, 8, 8, 8), [0, 0, 2])
    >>> len(bank), bank.num_categories, bank.counts.tolist()
    (3, 3, [2, 0, 1])
    """

    voxels: Tensor  # (P, ...) float; single-channel grids are stored without the channel axis
    categories: Tensor  # (P,) int64
    counts: Tensor  # (num_categories,) int64: the number of prototypes in each category

    def __init__(
        self,
        voxels: Tensor,
        categories: Tensor | Sequence[int] | None = None,
        *,
        num_categories: int | None = None,
    ) -> None:
        super().__init__()
        shapes, categories, num_categories = _as_labelled_shapes(voxels, categories, num_categories)
        if shapes.is_floating_point():
            require_finite(shapes, "voxels")
        else:
            require_probabilities(shapes, "voxels", " Other shapes must be floating point.")
        self._has_channel_axis = shapes.ndim == 5 and shapes.shape[1] == 1
        shapes = shapes[:, 0] if self._has_channel_axis else shapes
        self.register_buffer("voxels", shapes.to(torch.float32, copy=True).contiguous())
        self.register_buffer("categories", categories.clone())
        self.register_buffer("counts", categories.bincount(minlength=num_categories))

    @classmethod
    def fit(
        cls,
        voxels: Tensor,
        categories: Tensor | Sequence[int] | None = None,
        per_category: int = 3,
        *,
        features: Tensor | None = None,
        steps: int = 200,
        seed: int = 0,
        batch_size: int = 16,
        widths: Sequence[int] = PAPER_WIDTHS,
        max_resolution: int = VoxelEncoder.PAPER_RESOLUTION,
        num_categories: int | None = None,
        device: torch.device | str | None = None,
    ) -> Self:
        """Run k-means on shape features in each category, and keep the shape nearest each center.

        A category with at most `per_category` distinct shapes keeps each of them once. The global
        random state is neither read nor changed.

        Args:
            voxels: `(N, X, Y, Z)` or `(N, C, X, Y, Z)` grids in [0, 1]; a single channel is
                binarized at 0.5. With `features`, `(N, ...)` shapes of any representation.
            categories: `(N,)` indices from 0, or None to cluster all shapes together.
            per_category: the number of clusters.
            features: `(N, D)` embeddings to cluster. They replace the 3D autoencoder, and the
                selected shapes are stored unchanged.
            steps: the autoencoder's training steps.
            seed: the seed of the autoencoder and of k-means.
            batch_size: the autoencoder's batch size.
            widths: the widths of the autoencoder's `VoxelEncoder`.
            max_resolution: without `features`, longer grids are max-pooled to this size.
            num_categories: by default, the highest index plus one.
            device: where the autoencoder trains; by default, the device of `voxels`.

        Returns:
            A bank on the device of `voxels`.

        >>> clouds = torch.randn(10, 64, 3)
        >>> PrototypeBank.fit(clouds, features=clouds.std(1)).shapes.shape
        torch.Size([3, 64, 3])
        """
        require_positive(
            per_category=per_category, batch_size=batch_size, max_resolution=max_resolution
        )
        if steps < 0:
            raise ValueError(f"steps is {steps}; expected 0 or more.")
        shapes, categories, num_categories = _as_labelled_shapes(voxels, categories, num_categories)
        categories = categories.cpu()
        if features is None:
            shapes = downsample_grids(shapes, max_resolution)
        else:
            require_shape(features, "features", len(shapes), "D")
            require_finite(features, "features")
            shapes, features = shapes.cpu(), features.detach().cpu()

        encoder = None
        selected = []
        for category in categories.unique():
            indices, counts = find_distinct_shapes(shapes, torch.where(categories == category)[0])
            if len(indices) > per_category:
                if features is not None:
                    embeddings = features[indices]
                else:
                    if encoder is None:
                        encoder = train_autoencoder(
                            shapes,
                            steps=steps,
                            batch_size=batch_size,
                            widths=widths,
                            seed=seed,
                            device=torch.device(voxels.device if device is None else device),
                        ).encoder
                    embeddings = encode_in_batches(encoder, shapes, indices)
                indices = indices[select_nearest_rows(embeddings, counts, per_category, seed)]
            selected.append(indices)
        indices = torch.cat(selected)
        prototypes = shapes[indices].to(voxels.device)
        return cls(prototypes, categories[indices], num_categories=num_categories)

    @property
    def shapes(self) -> Tensor:
        """The `(P, ...)` prototypes in the layout that the bank received, as encoders get them."""
        return self.voxels[:, None] if self._has_channel_axis else self.voxels

    @property
    def num_categories(self) -> int:
        """The number of categories, including those without prototypes."""
        return len(self.counts)

    @property
    def resolution(self) -> int | tuple[int, ...]:
        """R for cubic grids, and `(X, Y, Z)` for other grids."""
        if self.voxels.ndim not in (4, 5):
            raise ValueError(
                f"The bank has shape {tuple(self.voxels.shape)}; only grids have a resolution."
            )
        size = tuple(self.voxels.shape[-3:])
        return size[0] if size[0] == size[1] == size[2] else size

    def __len__(self) -> int:
        return len(self.voxels)

    def extra_repr(self) -> str:
        return f"shape={tuple(self.voxels.shape)}, num_categories={self.num_categories}"

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        buffers = dict(self.named_buffers())
        # Resize all buffers or none, so that a size mismatch leaves this bank consistent.
        if all(
            prefix + name in state_dict and state_dict[prefix + name].shape[1:] == buffer.shape[1:]
            for name, buffer in buffers.items()
        ):
            for name, buffer in buffers.items():
                shape = state_dict[prefix + name].shape
                if shape != buffer.shape:
                    setattr(self, name, buffer.new_empty(shape))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _as_labelled_shapes(
    voxels: Tensor, categories: Tensor | Sequence[int] | None, num_categories: int | None
) -> tuple[Tensor, Tensor, int]:
    """Validate the arguments, and return dense shapes, their categories and the category count."""
    shapes = as_dense(voxels, "voxels").detach()
    if shapes.numel() == 0 or shapes.ndim < 2:
        raise ValueError(
            f"voxels has shape {tuple(voxels.shape)}; expected one or more shapes, (N, ...)."
        )
    if categories is None:
        categories = [0] * len(shapes)
    indices = as_categories(categories, len(shapes), shapes.device)
    low, high = int(indices.min()), int(indices.max())
    if low < 0:
        raise ValueError(
            f"categories contains {low}; expected indices from 0, or categories=None if the "
            "shapes have none."
        )
    if num_categories is not None and high >= num_categories:
        raise ValueError(
            f"categories contains {high}; expected 0 to {num_categories - 1}, "
            f"as num_categories is {num_categories}."
        )
    return shapes, indices, high + 1 if num_categories is None else num_categories
