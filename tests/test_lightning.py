import copy
import math
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from ssp3d.lightning import EMATeacherCallback, SSP3DModule
from ssp3d_layers import MutualLearningLoss, ShapeNaturalnessDiscriminator, WarmUpLoss, voxel_iou

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
generator = torch.Generator().manual_seed(0)
IMAGES, STRONG_IMAGES = torch.randn(2, 8, 4, generator=generator)
SHAPES = (torch.rand(8, 8, 8, 8, generator=generator) > 0.5).float()


def make_trainer(**options):
    defaults = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
    defaults |= {"enable_progress_bar": False, "enable_model_summary": False, "max_epochs": -1}
    return Trainer(**defaults | options)


def make_loader(*tensors, batch_size=8):
    return DataLoader(TensorDataset(*tensors), batch_size=batch_size)


def make_scaler_plugin():
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1.0))


def make_checkpoint_options(directory, *callbacks):
    checkpoint = ModelCheckpoint(directory, "{step}", every_n_train_steps=1, save_top_k=-1)
    return {"enable_checkpointing": True, "callbacks": [checkpoint, *callbacks]}


class Regressor(LightningModule):
    """Records its weight after each optimizer step, and during validation."""

    def __init__(self, overflow_batch=None, fused=None):
        super().__init__()
        torch.manual_seed(0)
        self.network, self.critic = (
            nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)),
            nn.Linear(1, 1),
        )
        self.overflow_batch, self.fused = overflow_batch, fused
        self.history, self.validated = [], []

    def record_weight(self):
        weight = self.network[0].weight.detach().float().clone()
        if not self.history or not torch.equal(weight, self.history[-1]):
            self.history.append(weight)

    def compute_average(self):
        average = self.history[0]
        for weight in self.history[1:]:
            average = 0.75 * average + 0.25 * weight
        return average

    def on_train_start(self):
        self.record_weight()

    def on_train_batch_end(self, *_):
        self.record_weight()

    def training_step(self, batch, batch_idx):
        loss = F.mse_loss(self.critic(self.network(batch[0])[:, :1]), batch[1][:, :1])
        loss = loss + 0.1 * self.network[0].weight.sum()  # a step that half precision resolves
        return loss * math.inf if batch_idx == self.overflow_batch else loss

    def validation_step(self, batch, batch_idx):
        self.validated.append(self.network[0].weight.clone())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, fused=self.fused)


class ManualRegressor(Regressor):
    """Steps the network's two optimizers twice in a batch, and the critic's once more."""

    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        *network_optimizers, critic_optimizer = self.optimizers()
        for _ in range(2):
            self.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            for optimizer in *network_optimizers, critic_optimizer:
                optimizer.step()
            self.record_weight()
        critic_optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.1) for part in (*self.network, self.critic)]


def fit_regressor(module, callback, ckpt_path=None, **options):
    trainer = make_trainer(**{"max_epochs": 1, "callbacks": [callback]} | options)
    loader = make_loader(IMAGES, STRONG_IMAGES, batch_size=2)
    trainer.fit(module, loader, make_loader(IMAGES), ckpt_path=ckpt_path)
    return trainer


@pytest.mark.parametrize(
    ("make_module", "make_options", "step_count"),
    [
        (Regressor, dict, 4),
        (Regressor, lambda: {"accumulate_grad_batches": 3}, 2),
        (Regressor, lambda: {"precision": "bf16-true"}, 4),
        (Regressor, lambda: {"precision": "16-true"}, 4),
        (ManualRegressor, dict, 8),
        (lambda: Regressor(1), lambda: {"plugins": make_scaler_plugin()}, 3),
        (lambda: Regressor(1, fused=True), lambda: {"plugins": make_scaler_plugin()}, 3),
    ],
    ids=["plain", "accumulation", "bfloat16", "float16", "manual", "overflow", "fused overflow"],
)
def test_callback_updates_once_per_optimizer_step(make_module, make_options, step_count):
    module, callback = make_module(), EMATeacherCallback(0.75, module_name="network")
    fit_regressor(module, callback, **make_options())
    assert callback.teacher.step == len(module.history) - 1 == step_count
    assert_close(callback.teacher.module[0].weight, module.compute_average())
    assert_close(module.validated[-1], module.compute_average().to(module.dtype))
    assert torch.equal(module.network[0].weight.float(), module.history[-1])


def test_callback_can_validate_student():
    module = Regressor()
    fit_regressor(module, EMATeacherCallback(0.75, evaluate_teacher=False))
    assert torch.equal(module.validated[-1], module.history[-1])


