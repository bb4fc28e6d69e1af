"""What a run stores of a custom method, and how it identifies the method on resuming."""

import functools
import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ssp3d
from ssp3d.methods.base import describe_value
from ssp3d_layers import cosine_momentum
from tests.training.helpers import LABELLED, SmallNetwork, SupervisedMethod


@pytest.mark.parametrize(
    "make_value",
    [
        lambda n: [1.0, n],
        lambda n: {n: {"a", "b"}},
        np.int64,
        lambda n: np.float32(n or math.nan),
        lambda n: torch.full((40,), n),
        lambda n: nn.HuberLoss(delta=1.0 + n),
        lambda n: nn.Sequential([nn.HuberLoss, nn.L1Loss][n]()),
        lambda n: [F.mse_loss, F.l1_loss][n],
        lambda n: functools.partial(F.huber_loss, delta=n),
        lambda n: SimpleNamespace(weight=n),
    ],
)
def test_public_attribute_of_any_type_identifies_method(make_value):
    first, same, other = (describe_value(SupervisedMethod(value=make_value(n))) for n in (0, 0, 1))
    assert json.loads(json.dumps(first)) == same != other


def test_closures_are_not_inspected():
    def make_method(scale):
        return SupervisedMethod(transform=lambda x, offset=scale: scale * x + offset)

    assert describe_value(make_method(1)) == describe_value(make_method(2))


def test_class_attributes_identify_method_and_private_attributes_do_not():
    first, second = (
        describe_value(type("Custom", (SupervisedMethod,), {"weight": n})(_count=n)) for n in (1, 2)
    )
    assert first | {"weight": 2} == second != first


def test_momentum_schedule_in_class_body_identifies_method():
    first, second = (
        type("Custom", (SupervisedMethod,), {"momentum": cosine_momentum(initial, 10)})()
        for initial in (0.5, 0.9)
    )
    assert first.momentum(0) == 0.5
    assert describe_value(first) != describe_value(second)


def test_run_rejects_other_method_or_arguments(run_fit):
    description = run_fit(method=SupervisedMethod(weight=1.0))["own_method"]
    assert description.items() >= {"class": "SupervisedMethod", "weight": 1.0}.items()
    with pytest.raises(ssp3d.InputError, match=r"weight.*1\.0.*2\.0"):
        run_fit(method=SupervisedMethod(weight=2.0))
    with pytest.raises(ssp3d.InputError, match="SupervisedMethod"):
        run_fit()


def test_frozen_teacher_stays_frozen_and_identifies_run(run_fit):
    class Distillation(SupervisedMethod):
        momentum = cosine_momentum(0.9, 10)

        def forward(self, step):
            self.teacher(step.weak().images)
            return super().forward(step)

    method = Distillation(teacher=nn.BatchNorm2d(3).eval().requires_grad_(False))
    run_fit(method=method)
    assert not method.teacher.training and not method.teacher.running_mean.any()
    run_fit(method=method)
    method.teacher.weight += 1
    with pytest.raises(ssp3d.InputError, match=r"teacher\.weight"):
        run_fit(method=method)


class StatefulMethod(SupervisedMethod):
    """Has a parameter, a buffer that starts as None, and a buffer that grows."""

    def __init__(self, size=1):
        super().__init__(gain=nn.Parameter(torch.zeros(size)))
        self.register_buffer("last", None)
        self.register_buffer("history", torch.zeros(0))

    def forward(self, step):
        self.last = self.gain.detach().clone()
        self.history = torch.cat([self.history, self.last])
        return super().forward(step) | {"gain": -self.gain.sum()}


def test_method_state_is_restored_for_resumed_and_finished_runs(run_fit, interrupt_at_step):
    uninterrupted, resumed, finished = StatefulMethod(), StatefulMethod(), StatefulMethod()
    run_fit(method=uninterrupted, out="uninterrupted")
    with interrupt_at_step("mutual", 1):
        run_fit(method=StatefulMethod())
    with pytest.raises(ssp3d.InputError, match=r"mutual\.pt.*method"):
        run_fit(method=StatefulMethod(2))
    for method in resumed, finished:
        run_fit(method=method)
        torch.testing.assert_close(method.state_dict(), uninterrupted.state_dict())
    assert finished.gain.item() > 0 and len(finished.history) == 4


def test_method_may_change_until_second_stage_has_checkpoint(run_fit, interrupt_at_step):
    with interrupt_at_step("mutual", 0):
        run_fit(method=SupervisedMethod(weight=1e300))
    with interrupt_at_step("mutual", 1):
        run_fit(method=SupervisedMethod(weight=1.0))
    with pytest.raises(ssp3d.InputError, match=r"weight.*1\.0.*2\.0"):
        run_fit(method=SupervisedMethod(weight=2.0))


@pytest.mark.parametrize(
    ("method", "changes", "pattern"),
    [
        (SupervisedMethod, {}, "method.*SupervisedMethod"),
        (ssp3d.Method(), {}, "method.*forward"),
        (SupervisedMethod(momentum="0.9"), {}, r"momentum.*'0\.9'"),
        (SupervisedMethod(unlabelled_views=-1), {}, "unlabelled_views.*-1"),
        (SupervisedMethod(), {"mutual_steps": 0}, "mutual_steps.*0"),
        (SupervisedMethod(), {"mutual": {"weight": 2}}, r"mutual\.weight.*2"),
        (
            SupervisedMethod(unlabelled_views=0),
            {"mutual": {"unlabelled_share": 0.5}},
            r"unlabelled_share.*0\.5",
        ),
    ],
)
def test_invalid_method_is_rejected_before_warmup(run_fit, tmp_path, method, changes, pattern):
    with pytest.raises(ssp3d.InputError, match=pattern):
        run_fit(method=method, **changes)
    assert not (tmp_path / "run").exists()


def test_method_that_returns_bare_tensor_is_rejected(run_fit):
    class BareLoss(SupervisedMethod):
        def forward(self, step):
            return super().forward(step)["reconstruction"]

    with pytest.raises(ssp3d.InputError, match=r"BareLoss.*tensor\("):
        run_fit(method=BareLoss())


def test_baseline_run_settings_restore_disabled_parts_for_another_method(run_fit, tmp_path):
    requested, baseline = ssp3d.preset("paper-small", warmup_steps=1, batch_size=2), tmp_path / "a"
    ssp3d.fit(SmallNetwork(), LABELLED, out=baseline, settings=requested, method="supervised")
    assert ssp3d.preset(baseline, method="ssp3d") == requested
    settings = run_fit(method=SupervisedMethod(), settings=baseline, mutual_steps=2)["settings"]
    assert (settings["mutual_steps"], settings["adversarial_weight"]) == (2, 1e-3)
