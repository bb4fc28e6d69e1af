"""Scoring models on held-out objects: IoU (Eq. 13), F-score and Chamfer distance."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning_fabric import Fabric
from torch import Tensor, nn
from torchmetrics.functional import spearman_corrcoef

from ssp3d.config.settings import THRESHOLD
from ssp3d.data.batches import EvaluationBatches
from ssp3d.data.samples import DatasetSplits, Sample, SampleDataset
from ssp3d.geometry.grids import Grid, as_array
from ssp3d.geometry.operations import voxels_to_mesh
from ssp3d.geometry.surfaces import QUANTIZATION_LEVELS, SURFACE_POINT_COUNT, read_render_geometry
from ssp3d.images.io import ImageRecord
from ssp3d.models.base import Predictions
from ssp3d.runtime.dataloader import open_dataloader
from ssp3d.runtime.distributed import all_gather_objects
from ssp3d.runtime.progress import show_progress
from ssp3d_layers import VoxelIoU, surface_distances, voxel_iou

IOU_THRESHOLDS = (0.2, THRESHOLD, 0.4, 0.5)
F_SCORE_DISTANCES = (0.01, 0.02, 0.05)  # as fractions of the grid's extent
MEAN_SHAPE_PREFIX = "mean_shape_"
ROW_COLUMNS = ("set", "category", "picture", "iou", "mean_shape_iou", "confidence", "doubtful")
SURFACE_COLUMNS = ("chamfer", *(f"f_score_{distance}" for distance in F_SCORE_DISTANCES))

InferFunction = Callable[[Tensor, Tensor], Predictions]  # of crops and category indices


class PredictionScores(NamedTuple):
    """One row per prediction."""

    iou: Tensor
    confidence: Tensor
    doubtful: Tensor
    surfaces: Tensor  # (predictions, SURFACE_COLUMNS), with no columns if they were not computed


class Scores(NamedTuple):
    """One model's scores on one split. Means are over an object's images, then over objects."""

    object_ious: Tensor  # (objects, IOU_THRESHOLDS)
    categories: Tensor  # (objects,)
    predictions: PredictionScores
    view_indices: list[tuple[int, int]]  # as in `EvaluationBatches`
    image_count: int

    @property
    def iou(self) -> float:
        return self._compute_mean_iou(THRESHOLD)

    def compute_category_ious(self, names: Sequence[str]) -> dict[str, float]:
        return {
            name: self._compute_mean_iou(THRESHOLD, self.categories == index)
            for index, name in enumerate(names)
            if index in self.categories
        }

    def summarize_ious(self, names: Sequence[str]) -> dict[str, Any]:
        rows = self.predictions
        correlation = spearman_corrcoef(rows.confidence.double(), rows.iou.double())
        return {
            "iou": self.iou,
            "objects": len(self.object_ious),
            "pictures": self.image_count,
            "category_iou": self.compute_category_ious(names),
            "threshold_iou": {
                str(threshold): self._compute_mean_iou(threshold) for threshold in IOU_THRESHOLDS
            },
            "confidence_correlation": float(correlation.nan_to_num()),
        }

    def summarize_surfaces(self) -> dict[str, Any]:
        if not self.predictions.surfaces.numel():
            return {}
        _, counts = torch.tensor(self.view_indices)[:, 0].unique_consecutive(return_counts=True)
        object_rows = self.predictions.surfaces.double().split(counts.tolist())
        chamfer, *f_scores = torch.stack([rows.mean(0) for rows in object_rows]).mean(0).tolist()
        return {
            "chamfer": chamfer,
            "f_score": dict(zip(map(str, F_SCORE_DISTANCES), f_scores, strict=True)),
        }

    def _compute_mean_iou(self, threshold: float, objects: Tensor | slice = slice(None)) -> float:
        return float(self.object_ious[objects, IOU_THRESHOLDS.index(threshold)].double().mean())


class MeanShape(nn.Module):
    """The baseline that ignores the image and predicts its category's mean labelled shape.

    A category without labelled shapes gets the mean of all shapes.
    """

    logits: Tensor

    def __init__(self, data: DatasetSplits) -> None:
        super().__init__()
        row_count = len(data.categories) + 1  # the unknown category, -1, indexes the last row
        sums = torch.zeros(row_count, *[data.resolution] * 3)
        counts = torch.zeros(row_count, 1, 1, 1)
        for index in range(len(data.labelled)):
            sample = data.labelled[index]
            grid = sample.get_grid(data.resolution)
            for row in {sample.category % row_count, row_count - 1}:
                sums[row] += grid
                counts[row] += 1
        means = torch.where(counts > 0, sums / counts, sums[-1] / counts[-1])
        self.register_buffer("logits", means.logit(1e-6))

    def forward(self, images: Tensor, categories: Tensor) -> Tensor:
        return self.logits[categories]

    def infer(self, crops: Tensor, categories: Tensor) -> Predictions:
        """As `Predictor.infer`, with a confidence of zero."""
        probabilities = self(crops, categories.cpu()).sigmoid().to(categories.device)
        zeros = probabilities.new_zeros(len(probabilities))
        return Predictions(probabilities, zeros, zeros.bool())


def score_models(
    models: Mapping[str, InferFunction],
    batches: EvaluationBatches,
    fabric: Fabric,
    workers: int,
    title: str | None = None,
    surfaces: bool = False,
) -> dict[str, Scores]:
    """Score all `models` in one pass over `batches`.

    Whole batches are sharded without padding, so the result does not depend on the world size.
    """
    if not len(batches):
        return {}
    _, object_indices = torch.tensor(batches.view_indices)[:, 0].unique(return_inverse=True)
    object_count = int(object_indices.max()) + 1
    batch_objects = object_indices.to(fabric.device).split(batches.batch_size)
    metrics = {name: _create_object_iou_metric(object_count, fabric) for name in models}
    shard = range(fabric.global_rank, len(batches), fabric.world_size)
    rows: dict[int, dict[str, list[list[float]]]] = {}
    with (
        open_dataloader(batches, shard, workers, fabric.device) as loader,
        show_progress(title if fabric.is_global_zero else None, len(shard)) as advance,
    ):
        for batch, (crops, targets, categories) in zip(shard, loader, strict=True):
            rows[batch] = {}
            for name, infer in models.items():
                probabilities, confidence, doubtful, _ = infer(crops, categories)
                metrics[name].update(probabilities, targets, batch_objects[batch])
                ious = voxel_iou(probabilities, targets, THRESHOLD, validate_args=False)
                columns = [categories, ious, confidence, doubtful]
                if surfaces:
                    samples = [batches.samples[i] for i, _ in batches.get_view_indices(batch)]
                    surface_scores = list(map(compute_surface_scores, probabilities, samples))
                    columns.append(torch.stack(surface_scores).to(fabric.device))
                rows[batch][name] = torch.column_stack(columns).tolist()
            advance("")
    rows = {batch: row for part in all_gather_objects(fabric, rows) for batch, row in part.items()}
    scores = {}
    for name, metric in metrics.items():
        table = torch.tensor([row for batch in sorted(rows) for row in rows[batch][name]])
        categories, ious, confidence, doubtful = table[:, :4].T
        scores[name] = Scores(
            metric.compute().cpu(),
            categories.new_empty(object_count).scatter_(0, object_indices, categories).long(),
            PredictionScores(ious, confidence, doubtful, table[:, 4:]),
            batches.view_indices,
            batches.image_count,
        )
    return scores


def summarize_scores(
    held_out: Mapping[str, Scores], paired: Mapping[str, Scores], data: DatasetSplits
) -> dict[str, Any]:
    """Build the results of a run and of `evaluate`. A model's name is the prefix of its keys."""

    def summarize_split(model_scores: Mapping[str, Scores], image_kind: str) -> dict[str, Any]:
        results = model_scores[""].summarize_ious(data.categories) if model_scores else {}
        for prefix, scores in model_scores.items():
            results[f"{prefix}iou"] = scores.iou
            results[f"{prefix}category_iou"] = scores.compute_category_ious(data.categories)
            results |= {prefix + key: value for key, value in scores.summarize_surfaces().items()}
        return results | {"scored_on": image_kind}

    return summarize_split(held_out, "renderings" if data.rendered else "pictures") | {
        "paired": summarize_split(paired, "photos") if paired else None,
        "split_hash": data.split_hash,
    }


