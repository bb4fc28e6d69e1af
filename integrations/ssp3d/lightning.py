"""Adapters for Lightning: the paper's two stages as a module, and the teacher as a callback."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ssp3d_layers import (
    EMATeacher,
    MutualLearningLoss,
    ShapeNaturalnessDiscriminator,
    VoxelIoU,
    WarmUpLoss,
    cosine_momentum,
)

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"ssp3d.lightning needs the extra 'lightning': pip install 'ssp3d[lightning]' ({error}).",
        name=error.name,
    ) from error

__all__ = ["EMATeacherCallback", "SSP3DModule"]

_BROADCAST_BUCKET_BYTES = 250 * 2**20  # as in DistributedDataParallel


class SSP3DModule(LightningModule):
    """Trains a network through the warm-up (Eq. 10) and mutual learning (Eq. 12).

    A training batch is a dict with `labelled`, `(images, shapes, *conditions)`, and `unlabelled`,
    `(weak_images, strong_images, *conditions)`. A validation or test batch is like `labelled`.

    Args:
        student: maps `(images, *conditions)` to occupancy logits of the same shape as `shapes`,
            such as `(B, X, Y, Z)`.
        discriminator: trained in the warm-up. Afterwards it is frozen, and weights pseudo-labels.
        warmup_steps: the number of optimizer steps in the warm-up.
        mutual_steps: the number of optimizer steps of mutual learning, after which training stops.
        learning_rates: Adam's first and last learning rate in each stage, with a cosine between.
        momentum: the teacher's α at the start of mutual learning. It rises to 1.
        adversarial_weight: the weight of the generator's adversarial loss in Eq. 10.
        unsupervised_weight: the weight of the pseudo-label loss in Eq. 12.
        threshold: the probability above which a voxel is occupied, for pseudo-labels and IoU.

    Attributes:
        teacher: the `EMATeacher`, which is the result of training. It equals the student until the
            warm-up ends, and its `step` counts the optimizer steps of both stages.
    """

    def __init__(
        self,
        student: nn.Module,
        discriminator: ShapeNaturalnessDiscriminator,
        *,
        warmup_steps: int,
        mutual_steps: int,
        learning_rates: tuple[float, float] = (1e-3, 1e-4),
        momentum: float = 0.9996,
        adversarial_weight: float = 1e-3,
        unsupervised_weight: float = 5.0,
        threshold: float = 0.3,
    ) -> None:
        super().__init__()
        for name, steps in ("warmup_steps", warmup_steps), ("mutual_steps", mutual_steps):
            if steps < 1:
                raise ValueError(f"{name} is {steps}; expected at least 1.")
        if not 0 <= momentum <= 1:
            raise ValueError(f"momentum is {momentum}; expected a number in [0, 1].")
        if len(learning_rates) != 2 or learning_rates[0] <= 0 or learning_rates[1] < 0:
            raise ValueError(
                f"learning_rates is {learning_rates}; expected (first > 0, last >= 0)."
            )
        self.save_hyperparameters(ignore=["student", "discriminator"])
        self.warmup_steps, self.mutual_steps = warmup_steps, mutual_steps
        self.learning_rates = learning_rates
        self.student, self.discriminator = student, discriminator
        self.teacher = EMATeacher(student, momentum=0)
        self._momentum_schedule = cosine_momentum(momentum, mutual_steps)
        self.warmup_loss = WarmUpLoss(discriminator, adversarial_weight=adversarial_weight)
        self.mutual_loss = MutualLearningLoss(
            discriminator, unsupervised_weight=unsupervised_weight, threshold=threshold
        )
        self.validation_iou = VoxelIoU(threshold, from_logits=True)
        self.test_iou = VoxelIoU(threshold, from_logits=True)

    @property
    def is_warming_up(self) -> bool:
        """Whether the next optimizer step belongs to the warm-up."""
        return self.teacher.step < self.warmup_steps

    def forward(self, images: Tensor, *conditions: Any) -> Tensor:
        """Predict with the teacher.

        Args:
            images: `(B, ...)`, as the student takes them.
            *conditions: the student's other arguments, such as categories `(B,)`.

        Returns:
            Occupancy logits `(B, ...)`, without gradient.
        """
        return self.teacher(images, *conditions)

    def training_step(self, batch: Mapping[str, Sequence[Any]], batch_idx: int) -> Tensor:
        """Compute the current stage's loss, and log each term as `train/NAME`.

        Args:
            batch: `labelled` and `unlabelled`, as described for the class.
            batch_idx: unused.

        Returns:
            The scalar loss.
        """
        if not isinstance(batch, Mapping) or not {"labelled", "unlabelled"} <= batch.keys():
            found = f"has keys {list(batch)}" if isinstance(batch, Mapping) else "is not a dict"
            raise ValueError(
                f"The training batch {found}; expected "
                "trainer.fit(module, {'labelled': loader, 'unlabelled': loader})."
            )
        images, shapes, *conditions = batch["labelled"]
        logits = self.student(images, *conditions)
        if self.is_warming_up:
            losses = self.warmup_loss(logits, shapes)
        else:
            weak_images, strong_images, *conditions = batch["unlabelled"]
            teacher_logits = self.teacher(weak_images, *conditions).to(logits.dtype)
            unlabelled_logits = self.student(strong_images, *conditions)
            losses = self.mutual_loss(logits, shapes, unlabelled_logits, teacher_logits)
        self.log_dict(
            {f"train/{name}": loss for name, loss in losses.items()}, batch_size=len(shapes)
        )
        loss = torch.stack(list(losses.values())).sum()
        if not self.is_warming_up:
            # DDP waits for a gradient of every parameter that it started with.
            weights = self.discriminator.parameters()
            loss = loss + sum(weight.flatten()[:0].sum() for weight in weights)
        return loss

    def validation_step(self, batch: Sequence[Any], batch_idx: int) -> None:
        """Log the teacher's IoU as `val/iou`.

        Args:
            batch: `(images, shapes, *conditions)`.
            batch_idx: unused.
        """
        self._log_iou("val/iou", self.validation_iou, batch)

    def test_step(self, batch: Sequence[Any], batch_idx: int) -> None:
        """Log the teacher's IoU as `test/iou`.

        Args:
            batch: `(images, shapes, *conditions)`.
            batch_idx: unused.
        """
        self._log_iou("test/iou", self.test_iou, batch)

    def predict_step(self, batch: Tensor | Sequence[Any], batch_idx: int) -> Tensor:
        """Predict with the teacher.

        Args:
            batch: images `(B, ...)`, or `(images, *conditions)`.
            batch_idx: unused.

        Returns:
            Occupancy probabilities `(B, ...)`.
        """
        return (self(batch) if isinstance(batch, Tensor) else self(*batch)).sigmoid()

    def configure_optimizers(self) -> Any:
        """Create Adam and its schedule. An override must also return one optimizer.

        Returns:
            Lightning's dict of the optimizer and its per-step scheduler.
        """
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer = torch.optim.Adam(parameters, self.learning_rates[0])
        # The scheduler's own count would include the steps that a gradient scaler skips.
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: self._get_rate_factor())
        schedule = {"scheduler": scheduler, "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    def on_train_start(self) -> None:
        """Stop at once if the checkpoint has completed both stages."""
        self._stop_if_finished()

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Discard the frozen discriminator's zero gradients, which Adam's momentum would apply.

        Args:
            optimizer: unused.
        """
        if not self.is_warming_up:
            self.discriminator.zero_grad()

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        """Step the optimizer, then update the teacher unless a gradient scaler skipped the step.

        Args:
            epoch: as in `LightningModule.optimizer_step`.
            batch_idx: as in `LightningModule.optimizer_step`.
            optimizer: Lightning's wrapper of the optimizer.
            optimizer_closure: runs `training_step` and the backward pass.
        """
        with _StepTracker([optimizer.optimizer], self._update_teacher):
            super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)
        self._stop_if_finished()

    def _update_teacher(self) -> None:
        if self.is_warming_up:
            self.teacher.momentum = 0
        else:
            self.teacher.momentum = self._momentum_schedule(self.teacher.step - self.warmup_steps)
        _update_on_all_ranks(self.teacher, self.student, self.trainer)

    def _stop_if_finished(self) -> None:
        if self.teacher.step >= self.warmup_steps + self.mutual_steps:
            self.trainer.should_stop = True

    def _get_rate_factor(self) -> float:
        """Return the next step's learning rate as a fraction of the first."""
        if self.is_warming_up:
            progress = self.teacher.step / self.warmup_steps
        else:
            progress = min((self.teacher.step - self.warmup_steps) / self.mutual_steps, 1)
        final_factor = self.learning_rates[1] / self.learning_rates[0]
        return final_factor + (1 - final_factor) * (1 + math.cos(math.pi * progress)) / 2

    def _log_iou(self, name: str, metric: VoxelIoU, batch: Sequence[Any]) -> None:
        images, shapes, *conditions = batch
        metric.update(self(images, *conditions), shapes)
        self.log(name, metric, prog_bar=True, batch_size=len(shapes))