def test_callback_restores_student_after_exception():
    class Interrupter(Callback):
        def on_validation_batch_end(self, *_):
            raise KeyError("interrupted")

    module, callbacks = Regressor(), [EMATeacherCallback(0.75), Interrupter()]
    with pytest.raises(KeyError):
        fit_regressor(module, None, callbacks=callbacks, num_sanity_val_steps=0)
    assert torch.equal(module.network[0].weight, module.history[-1])


def test_callback_resumes_and_validates_from_checkpoint(tmp_path):
    module, callback, resumed = Regressor(), EMATeacherCallback(0.75), EMATeacherCallback(0.75)
    checkpoint = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, save_on_train_epoch_end=False)
    options = {"enable_checkpointing": True, "callbacks": [checkpoint, callback]}
    trainer = fit_regressor(module, callback, max_epochs=2, **options)
    fit_regressor(Regressor(), resumed, tmp_path / "step=4.ckpt", max_epochs=2)
    assert_close(resumed.state_dict(), callback.state_dict(), atol=0, rtol=0)

    loaded = Regressor()
    validator = make_trainer(callbacks=EMATeacherCallback())
    validator.validate(loaded, make_loader(IMAGES), tmp_path / "step=8.ckpt", verbose=False)
    assert_close(loaded.validated[-1], module.compute_average())

    trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    with pytest.warns(UserWarning, match=r"weights\.ckpt"):
        validator.validate(loaded, make_loader(IMAGES), tmp_path / "weights.ckpt", verbose=False)
    assert torch.equal(loaded.validated[-1], module.history[-1])


def test_callback_rejects_invalid_arguments():
    with pytest.raises(ValueError, match="momentum is 2"):
        EMATeacherCallback(2)
    module = Regressor()
    module.activation = nn.ReLU()
    with pytest.raises(ValueError, match="module_name='activation'"):
        fit_regressor(module, EMATeacherCallback(module_name="activation"))
    with pytest.raises(AttributeError, match="absent"):
        fit_regressor(module, EMATeacherCallback(module_name="absent"))


class Student(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 8**3))

    def forward(self, images, categories):
        return self.layers(images + categories[:, None]).view(-1, 8, 8, 8)


CATEGORIES = torch.arange(8) % 2


def make_networks(seed=0):
    torch.manual_seed(seed)
    discriminator = ShapeNaturalnessDiscriminator(resolution=8, widths=(2, 2, 2, 2))
    return {"student": Student(), "discriminator": discriminator}


def make_module(seed=0, module_type=SSP3DModule, **options):
    defaults = {"warmup_steps": 2, "mutual_steps": 3, "momentum": 0.5}
    return module_type(**make_networks(seed), **defaults | options)


def fit_module(module, ckpt_path=None, batch_size=8, **options):
    loaders = {
        "labelled": make_loader(IMAGES, SHAPES, CATEGORIES, batch_size=batch_size),
        "unlabelled": make_loader(IMAGES.flip(0), STRONG_IMAGES, CATEGORIES, batch_size=batch_size),
    }
    trainer = make_trainer(**options)
    trainer.fit(module, loaders, loaders["labelled"], ckpt_path=ckpt_path)
    return trainer


def test_module_matches_plain_loop():
    student, discriminator = make_networks().values()
    optimizer = torch.optim.Adam([*student.parameters(), *discriminator.parameters()])
    teacher = copy.deepcopy(student).eval()
    for step, progress in enumerate([0, 1 / 2, 0, 1 / 3, 2 / 3]):
        cosine = (1 + math.cos(math.pi * progress)) / 2
        optimizer.param_groups[0]["lr"] = 1e-4 + 9e-4 * cosine
        optimizer.zero_grad()
        logits = student(IMAGES, CATEGORIES)
        if step < 2:
            losses, momentum = WarmUpLoss(discriminator)(logits, SHAPES), 0
        else:
            predictions = (
                student(STRONG_IMAGES, CATEGORIES),
                teacher(IMAGES.flip(0), CATEGORIES).detach(),
            )
            losses = MutualLearningLoss(discriminator.eval())(logits, SHAPES, *predictions)
            momentum = 1 - 0.5 * cosine
        sum(losses.values()).backward()
        optimizer.step()
        for name, average in teacher.state_dict().items():
            weight = momentum if average.is_floating_point() else 0
            average.copy_(weight * average + (1 - weight) * student.state_dict()[name])

    module = make_module()
    trainer = fit_module(module)
    assert trainer.global_step == 5
    assert_close(module.student.state_dict(), student.state_dict())
    assert_close(module.discriminator.state_dict(), discriminator.state_dict())
    assert_close(module.teacher.module.state_dict(), teacher.state_dict())
    probabilities = teacher(IMAGES, CATEGORIES).sigmoid().detach()
    iou = voxel_iou(probabilities, SHAPES).mean()
    assert_close(trainer.callback_metrics["val/iou"], iou)
    (metrics,) = trainer.test(module, make_loader(IMAGES, SHAPES, CATEGORIES), verbose=False)
    assert metrics["test/iou"] == pytest.approx(iou)
    assert_close(trainer.predict(module, make_loader(IMAGES, CATEGORIES)), [probabilities])