def build_image_rows(
    split_name: str,
    model_scores: Mapping[str, Scores],
    samples: SampleDataset,
    categories: Sequence[str],
) -> Iterator[list[object]]:
    """Yield the `ROW_COLUMNS`, and any `SURFACE_COLUMNS`, of each prediction in a split."""
    if not model_scores:
        return
    model, baseline = model_scores[""], model_scores.get(MEAN_SHAPE_PREFIX)
    for row, (index, view) in enumerate(model.view_indices):
        sample = samples[index]
        image = sample.views[view]
        assert isinstance(image, ImageRecord)
        iou, confidence, doubtful, surfaces = (column[row] for column in model.predictions)
        yield [
            split_name,
            categories[sample.category],
            image.path,
            round(float(iou), 6),
            baseline and round(float(baseline.predictions.iou[row]), 6),
            round(float(confidence), 6),
            "yes" if doubtful else "no",
            *(round(value, 6) for value in surfaces.tolist()),
        ]


def compute_surface_scores(probabilities: Tensor, sample: Sample) -> Tensor:
    """Return the `SURFACE_COLUMNS` of one `(N, N, N)` prediction, in units of the grid's extent."""
    clouds = _sample_grid_surface(probabilities, seed=0), _sample_target_surface(sample)
    distances = surface_distances(*(torch.from_numpy(cloud)[None] for cloud in clouds))
    f_scores = distances.f_score(F_SCORE_DISTANCES)[0] * (probabilities > THRESHOLD).any().cpu()
    return torch.cat([distances.chamfer().float(), f_scores])