class EMATeacherCallback(Callback):
    """Keeps an `EMATeacher` of a `LightningModule`, updated once per completed optimizer step.

    Args:
        momentum: as in `EMATeacher`.
        module_name: the dotted name of the submodule to average. The default is the whole module.
        buffers: as in `EMATeacher`.
        evaluate_teacher: whether validation, testing and prediction use the averaged weights.

    Attributes:
        teacher: the `EMATeacher`. It is None until fitting starts or a checkpoint provides one.
    """

    def __init__(
        self,
        momentum: float | Callable[[int], float] = 0.9996,
        *,
        module_name: str = "",
        buffers: Literal["average", "copy"] = "average",
        evaluate_teacher: bool = True,
    ) -> None:
        EMATeacher(nn.Identity(), momentum, buffers=buffers)  # validates the arguments
        self.momentum, self.module_name, self.buffers = momentum, module_name, buffers
        self.evaluate_teacher = evaluate_teacher
        self.teacher: EMATeacher | None = None
        self._student: nn.Module | None = None
        self._loaded_state: dict[str, Any] | None = None
        self._is_prepared = False
        self._tracker: _StepTracker | None = None
        self._substitution = ExitStack()

    @property
    def state_key(self) -> str:
        """The key under `checkpoint["callbacks"]`, which differs for each `module_name`."""
        return self._generate_state_key(module_name=self.module_name)

    def state_dict(self) -> dict[str, Any]:
        """Provide the state for Lightning's checkpoint.

        Returns:
            The teacher's `state_dict`, or an empty dict if there is no teacher.
        """
        return {} if self.teacher is None else self.teacher.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep a state until the teacher is created, after the strategy has set up the module.

        Args:
            state_dict: from `state_dict`.
        """
        self._loaded_state = state_dict

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Reject strategies that flatten or partition the parameters outside the module."""
        if isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy):
            raise ValueError(
                f"EMATeacherCallback does not support {type(trainer.strategy).__name__}; "
                "use DDPStrategy or ModelParallelStrategy."
            )
        self._is_prepared = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Create the teacher, and track the optimizers that hold the student's parameters."""
        self._prepare_teacher(trainer, pl_module, create=True)
        teacher, student = self.teacher, pl_module.get_submodule(self.module_name)
        assert teacher is not None
        parameters = set(student.parameters())
        optimizers = [
            optimizer
            for optimizer in trainer.optimizers
            if any(parameters.intersection(group["params"]) for group in optimizer.param_groups)
        ]
        if not optimizers:
            raise ValueError(f"No optimizer has a parameter of module_name={self.module_name!r}.")
        self._tracker = _StepTracker(
            optimizers, lambda: _update_on_all_ranks(teacher, student, trainer)
        )

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        """Update the teacher if an optimizer stepped in this batch."""
        if self._tracker is not None:
            self._tracker.flush()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Substitute the averaged weights."""
        self._prepare_teacher(trainer, pl_module, create=False)
        if self.evaluate_teacher and self.teacher is not None:
            student = pl_module.get_submodule(self.module_name)
            self._substitution.enter_context(self.teacher.substitute_weights(student))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Restore the student's weights. Lightning runs checkpoint callbacks after this one."""
        self._substitution.close()

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Remove the optimizer hooks."""
        if self._tracker is not None:
            self._tracker.remove_hooks()
        self._tracker = None

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        """Restore the student's weights and remove the optimizer hooks."""
        self._substitution.close()
        self.on_fit_end(trainer, pl_module)

    def _prepare_teacher(self, trainer: Trainer, pl_module: LightningModule, create: bool) -> None:
        """Once per `Trainer` call, keep, discard, create or load the teacher."""
        if self._is_prepared:
            return
        student, state = pl_module.get_submodule(self.module_name), self._loaded_state
        if trainer.ckpt_path is not None and not state:
            warnings.warn(
                f"ckpt_path={str(trainer.ckpt_path)!r} has no state for {self.state_key}, so the "
                "checkpoint's own weights replace the average.",
                stacklevel=2,
            )
        if trainer.ckpt_path is not None or student is not self._student:
            self.teacher = None
        if self.teacher is None and (create or state):
            self.teacher = EMATeacher(student, self.momentum, buffers=self.buffers)
        if self.teacher is not None:
            self.teacher.to(trainer.strategy.root_device)
            if state:
                self.teacher.load_state_dict(state)
        self._student, self._loaded_state, self._is_prepared = student, None, True


