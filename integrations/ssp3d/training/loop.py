"""The one training loop. It knows no method: the stage's objective computes the losses."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ssp3d.data.batches import TrainingBatches
from ssp3d.errors import TrainingError
from ssp3d.runtime.dataloader import open_dataloader
from ssp3d.runtime.distributed import all_gather_objects, count_workers, run_on_rank_zero
from ssp3d.runtime.progress import show_progress
from ssp3d.runtime.signals import Interrupted, defer_stop_signals
from ssp3d.training.stage import Stage

_STEPS_BETWEEN_GPU_SYNCS = 20
_MIN_STEPS_BETWEEN_VALIDATIONS = 1000


def run_stage(
    stage: Stage,
    batches: TrainingBatches,
    start: int,
    save_checkpoint: Callable[[dict[str, Any]], None],
    log_scalars: Callable[[int, dict[str, float]], None],
    validate: Callable[[nn.Module], dict[str, float]],
) -> None:
    """Train from step `start` to the end, after which the student holds the stage's result."""
    fabric, hardware, objective = stage.fabric, stage.hardware, stage.objective
    stage_name, total_steps = stage.plan.name, stage.plan.steps
    sync_every = 1 if fabric.device.type == "cpu" else _STEPS_BETWEEN_GPU_SYNCS
    validate_every = max(_MIN_STEPS_BETWEEN_VALIDATIONS, total_steps // 1000 * 100)
    steps, saved_at = range(start, total_steps), time.monotonic()

    def save_on_rank_zero(state: dict[str, object]) -> None:
        run_on_rank_zero(fabric, lambda: save_checkpoint(state))

    with (
        defer_stop_signals() as stop,
        open_dataloader(
            batches, steps, count_workers(fabric, hardware.workers), fabric.device
        ) as loader,
        show_progress(stage_name if fabric.is_global_zero else None, total_steps, start) as advance,
    ):
        note = ""
        for step, batch in enumerate(loader, start + 1):
            losses = stage.run_step(batch, step - 1)
            if step % sync_every == 0 or step == total_steps:
                values = torch.stack(list(losses.values())).tolist()
                is_due = time.monotonic() - saved_at >= hardware.checkpoint_seconds
                # Ranks must agree on what happens next, or one would wait for the others forever.
                reports = torch.tensor(all_gather_objects(fabric, [*values, is_due, stop.is_set()]))
                *values, any_due, any_stop = reports.mean(0).tolist()
                if not reports.isfinite().all():
                    raise TrainingError(
                        f"the loss is not finite at {stage_name} step {step}; the last checkpoint, "
                        "if any, is unchanged. Try a lower learning rate."
                    )
                scalars = {f"loss/{name}": v for name, v in zip(losses, values, strict=True)}
                if step % validate_every == 0:
                    scalars |= validate(objective.result)
                log_scalars(step, scalars | {"learning_rate": stage.get_learning_rate(step - 1)})
                note = f"loss {sum(values):.3f}"
                if (any_due or any_stop) and step < total_steps:
                    save_on_rank_zero({"step": step, **stage.state_dict()})
                    saved_at = time.monotonic()
                    if any_stop:
                        raise Interrupted(f"saved {stage_name} step {step}")
            advance(note)

        if not all(weight.isfinite().all() for weight in objective.result.parameters()):
            raise TrainingError(f"the weights are not finite after the last {stage_name} step")
        if objective.teacher is not None:
            objective.networks.student.load_state_dict(objective.result.state_dict())
        networks, method = objective.networks.state_dict(), objective.method.state_dict()
        save_on_rank_zero({"step": total_steps, "networks": networks, "method": method})
        if any(all_gather_objects(fabric, stop.is_set())):
            raise Interrupted(f"saved the finished {stage_name} stage")
