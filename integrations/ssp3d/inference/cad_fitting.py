"""Retrieving the CAD model that is nearest to a prediction, and deforming it to fit.

The deformation is piecewise linear along each axis: the axis is divided into slabs, and each slab
is scaled uniformly. A seat can thus move independently of the backrest, while axis-aligned faces
stay axis-aligned and edges stay sharp.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ssp3d.config.settings import THRESHOLD
from ssp3d.geometry.meshes import Mesh
from ssp3d.geometry.operations import voxelise
from ssp3d.geometry.pinhole import PinholeCamera
from ssp3d.inference.cad_library import (
    SEARCH_RESOLUTION,
    CadLibrary,
    compute_descriptor,
    find_bounds,
    to_search_grid,
)
from ssp3d.rendering.rasterizer import render_silhouette
from ssp3d.runtime.io import escape_surrogates
from ssp3d_layers import resample_grids, soft_iou

_GRID_CANDIDATES, _MESH_CANDIDATES = 12, 5  # deformed as grids, and then ranked as meshes
_SLAB_COUNT = 14
_STEP_COUNT, _LEARNING_RATE = 35, 0.06
# Distortion penalties, in IoU per squared log scale factor.
_NONUNIFORMITY_WEIGHT, _ANISOTROPY_WEIGHT = 0.05, 0.03
_SHARPENING_FACTOR = 2.5  # thin parts have low probabilities, and would otherwise be underweighted
_OUTSIDE_MASK_WEIGHT = 0.4  # above 0, because the object may be occluded there
_MASK_DILATION = 0.04  # as a fraction of the image size, to allow for camera error
_SILHOUETTE_WEIGHT = 0.5


class MaskedView(NamedTuple):
    """An image's mask, with the camera that projects the shape onto it."""

    mask: np.ndarray  # (H, W) bool
    camera: PinholeCamera


@dataclass(frozen=True, eq=False)
class CadFit:
    """The CAD model that `Reconstruction.fit_cad` selected, and the quality of the fit.

    Args:
        name: "category/object", as in the dataset.
        iou: the IoU with the predicted shape.
        silhouette_iou: the mean IoU with the images' masks, or None without masks or cameras.
        stretch: the scale factors along x, y and z, from a model whose longest side is 1.
        mesh: the deformed model.
        voxels: its occupancy, `(N, N, N)` bool.
    """

    name: str
    iou: float
    silhouette_iou: float | None
    stretch: tuple[float, ...]
    mesh: Mesh = field(repr=False)
    voxels: np.ndarray = field(repr=False)

    def to_dict(self) -> dict[str, object]:
        """Return the `cad` field of a prediction's JSON record."""
        return {
            "name": escape_surrogates(self.name),
            "iou": round(self.iou, 3),
            "silhouette_iou": self.silhouette_iou and round(self.silhouette_iou, 3),
            "stretch": self.stretch,
        }


def fit_cad(
    library: CadLibrary,
    probabilities: Tensor,
    category: str | None,
    views: Sequence[MaskedView],
    mirror_axis: int | None,
) -> CadFit:
    """Return the best fit to `(N, N, N)` probabilities, of which some must exceed the threshold."""
    target, center = to_search_grid(probabilities), SEARCH_RESOLUTION // 2
    # Shapes are centered in the grid, so symmetric bounds restore the extent of a missing part.
    half_extents = (find_bounds(target > THRESHOLD) - center).abs().amax(1, keepdim=True)
    target_bounds = center + half_extents * torch.tensor([-1, 1])
    sharpened = (THRESHOLD + _SHARPENING_FACTOR * (target - THRESHOLD)).clamp(max=1)
    target = torch.maximum(target, sharpened) * _compute_mask_weights(views)
    candidates = _retrieve_candidates(library, category, target, target_bounds)
    source_edges, fitted_edges, scores = _optimize_slabs(
        library.grids[candidates], library.bounds[candidates], target, target_bounds, mirror_axis
    )

    def score_mesh(row: int) -> tuple[float, CadFit]:
        index = int(candidates[row])
        original = library.load_mesh(index)
        knots = (
            edges[row].numpy() / SEARCH_RESOLUTION - 0.5 for edges in (source_edges, fitted_edges)
        )
        coordinates = list(map(np.interp, original.vertices.T, *knots))
        mesh = Mesh(np.column_stack(coordinates), original.faces)
        voxels = voxelise(mesh, len(probabilities), fit=False)
        silhouette_ious = [
            _compute_iou(render_silhouette(mesh, view.camera), view.mask) for view in views
        ]
        extents, original_extents = (
            np.ptp(vertices, axis=0).clip(min=1e-6)
            for vertices in (mesh.vertices, original.vertices)
        )
        fit = CadFit(
            library.names[index],
            _compute_iou(voxels, probabilities.numpy() > THRESHOLD),
            float(np.mean(silhouette_ious)) if silhouette_ious else None,
            tuple((extents / original_extents).round(3).tolist()),
            mesh,
            voxels,
        )
        overlap = float(soft_iou(to_search_grid(torch.from_numpy(voxels))[None], target[None]))
        return overlap + _SILHOUETTE_WEIGHT * (fit.silhouette_iou or 0), fit

    scored_fits = map(score_mesh, scores.argsort(descending=True)[:_MESH_CANDIDATES].tolist())
    return max(scored_fits, key=lambda scored: scored[0])[1]