class _StepTracker:
    """Calls `on_step` once per round of completed steps of `optimizers`.

    A round ends at `flush`, or when one of the optimizers is about to step a second time.
    """

    def __init__(self, optimizers: Sequence[Optimizer], on_step: Callable[[], None]) -> None:
        self._on_step = on_step
        self._stepped: set[Optimizer] = set()
        self._handles = [o.register_step_pre_hook(self._flush_if_repeated) for o in optimizers]
        self._handles += [o.register_step_post_hook(self._record_step) for o in optimizers]

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self.remove_hooks()
        self.flush()

    def flush(self) -> None:
        if self._stepped:
            self._stepped.clear()
            self._on_step()

    def remove_hooks(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _flush_if_repeated(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer in self._stepped:
            self.flush()

    def _record_step(self, optimizer: Optimizer, *_: Any) -> None:
        # After an overflow, a gradient scaler calls only fused optimizers, and sets `found_inf`.
        if not getattr(optimizer, "found_inf", False):
            self._stepped.add(optimizer)


def _update_on_all_ranks(teacher: EMATeacher, student: nn.Module, trainer: Trainer) -> None:
    """Update `teacher` and broadcast rank 0's buffers, as batch statistics differ between ranks."""
    teacher.update(student)
    if trainer.world_size > 1 and (buffers := list(teacher.buffers())):
        distributed: Any = torch.distributed
        distributed._broadcast_coalesced(
            distributed.group.WORLD, buffers, _BROADCAST_BUCKET_BYTES, 0
        )
