"""The loop's schedules and batches, as a custom method observes them."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ssp3d
from tests.training.helpers import (
    IMAGE,
    MULTI_VIEW,
    SINGLE_VIEW,
    RecordingMethod,
    SmallNetwork,
    SupervisedMethod,
    make_chair,
    read_metrics,
)


def test_learning_rate_ramps_up_then_follows_cosine_in_each_stage(run_fit, tmp_path):
    class ConstantGradient(ssp3d.Method):
        """Under a constant gradient, Adam moves a weight by its learning rate."""

        def __init__(self):
            super().__init__()
            self.weight, self.records = nn.Parameter(torch.zeros(())), []

        def forward(self, step):
            self.records.append(self.weight.item())
            return {"drift": -self.weight}

    method, stages = ConstantGradient(), [(5, 0.01, 0.002), (6, 0.004, 0.0)]
    changes = {"warmup_steps": 5, "mutual_steps": 6, "learning_rates": (0.01, 0.002)}
    changes |= {"mutual": {"learning_rates": (0.004, 0.0)}, "optimiser": {"ramp_steps": 2}}
    run_fit(method=method, loggers=["csv"], **changes)
    expected = []
    for steps, first, last in stages:
        optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], first)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps, last)
        for ramp in [1 / 3, 2 / 3] + [1] * (steps - 2):
            expected.append(ramp * schedule.get_last_lr()[0])
            optimizer.step()
            schedule.step()
    assert read_metrics(tmp_path)["learning_rate"] == pytest.approx(expected)
    updates = torch.tensor([*method.records, method.weight.item()]).diff()
    assert updates.tolist() == pytest.approx(expected[5:], rel=1e-3)
    assert not (tmp_path / "run" / "tensorboard").exists()


def test_saved_model_is_teacher(run_fit, tmp_path):
    model = SmallNetwork()
    method = RecordingMethod(lambda step: step.student.decoder.weight.data.clone(), momentum=0.5)
    # A step's result is recorded at the next. After the last, the teacher moves by 0.1% of a step.
    run_fit(model, method=method, mutual_steps=30, mutual={"learning_rates": (0.01, 0.01)})
    teacher, *students = method.records
    for step, student in enumerate([*students, students[-1]]):
        momentum = 1 - 0.5 * (1 + math.cos(math.pi * step / 30)) / 2
        teacher = momentum * teacher + (1 - momentum) * student
    saved = ssp3d.load(tmp_path / "run", SmallNetwork()).copy_network().decoder.weight.cpu()
    assert (saved - teacher).norm() < 0.01 * (saved - students[-1]).norm()
    assert torch.equal(saved, model.decoder.weight)


@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_category_dropout_hides_its_fraction_and_all_unlabelled_categories(run_fit, dropout):
    method = RecordingMethod(lambda step: (step.pairs(), step.strong()))
    run_fit(method=method, category_dropout=dropout, batch_size=100, warmup_steps=1)
    inputs = torch.cat([pairs.categories for pairs, _ in method.records])
    targets = torch.cat([pairs.truth.categories for pairs, _ in method.records])
    assert (inputs == -1).float().mean() == pytest.approx(dropout, rel=0.25)
    assert torch.equal(inputs[inputs != -1], targets[inputs != -1]) and targets.min() == 0
    for _, strong in method.records:
        assert ((strong.categories == -1) == bool(dropout)).all()


def test_shapes_symmetric_along_x_are_mirrored_along_x(run_fit, tmp_path):
    torch.manual_seed(0)
    method = RecordingMethod(lambda step: step.pairs().truth.grids.bool())
    run_fit(method=method, mirror_average=True)
    grids = {grid.numpy().tobytes() for grid in torch.cat(method.records)}
    assert grids == {make_chair().numpy().tobytes(), make_chair().flip(0).numpy().tobytes()}
    shape, mirrored = ssp3d.load(tmp_path / "run", SmallNetwork()).predict([IMAGE, IMAGE.flip(2)])
    assert_close(shape, mirrored.flip(0), atol=0.01, rtol=0)
    assert (shape - mirrored.flip(2)).abs().max() > 0.05


@pytest.mark.parametrize("view_count", [1, 2, 3, 4])
def test_method_gets_requested_view_count_of_each_object(run_fit, view_count):
    method = RecordingMethod(lambda step: step.batch.unlabelled, unlabelled_views=view_count)
    run_fit(unlabelled=[views for views, _ in MULTI_VIEW], method=method, batch_size=12)
    assert len(method.records) == 4
    for images in method.records:
        for views in images.unflatten(0, (view_count, 12 // view_count)).transpose(0, 1):
            assert views[:, 0, 12, 8].float().std(correction=0) < 1  # one object's brightness
            assert len(views.unique(dim=0)) == min(view_count, 3)


def test_all_views_of_labelled_object_are_trained_on_and_scored(run_fit):
    items = [(torch.stack(views), make_chair(), category) for views, category in MULTI_VIEW[:1]]
    method = RecordingMethod(lambda step: step.batch.images)
    results = run_fit(unlabelled=SINGLE_VIEW[:1], labelled=items, test=items * 2, method=method)
    assert len(torch.cat(method.records).unique(dim=0)) == 3
    assert (results["objects"], results["pictures"]) == (2, 6)


def test_logs_are_flushed_at_each_checkpoint(run_fit, tmp_path):
    class LogReader(SupervisedMethod):
        def forward(self, step):
            self._row_counts.append(len(read_metrics(tmp_path)["learning_rate"]))
            return super().forward(step)

    method = LogReader(_row_counts=[])
    run_fit(method=method, loggers=["csv", "tensorboard"])
    assert method._row_counts == [4, 5, 6, 7]