def _compute_mask_weights(views: Sequence[MaskedView]) -> Tensor:
    """Return a weight for each voxel, which decreases with each mask that excludes it."""
    shape = (SEARCH_RESOLUTION,) * 3
    centers = (np.indices(shape).reshape(3, -1).T + 0.5) / SEARCH_RESOLUTION - 0.5
    inside_fraction = np.ones(len(centers))
    for mask, camera in views:
        dilated = ndimage.maximum_filter(mask, round(2 * _MASK_DILATION * len(mask)))
        pixels = camera.project(centers)[0].T[::-1] - 0.5
        inside_fraction -= ~ndimage.map_coordinates(dilated, pixels, order=0) / len(views)
    weights = _OUTSIDE_MASK_WEIGHT + (1 - _OUTSIDE_MASK_WEIGHT) * inside_fraction
    return torch.from_numpy(weights).float().view(shape)


def _retrieve_candidates(
    library: CadLibrary, category: str | None, target: Tensor, target_bounds: Tensor
) -> Tensor:
    """Return the indices of the models with the most similar descriptor and proportions."""
    indices = library.select_category(category)
    descriptor = compute_descriptor(target, target_bounds).expand(len(indices), -1, -1, -1)
    log_scales = (target_bounds.diff() / library.bounds[indices].diff()).log()
    scores = soft_iou(library.descriptors[indices], descriptor) - _compute_distortion(log_scales)
    return indices[scores.argsort(descending=True)[:_GRID_CANDIDATES]]


@torch.inference_mode(False)
@torch.enable_grad()
def _optimize_slabs(
    grids: Tensor, bounds: Tensor, target: Tensor, target_bounds: Tensor, mirror_axis: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the source and fitted slab edges `(K, 3, slabs + 1)` in voxels, and scores `(K,)`."""
    low, high = bounds.float().split(1, dim=2)
    source_edges = torch.lerp(low, high, torch.linspace(0, 1, _SLAB_COUNT + 1))
    occupancy = grids.float()
    targets = target.clone().expand_as(occupancy)
    is_mirrored = torch.tensor([[axis == mirror_axis] for axis in range(3)])
    extents = target_bounds.diff()
    log_widths = (extents / _SLAB_COUNT).log().repeat(len(grids), 1, _SLAB_COUNT).requires_grad_()

    def evaluate_fit() -> tuple[Tensor, Tensor]:
        widths = torch.where(is_mirrored, (log_widths + log_widths.flip(2)) / 2, log_widths).exp()
        # The longest extent is fixed, because it defines the grid's scale.
        widths = widths * extents.max() / widths.sum(2).amax(1)[:, None, None]
        edges = torch.cat([torch.zeros_like(low), widths.cumsum(2)], dim=2)
        edges = edges + (SEARCH_RESOLUTION - edges[..., -1:]) / 2
        deformed = resample_grids(occupancy, _compute_resampling_weights(source_edges, edges))
        distortion = _compute_distortion((widths / source_edges.diff()).log())
        return edges, soft_iou(deformed, targets) - distortion

    optimizer = torch.optim.Adam([log_widths], _LEARNING_RATE, betas=(0.7, 0.9))
    for step in range(_STEP_COUNT):
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / _STEP_COUNT)
        optimizer.zero_grad()
        (-evaluate_fit()[1].sum()).backward()
        optimizer.step()
    fitted_edges, scores = evaluate_fit()
    return source_edges, fitted_edges.detach(), scores.detach()


def _compute_resampling_weights(source_edges: Tensor, edges: Tensor) -> Tensor:
    """Return `(K, 3, output, input)`: the overlap of each deformed voxel slice with each output."""
    boundaries = torch.arange(SEARCH_RESOLUTION + 1.0)
    offsets = boundaries[:, None] - source_edges[..., None, :-1]
    fractions = (offsets / source_edges.diff()[..., None, :]).clamp(0, 1)
    deformed = edges[..., :1] + (fractions * edges.diff()[..., None, :]).sum(3)
    return (deformed[..., None, :] - boundaries[:-1, None]).clamp(0, 1).diff(dim=3)


def _compute_distortion(log_scales: Tensor) -> Tensor:
    """Return the penalty `(K,)` for the slabs' log scale factors `(K, 3, slabs)`."""
    nonuniformity = log_scales.var(2, correction=0).mean(1)
    anisotropy = log_scales.mean(2).var(1, correction=0)
    return _NONUNIFORMITY_WEIGHT * nonuniformity + _ANISOTROPY_WEIGHT * anisotropy


def _compute_iou(first: np.ndarray, second: np.ndarray) -> float:
    return float((first & second).sum() / max((first | second).sum(), 1))