def _create_object_iou_metric(object_count: int, fabric: Fabric) -> VoxelIoU:
    """With each object as a category, the metric averages over its images on all ranks."""
    metric = VoxelIoU(
        IOU_THRESHOLDS,
        num_categories=object_count,
        average="none",
        sync_on_compute=fabric.world_size > 1,
    ).to(fabric.device)
    # torchmetrics warns in `compute` on a rank that has had no update.
    empty = torch.zeros(0, 1, 1, 1, device=fabric.device)
    metric.update(empty, empty, empty.flatten().long())
    return metric


def _sample_target_surface(sample: Sample) -> np.ndarray:
    """Return points on the CAD model if `prepare` stored them, and otherwise on the grid's mesh."""
    grid = sample.get_grid()
    if sample.surface is None:
        return _sample_grid_surface(grid, seed=1)
    quantized = read_render_geometry(sample.surface, len(grid)).surface[:3].T
    return (quantized + 0.5) / QUANTIZATION_LEVELS - 0.5


def _sample_grid_surface(grid: Grid, seed: int) -> np.ndarray:
    """Sample `(P, 3)` points on the grid's mesh uniformly. An empty grid gives its center."""
    import trimesh

    mesh = voxels_to_mesh(as_array(grid, "grid"), THRESHOLD)
    if not len(mesh.faces):
        return np.zeros((1, 3))
    surface = trimesh.Trimesh(mesh.vertices, mesh.faces, process=False)
    return np.asarray(trimesh.sample.sample_surface(surface, SURFACE_POINT_COUNT, seed=seed)[0])
