"""Selection of the shapes that represent a category."""

import hashlib
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssp3d_layers.checks import require_probabilities
from ssp3d_layers.voxel_encoder import VoxelEncoder

VOXELS_PER_CHUNK = 2**22
_FEATURES_HINT = " For shapes other than occupancy grids, pass features=."


def downsample_grids(grids: Tensor, max_resolution: int) -> Tensor:
    """Max-pool grids to at most `max_resolution`, which preserves thin parts, onto the CPU.

    Single-channel grids become bool. Several channels, such as colors, keep their values.
    """
    if grids.ndim not in (4, 5):
        raise ValueError(
            f"voxels has shape {tuple(grids.shape)}; expected (N, X, Y, Z) or (N, C, X, Y, Z)."
            + _FEATURES_HINT
        )
    size = list(grids.shape[-3:])
    min_length = min(VoxelEncoder.MIN_RESOLUTION, max_resolution)
    x, y, z = (
        min(length, max(min_length, round(length * max_resolution / max(size)))) for length in size
    )
    if grids.dtype == torch.bool and [x, y, z] == size:
        return grids.cpu()
    is_binary = grids.ndim == 4 or grids.shape[1] == 1 or not grids.is_floating_point()
    chunks = []
    for chunk in grids.split(max(1, VOXELS_PER_CHUNK // grids[0].numel())):
        require_probabilities(chunk, "voxels", _FEATURES_HINT)
        if [x, y, z] != size:
            chunk = F.adaptive_max_pool3d(chunk.float(), (x, y, z))
        chunks.append((chunk > 0.5 if is_binary else chunk).cpu())
    return torch.cat(chunks)


def find_distinct_shapes(shapes: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first index of each distinct shape among `indices`, and its occurrence count."""
    groups: dict[bytes, list[int]] = {}
    for index in indices.tolist():
        data = shapes[index].contiguous().flatten().view(torch.uint8).numpy()
        packed = np.packbits(data) if shapes.dtype == torch.bool else data
        groups.setdefault(hashlib.sha256(packed.tobytes()).digest(), []).append(index)
    first_indices = torch.tensor([group[0] for group in groups.values()], device="cpu")
    return first_indices, torch.tensor([len(group) for group in groups.values()], device="cpu")


def select_nearest_rows(features: Tensor, weights: Tensor, count: int, seed: int) -> list[int]:
    """Run k-means on (N, C) features, and return a distinct row near each of `count` centers."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings():
        # Different shapes can have equal features; coincident centers are handled below.
        warnings.simplefilter("ignore", ConvergenceWarning)
        kmeans = KMeans(count, n_init=10, random_state=seed % 2**32)
        # In float64, rounding in threaded sums is too small to change which row is nearest.
        distances = kmeans.fit_transform(features.double().numpy(), sample_weight=weights.numpy())
    selected: list[int] = []
    for center_distances in distances.T.astype(np.float32):
        center_distances[selected] = np.inf
        selected.append(int(center_distances.argmin()))
    return sorted(selected)
