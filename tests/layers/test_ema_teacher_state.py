"""The teacher under deferred initialization, tied weights and every way of loading a state."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close

from ssp3d_layers import EMATeacher

INPUTS = torch.linspace(-1, 1, 12).view(3, 4)


def make_student(seed=0):
    torch.manual_seed(seed)
    student = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    student[2].weight = student[0].weight
    return student


def check_next_update(teacher, student):
    """Change the student in place; the teacher must move by a quarter of the difference."""
    previous = copy.deepcopy(teacher.module.state_dict())
    with torch.no_grad():
        for parameter in student.parameters():
            parameter.add_(torch.rand_like(parameter))
    teacher.update(student)
    for name, source in student.named_parameters(remove_duplicate=False):
        parameter = teacher.module.get_parameter(name)
        assert_close(parameter, 0.75 * previous[name] + 0.25 * source.float())
        assert not parameter.requires_grad


def load_through_parent(teacher, state, _):
    nn.Sequential(teacher).load_state_dict({f"0.{k}": v for k, v in state.items()}, assign=True)


def load_safetensors(teacher, state, directory):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file({k: v.clone() for k, v in state.items()}, directory / "state")
    teacher.load_state_dict(safetensors.load_file(directory / "state"))


def load_distributed_checkpoint(teacher, state, directory):
    dcp.save({"teacher": state}, checkpoint_id=directory, no_dist=True)
    dcp.load({"teacher": teacher}, checkpoint_id=directory, no_dist=True)


LOADERS = {
    "plain": lambda teacher, state, _: teacher.load_state_dict(state),
    "assign": lambda teacher, state, _: teacher.load_state_dict(state, assign=True),
    "parent": load_through_parent,
    "safetensors": load_safetensors,
    "distributed checkpoint": load_distributed_checkpoint,
}


@pytest.fixture(params=[False, True], ids=["copy", "swap"])
def swap_mode(request):
    previous = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(request.param)
    yield
    torch.__future__.set_swap_module_params_on_conversion(previous)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("name", LOADERS)
def test_loaded_teacher_continues_average(name, device, swap_mode, tmp_path):
    saved = EMATeacher(make_student(1), 0.75)
    saved.update(make_student(2))
    expected = saved(INPUTS)
    teacher = EMATeacher(make_student().to(device), 0.75)
    if device == "meta" and name not in ("assign", "parent"):
        teacher.to_empty(device="cpu")
    LOADERS[name](teacher, saved.state_dict(), tmp_path)
    assert teacher.step == 1
    assert torch.equal(teacher(INPUTS), expected)
    check_next_update(teacher, make_student())
    assert torch.equal(saved(INPUTS), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_assigning_student_state_shares_no_memory(dtype, swap_mode):
    student = make_student().to(dtype)
    teacher = EMATeacher(student, 0.75)
    teacher.module.load_state_dict(student.state_dict(), assign=True)
    teacher.module[0].load_state_dict(student[0].state_dict(), assign=True)
    check_next_update(teacher, student)


@pytest.mark.parametrize("assign", [False, True])
def test_update_follows_loaded_student(assign, swap_mode):
    student = make_student()
    teacher = EMATeacher(student, 0.75)
    state = {name: value.clone() for name, value in make_student(1).state_dict().items()}
    student.load_state_dict(state, assign=assign)  # assign=True unties the weights
    check_next_update(teacher, student)


def test_update_follows_weights_tied_later():
    student = make_student()
    teacher = EMATeacher(student, 0.75)
    student[2].bias = student[0].bias
    check_next_update(teacher, student)


def test_loaded_infinite_buffer_is_copied():
    student = nn.Module()
    student.register_buffer("mask", torch.zeros(2))
    teacher = EMATeacher(student)
    student.mask[1] = -torch.inf
    teacher.load_state_dict(EMATeacher(student).state_dict())
    teacher.update(student)
    assert torch.equal(teacher.module.mask, student.mask)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "apply", [nn.Identity(), parametrizations.weight_norm, nn.utils.weight_norm]
)
def test_lazy_student_initializes_teacher(apply):
    student = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())
    teacher = EMATeacher(student, 0.75)
    with pytest.raises(RuntimeError, match=r"\['bias', 'weight'\]"):
        teacher(INPUTS)
    student(INPUTS)
    apply(student[0])
    teacher.update(student)
    assert_close(teacher(INPUTS), student.eval()(INPUTS))
    assert teacher.module[0].in_features == 4
    check_next_update(teacher, student)


def test_lazy_teacher_loads_state():
    saved, teacher = EMATeacher(nn.Linear(4, 4)), EMATeacher(nn.LazyLinear(4), 0.75)
    teacher.load_state_dict(saved.state_dict())
    assert torch.equal(teacher(INPUTS), saved(INPUTS))
    check_next_update(teacher, nn.Linear(4, 4))


@pytest.mark.parametrize("allocate_teacher", [False, True])
def test_meta_student_initializes_teacher(allocate_teacher):
    with torch.device("meta"):
        student = make_student()
        teacher = EMATeacher(student, 0.75)
    student.to_empty(device="cpu").load_state_dict(make_student().state_dict())
    if allocate_teacher:
        teacher.to_empty(device="cpu")
        with pytest.raises(RuntimeError, match="meta"):
            teacher(INPUTS)
    teacher.update(student)
    assert_close(teacher.module.state_dict(), student.state_dict())
    check_next_update(teacher, student)


def test_update_rejects_student_without_values():
    with pytest.raises(ValueError, match=r"0\.weight .* meta"):
        EMATeacher(make_student()).update(make_student().to("meta"))
    with pytest.raises(ValueError, match="weight has shape None"):
        EMATeacher(nn.Linear(4, 4)).update(nn.LazyLinear(4))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copy_of_teacher_is_independent(clone):
    with torch.inference_mode():
        teacher = EMATeacher(make_student(), 0.75)
    teacher.update(make_student(1))
    expected, copied = teacher(INPUTS), clone(teacher)
    check_next_update(copied, make_student(2))
    assert (teacher.step, copied.step) == (1, 2)
    assert torch.equal(teacher(INPUTS), expected)
