"""`Evaluator`: a training run's validation metrics, final results and preview."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning_fabric import Fabric
from torch import nn

from ssp3d.config.settings import THRESHOLD, HardwareSettings
from ssp3d.data.batches import EvaluationBatches
from ssp3d.data.samples import DatasetSplits, SampleDataset
from ssp3d.evaluation.metrics import (
    MEAN_SHAPE_PREFIX,
    InferFunction,
    MeanShape,
    Scores,
    score_models,
    summarize_scores,
)
from ssp3d.inference.predictor import Predictor
from ssp3d.inference.previews import write_preview
from ssp3d.inference.serialization import ModelConfig
from ssp3d.runtime.distributed import count_workers, uses_bfloat16

_MAX_PERIODIC_OBJECTS, _MAX_VALIDATION_OBJECTS, _MAX_PREVIEW_OBJECTS = 512, 2000, 12


@dataclass(frozen=True)
class Evaluator:
    """Scores the networks of a run on its dataset."""

    data: DatasetSplits
    config: ModelConfig
    fabric: Fabric
    hardware: HardwareSettings
    limit: int | None  # the maximum number of objects per split

    def compute_validation_metrics(self, network: nn.Module) -> dict[str, float]:
        """Compute the validation metrics that are logged during training."""
        models = {"val_iou": self._build_infer_function(network)}
        model_scores = self._score_split(models, self.data.val, _MAX_PERIODIC_OBJECTS)
        return {tag: scores.iou for tag, scores in model_scores.items()}

    def validate_images(self) -> None:
        """Decode the validation images, so that a corrupt one raises before the first step."""
        self._score_split({}, self.data.val, _MAX_PERIODIC_OBJECTS)

    def compute_results(self, final: nn.Module, warmed_up: nn.Module) -> dict[str, Any]:
        """Compute the scores of `results.json`. This is a run's only use of the test split."""
        data, models = self.data, {"": self._build_infer_function(final)}
        val = self._score_split(
            models, data.val, _MAX_VALIDATION_OBJECTS, "validation", data.all_views
        )
        models[MEAN_SHAPE_PREFIX] = MeanShape(data).infer
        test = self._score_split(models, data.test, len(data.test), "test", data.all_views)
        paired = self._score_split(models, data.paired, None, "photos", all_views=True)
        if warmed_up is not final:  # on first views only, which nearly halves the total time
            warmup = {"warmup_": self._build_infer_function(warmed_up)}
            test |= self._score_split(warmup, data.test, len(data.test), "warm-up")
        elif test:
            test["warmup_"] = test[""]

        defaults: dict[str, Any] = {}
        for prefix in "", "warmup_", MEAN_SHAPE_PREFIX:
            defaults |= {f"{prefix}iou": None, f"{prefix}category_iou": {}}
        return {
            **defaults,
            **summarize_scores(test, paired, data),
            "val_iou": val[""].iou if val else None,
        }

    def write_preview(self, network: nn.Module, path: Path) -> None:
        """Write a PNG of input images, predictions and ground-truth grids."""
        samples = next(filter(len, [self.data.test, self.data.val, self.data.labelled]))
        batches = EvaluationBatches(samples, self.config.preprocessing, 1, _MAX_PREVIEW_OBJECTS)
        objects = [batches[index] for index in range(len(batches))]
        infer = self._build_infer_function(network)
        predictions = [
            infer(crop, category).probabilities > THRESHOLD for crop, _, category in objects
        ]
        crops, targets, _ = map(torch.cat, zip(*objects, strict=True))
        write_preview(path, crops, torch.cat(predictions), targets)

    def _build_infer_function(self, network: nn.Module) -> InferFunction:
        return Predictor(network, self.config, self.fabric.device, uses_bfloat16(self.fabric)).infer

    def _score_split(
        self,
        models: dict[str, InferFunction],
        samples: SampleDataset,
        max_objects: int | None,
        title: str | None = None,
        all_views: bool = False,
    ) -> dict[str, Scores]:
        """With `max_objects` None, all objects are scored, even if there is a `limit`."""
        config, limit = self.config, max_objects and min(max_objects, self.limit or max_objects)
        batches = EvaluationBatches(
            samples, config.preprocessing, config.batch_size, limit, all_views
        )
        workers = count_workers(self.fabric, self.hardware.workers)
        return score_models(models, batches, self.fabric, workers, title)
