"""Our side of training and inference: the `paper` presets, as the commands run them."""

import itertools
import tempfile
from pathlib import Path

import torch
from bench import BenchmarkInputs, Measurement
from timing import DEVICE, measure_repeatedly

import ssp3d
from ssp3d.data.samples import DatasetSplits
from ssp3d.data.user_datasets import read_datasets
from ssp3d.runtime.allocator import enable_allocator_tuning
from ssp3d.runtime.dataloader import open_dataloader
from ssp3d.runtime.distributed import count_workers
from ssp3d.training.plan import WARMUP, StagePlan, resolve_settings
from ssp3d.training.run_directory import RunDirectory
from ssp3d.training.train import open_data, plan_training
from ssp3d.training.trainer import Trainer

# The paper's code has a narrower 128³ decoder than the paper and `paper-pix3d`.
_DECODER_WIDTHS = {32: (512, 128, 32, 8), 128: (128, 64, 32, 32, 32, 8)}
_UNUSED_DIRECTORY = RunDirectory(Path(tempfile.gettempdir()) / "ssp3d-never-written")


def build_paper_settings(resolution: int) -> ssp3d.Settings:
    network = {"pretrained": False, "decoder_widths": _DECODER_WIDTHS[resolution]}
    preset = "paper" if resolution == 32 else "paper-pix3d"
    return ssp3d.preset(preset, autoencoder_steps=0, network=network)


def time_training_step(
    inputs: BenchmarkInputs, stage: str, resolution: int, batch_size: int, precision: str
) -> Measurement:
    trainer = _build_paper_trainer(inputs, resolution, batch_size, precision)
    stage_plan = trainer.plan.warmup if stage == WARMUP else trainer.plan.mutual
    return time_step(trainer, stage_plan, inputs.seconds)


def time_inference(inputs: BenchmarkInputs, batch_size: int, precision: str) -> Measurement:
    trainer = _build_paper_trainer(inputs, 32, 2, precision)
    bfloat16 = None if precision == "auto" else False
    model = ssp3d.Predictor(trainer.networks.student, trainer.config, DEVICE, bfloat16)
    crops = torch.randint(256, (batch_size, 4, 128, 128), dtype=torch.uint8, device=DEVICE)
    categories = torch.arange(batch_size, device=DEVICE) % len(model.categories)
    return measure_repeatedly(lambda: model.infer(crops, categories), inputs.seconds)


def count_affordable_steps(
    preset: str, data: Path, split: Path | None, seconds: float
) -> dict[str, int]:
    """Return the preset's steps or as many as fit, with up to a third of them for the warm-up."""
    settings = ssp3d.preset(preset, network={"pretrained": False})
    splits = open_data(data, split, settings)
    full = resolve_settings(settings, len(splits.labelled), len(splits.unlabelled))
    short = ssp3d.preset(settings, mutual_steps=1000, autoencoder_steps=0)  # too few to compile
    trainer = build_trainer(short, splits)
    step_count = max(2, int(seconds / time_step(trainer, trainer.plan.mutual, 1.0).seconds))
    warmup_steps = min(full.warmup_steps, -(-step_count // 3))
    mutual_steps = min(full.mutual_steps, step_count - warmup_steps)
    return {"warmup_steps": warmup_steps, "mutual_steps": mutual_steps}


def build_trainer(settings: ssp3d.Settings, data: DatasetSplits) -> Trainer:
    enable_allocator_tuning()  # as the command line does
    trainer = Trainer(plan_training(settings, data, _UNUSED_DIRECTORY))
    trainer.fit_prototypes()
    return trainer


def time_step(trainer: Trainer, stage_plan: StagePlan, seconds: float) -> Measurement:
    stage, batches = trainer.build_stage(stage_plan)
    workers, steps = count_workers(trainer.fabric, trainer.plan.hardware.workers), itertools.count()
    with open_dataloader(batches, range(10**6), workers, trainer.fabric.device) as loader:
        warmup_calls = 4 if DEVICE.type == "cuda" else 2  # there, the third step is captured
        return measure_repeatedly(
            lambda: stage.run_step(next(loader), next(steps)), seconds, warmup_calls
        )


def _build_paper_trainer(
    inputs: BenchmarkInputs, resolution: int, batch_size: int, precision: str
) -> Trainer:
    hardware = {"precision": precision, "compile": DEVICE.type == "cuda"}  # as in a long stage
    settings = build_paper_settings(resolution)
    settings = ssp3d.preset(settings, batch_size=batch_size, hardware=hardware)
    if resolution == 32:
        return build_trainer(settings, open_data(inputs.data, inputs.split, settings))
    # Three shapes in each of Pix3D's nine categories, from memory.
    image, shape = torch.rand(3, 224, 224), [resolution] * 3
    items = [(image, torch.rand(shape) > 0.99, index % 9) for index in range(27)]
    return build_trainer(settings, read_datasets(items, [x[::2] for x in items], (), (), None))
