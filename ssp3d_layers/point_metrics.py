"""Chamfer distance and F-score between points on two surfaces. Clouds are (B, P, 3)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ssp3d_layers.checks import is_capturing_graph, is_sequence, promote_to_float32, require_tensor

_MAX_PAIRS_PER_CHUNK = 2**23  # bounds memory
_MIN_PAIRS_FOR_TREE = 2**20  # from this many pairs of points, a k-d tree is faster on a CPU


class SurfaceDistances(NamedTuple):
    """The distance from each point to its nearest neighbor in the other cloud.

    Args:
        accuracy: `(B, P)`, from the predicted points.
        completeness: `(B, Q)`, from the target points.

    >>> SurfaceDistances(torch.tensor([[1.0]]), torch.tensor([[1.0, 3.0]])).chamfer()
    tensor([3.])
    """

    accuracy: Tensor
    completeness: Tensor

    def chamfer(self, squared: bool = False) -> Tensor:
        """Sum the mean distances of the two directions.

        Args:
            squared: square the distances before averaging.

        Returns:
            `(B,)`.
        """
        accuracy, completeness = (values.square() if squared else values for values in self)
        return accuracy.mean(1) + completeness.mean(1)

    def f_score(self, threshold: float | Sequence[float]) -> Tensor:
        """Compute the harmonic mean of precision and recall.

        Args:
            threshold: a point is matched strictly below this distance. One, or a sequence of T.

        Returns:
            `(B,)`, or `(B, T)` for a sequence of thresholds; NaN where a distance is NaN.
        """
        thresholds = self.accuracy.new_tensor(as_distance_thresholds(threshold))
        precision, recall = ((values[..., None] < thresholds).float().mean(1) for values in self)
        scores = 2 * precision * recall / (precision + recall).clamp(min=1e-12)
        has_nan = self.accuracy.isnan().any(1) | self.completeness.isnan().any(1)
        scores = scores.masked_fill(has_nan[:, None], math.nan)
        return scores if is_sequence(threshold) else scores[:, 0]


def surface_distances(prediction: Tensor, target: Tensor) -> SurfaceDistances:
    """Compute Euclidean nearest-neighbor distances in both directions.

    Args:
        prediction: `(B, P, 3)` points.
        target: `(B, Q, 3)` points.

    Returns:
        `(B, P)` and `(B, Q)` distances in at least float32, with gradients for both clouds.

    >>> surface_distances(torch.zeros(1, 1, 3), torch.tensor([[[3.0, 4, 0]]])).accuracy
    tensor([[5.]])
    """
    for name, cloud in ("prediction", prediction), ("target", target):
        require_tensor(cloud, name)
        if cloud.ndim != 3 or cloud.shape[2] != 3 or not cloud.shape[1]:
            raise ValueError(
                f"{name} has shape {tuple(cloud.shape)}; expected (B, P, 3), with P at least 1."
            )
    if len(prediction) != len(target):
        raise ValueError(
            f"prediction has {len(prediction)} clouds and target {len(target)}; "
            "expected the same batch size."
        )
    prediction, target = promote_to_float32(prediction), promote_to_float32(target)
    return SurfaceDistances(
        _compute_nearest_distances(prediction, target),
        _compute_nearest_distances(target, prediction),
    )


def chamfer_distance(prediction: Tensor, target: Tensor, *, squared: bool = False) -> Tensor:
    """Compute the mean distance to the other cloud's nearest point, summed over both directions.

    Args:
        prediction: `(B, P, 3)` points.
        target: `(B, Q, 3)` points.
        squared: square the distances before averaging.

    Returns:
        `(B,)` in at least float32, with gradients for both clouds.

    >>> chamfer_distance(torch.zeros(1, 1, 3), torch.tensor([[[1.0, 0, 0], [3.0, 0, 0]]]))
    tensor([3.])
    """
    return surface_distances(prediction, target).chamfer(squared)


def f_score(
    prediction: Tensor, target: Tensor, threshold: float | Sequence[float] = 0.01
) -> Tensor:
    """Compute the harmonic mean of precision and recall.

    Args:
        prediction: `(B, P, 3)` points.
        target: `(B, Q, 3)` points.
        threshold: a point is matched if the other cloud has one nearer than this, in the clouds'
            units. One distance, or a sequence of T.

    Returns:
        `(B,)`, or `(B, T)` for a sequence of thresholds, without gradient; NaN for a cloud that
        contains NaN.

    >>> f_score(torch.zeros(1, 1, 3), torch.tensor([[[1.0, 0, 0], [3.0, 0, 0]]]), [0.5, 2, 4])
    tensor([[0.0000, 0.6667, 1.0000]])
    """
    return surface_distances(prediction, target).f_score(threshold)


def as_distance_thresholds(threshold: Any) -> list[float]:
    """Validate one distance threshold, or a sequence of them, and return a list."""
    distances = [float(value) for value in (threshold if is_sequence(threshold) else [threshold])]
    if not distances or not all(0 < distance < math.inf for distance in distances):
        raise ValueError(f"threshold is {threshold}; expected one or more distances above 0.")
    return distances


def _compute_nearest_distances(queries: Tensor, points: Tensor) -> Tensor:
    """The search is detached, so the backward pass stores P differences instead of P × Q."""
    indices = _find_nearest_indices(queries.detach(), points.detach())
    return (queries - points.take_along_dim(indices[..., None], dim=1)).norm(dim=2)


def _find_nearest_indices(queries: Tensor, points: Tensor) -> Tensor:
    batch_size, pair_count = len(queries), queries.shape[1] * points.shape[1]
    use_tree = batch_size and pair_count >= _MIN_PAIRS_FOR_TREE and queries.is_cpu
    if use_tree and not is_capturing_graph() and queries.isfinite().all() & points.isfinite().all():
        from scipy.spatial import KDTree

        # Uncompacted nodes are several times faster for queries that are far from the surface.
        indices = [
            KDTree(cloud, 32, compact_nodes=False, balanced_tree=False).query(query_cloud)[1]
            for cloud, query_cloud in zip(points.numpy(), queries.numpy(), strict=True)
        ]
        return torch.stack([torch.from_numpy(row) for row in indices])
    chunk_size = max(1, _MAX_PAIRS_PER_CHUNK // max(1, batch_size * points.shape[1]))
    differences = (chunk[:, :, None] - points[:, None] for chunk in queries.split(chunk_size, 1))
    return torch.cat([chunk.square().sum(3).argmin(2) for chunk in differences], dim=1)
