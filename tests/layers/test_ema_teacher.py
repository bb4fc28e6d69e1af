import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ssp3d_layers import EMATeacher, cosine_momentum


def make_student(seed=0):
    torch.manual_seed(seed)
    student = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 3))
    student[3].weight = student[0].weight  # a tied weight must be updated once, not twice
    for _ in range(seed):
        student(torch.randn(4, 3))
    return student


@pytest.mark.parametrize("buffers", ["average", "copy"])
def test_update_follows_equation_8(buffers):
    schedule = cosine_momentum(0.5, 4)
    teacher, expected = (
        EMATeacher(make_student(), schedule, buffers=buffers),
        make_student().state_dict(),
    )
    for step in range(3):
        student, alpha = make_student(step + 1), schedule(step)
        teacher.update(student)
        for name, value in student.state_dict().items():
            copied = "num_batches" in name or ("running" in name and buffers == "copy")
            expected[name] = value if copied else alpha * expected[name] + (1 - alpha) * value
    assert_close(teacher.module.state_dict(), expected)


def test_infinite_buffers_stay_infinite():
    student = nn.Module()
    student.register_buffer("mask", torch.tensor([0, -torch.inf]))
    teacher = EMATeacher(student)
    teacher.update(student)
    assert torch.equal(teacher.module.mask, student.mask)


def test_average_stays_float32():
    student = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.ones_(student.weight)
    teacher = EMATeacher(student, 0.9996)
    nn.init.zeros_(student.weight)
    teacher.update(student)
    nn.Sequential(teacher).bfloat16()
    assert_close(teacher(torch.ones(1, dtype=torch.bfloat16)), torch.tensor([0.9996]))


def test_teacher_is_frozen_without_modifying_student():
    student = make_student()
    teacher = EMATeacher(student)
    nn.Sequential(teacher).train()
    assert not any(module.training for module in teacher.modules())
    assert not any(parameter.requires_grad for parameter in teacher.parameters())
    assert not teacher(torch.ones(2, 3, requires_grad=True)).requires_grad
    assert student.training and all(parameter.requires_grad for parameter in student.parameters())


def test_tensors_are_paired_by_name_not_order():
    a, b = nn.Linear(2, 2), nn.Linear(2, 2)
    teacher = EMATeacher(nn.ModuleDict({"a": a, "b": b}), 0)
    teacher.update(nn.ModuleDict({"b": a, "a": b}))
    assert torch.equal(teacher.module.a.weight, b.weight)


def test_update_unwraps_nested_compiled_modules():
    def compile_student(student):
        student[1] = torch.compile(student[1], backend="eager")
        return torch.compile(student, backend="eager")

    teacher = EMATeacher(compile_student(make_student()), 0)
    teacher.update(compile_student(make_student(1)))
    assert_close(teacher.module.state_dict(), make_student(1).state_dict())


def test_update_unwraps_fabric_module():
    fabric = pytest.importorskip("lightning_fabric").Fabric(accelerator="cpu", devices=1)
    teacher = EMATeacher(fabric.setup_module(make_student()), 0)
    teacher.update(fabric.setup_module(make_student(1)))
    assert_close(teacher.module.state_dict(), make_student(1).state_dict())


def test_loaded_teacher_resumes_schedule():
    teacher, resumed = (EMATeacher(make_student(), cosine_momentum(0.5, 3)) for _ in range(2))
    teacher.update(make_student(1))
    resumed.load_state_dict(teacher.state_dict())
    for instance in teacher, resumed:
        instance.update(make_student(2))
    assert resumed.step == 2
    assert_close(resumed.state_dict(), teacher.state_dict(), atol=0, rtol=0)


def test_update_reads_no_values():
    teacher = EMATeacher(make_student()).to("meta")
    teacher.update(make_student().to("meta"))
    assert teacher.step == 1


def test_update_rejects_other_network_without_side_effects():
    teacher = EMATeacher(make_student(), 0.5)
    before = copy.deepcopy(teacher.state_dict())
    with pytest.raises(ValueError, match=r"lacks \['3'\] and adds \[\]"):
        teacher.update(make_student(1)[:3])
    with pytest.raises(
        ValueError, match=r"3.weight has shape \(1, 3\) in the student and \(3, 3\)"
    ):
        teacher.update(make_student(1)[:3].append(nn.Linear(3, 1)))
    assert_close(teacher.state_dict(), before, atol=0, rtol=0)


def test_invalid_momentum_raises():
    with pytest.raises(ValueError, match=r"momentum is 1\.5"):
        EMATeacher(make_student(), 1.5)
    with pytest.raises(ValueError, match="momentum at step 0 is -1"):
        EMATeacher(make_student(), lambda step: -1).update(make_student())
    with pytest.raises(ValueError, match="total_steps is 0"):
        cosine_momentum(0.9, 0)