def test_module_resumes_in_either_stage(tmp_path):
    module = make_module()
    fit_module(module, **make_checkpoint_options(tmp_path))
    for step in range(1, 6):
        resumed = make_module(seed=1)
        fit_module(resumed, tmp_path / f"step={step}.ckpt")
        assert_close(resumed.state_dict(), module.state_dict(), atol=0, rtol=0)
    loaded = SSP3DModule.load_from_checkpoint(tmp_path / "step=5.ckpt", **make_networks(1))
    assert_close(loaded.state_dict(), module.state_dict(), atol=0, rtol=0)


class OverflowingModule(SSP3DModule):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return loss * math.inf if self.global_step == 1 else loss


def test_module_keeps_batch_norm_statistics_of_frozen_encoders():
    student = Student()
    student.frozen = nn.BatchNorm1d(4).eval()
    student.register_forward_pre_hook(lambda module, args: (module.frozen(args[0]), *args[1:]))
    encoder = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(8**3)).eval()
    discriminator = ShapeNaturalnessDiscriminator(encoder=encoder)
    module = SSP3DModule(student, discriminator, warmup_steps=2, mutual_steps=2)
    fit_module(module)
    assert module.teacher.step == 4
    assert student.frozen.num_batches_tracked == encoder[1].num_batches_tracked == 0


def test_module_counts_only_completed_steps():
    module = make_module(module_type=OverflowingModule)
    options = {"accumulate_grad_batches": 2, "plugins": make_scaler_plugin()}
    trainer = fit_module(module, batch_size=4, **options)
    assert (module.teacher.step, trainer.global_step) == (5, 6)


class SGDModule(SSP3DModule):
    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=0.1)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-true"])
def test_module_in_half_precision_stays_near_float32(precision):
    module, expected = make_module(module_type=SGDModule), make_module(module_type=SGDModule)
    fit_module(module, precision=precision)
    fit_module(expected)
    assert_close(module.teacher.state_dict(), expected.teacher.state_dict(), atol=0.02, rtol=0.02)


@pytest.mark.parametrize(
    "options",
    [{"warmup_steps": 0}, {"mutual_steps": -1}, {"momentum": 2}, {"learning_rates": (0, 1)}],
)
def test_module_rejects_invalid_argument(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        make_module(**options)


def test_module_rejects_batch_without_unlabelled_images():
    with pytest.raises(ValueError, match="unlabelled"):
        make_trainer().fit(make_module(), make_loader(IMAGES, SHAPES, CATEGORIES))


@pytest.mark.slow
def test_ddp_ranks_have_identical_teachers(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    subprocess.run([sys.executable, __file__, tmp_path], env=environment, check=True, timeout=300)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_close(first, second, atol=0, rtol=0)
    assert [int(state["_extra_state"]) for state in first] == [2, 5]


def test_import_needs_only_layers_and_names_missing_extra():
    program = """
import sys
sys.modules["lightning"] = None
try:
    import ssp3d.lightning
except ModuleNotFoundError as error:
    assert "ssp3d[lightning]" in str(error)
else:
    raise AssertionError
assert [name for name in sys.modules if name.startswith("ssp3d.")] == []
"""
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'integrations'}"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True, timeout=300)


def test_example_beats_mean_shape(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(ROOT / "examples" / "lightning_module.py"))
    shapes = example["validation"]
    baseline = voxel_iou(example["labelled"].mean(0).expand_as(shapes), shapes).mean()
    assert example["trainer"].callback_metrics["val/iou"] > baseline + 0.2


if __name__ == "__main__":  # one rank of test_ddp_ranks_have_identical_teachers
    ddp_options = {"strategy": "ddp", "devices": 2}
    ddp_callback, ddp_module = EMATeacherCallback(0.75), make_module()
    fit_regressor(Regressor(), ddp_callback, **ddp_options)
    global_rank = fit_module(ddp_module, **ddp_options).global_rank
    states = [ddp_callback.state_dict(), ddp_module.teacher.state_dict()]
    torch.save(states, Path(sys.argv[1]) / f"{global_rank}.pt")
    torch.distributed.barrier()
