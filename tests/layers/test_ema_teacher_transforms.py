"""The teacher under torch's wrappers and reparametrizations, applied before or after creation."""

import copy
import functools
import pickle
import subprocess
import sys
import types
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import _composable, fsdp
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, parallel
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

from ssp3d_layers import EMATeacher

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
before_and_after = pytest.mark.parametrize("order", ["before", "after"])
INPUTS = torch.linspace(-1, 1, 12).view(3, 4)
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
compile_eagerly = functools.partial(torch.compile, backend="eager")


def make_student():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def run_sgd_step(student):
    optimizer = torch.optim.SGD(student.parameters(), lr=0.3)
    optimizer.zero_grad()
    student(INPUTS).square().mean().backward()
    optimizer.step()


def interpolate_states(average, state, momentum=0.75):
    return {name: momentum * average[name] + (1 - momentum) * state[name] for name in average}


def check_wrapped_average(wrap, order):
    """Train a wrapped student and a plain twin; the teacher must be the twin's average."""
    student, twin = make_student(), make_student()
    teacher = EMATeacher(student, 0.75)
    student = wrap(student) or student
    if order == "before":
        teacher = EMATeacher(student, 0.75)
    addresses = [parameter.data_ptr() for parameter in teacher.parameters()]
    expected = copy.deepcopy(twin.state_dict())
    for _ in range(2):
        run_sgd_step(student)
        run_sgd_step(twin)
        with torch.no_grad():
            student(INPUTS).sum()  # after which FSDP2 may hold gathered parameters
        teacher.update(student)
        expected = interpolate_states(expected, twin.state_dict())
    assert_close(teacher.module.state_dict(), expected)
    assert [parameter.data_ptr() for parameter in teacher.parameters()] == addresses
    copied, output = copy.deepcopy(teacher), torch.func.functional_call(twin, expected, INPUTS)
    assert_close(teacher(INPUTS), output)
    with torch.no_grad():
        with teacher.substitute_weights(student):
            assert_close(student(INPUTS), output)
        assert_close(student(INPUTS), twin(INPUTS))
    teacher.update(student)  # which must not affect the copy
    assert_close(copied(INPUTS), output)
    return teacher


def replace_child(wrap):
    def transform_module(student):
        student[0] = wrap(student[0]) or student[0]

    return transform_module


def replace_forward(make_forward):
    def transform_module(student):
        student.forward = make_forward(student)

    return transform_module


def setup_with_fabric(student):
    fabric = pytest.importorskip("lightning_fabric").Fabric(accelerator="cpu", devices=1)
    return fabric.setup_module(student)


def script_student(student):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit.script(student)


def trace_student(student):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit.trace(student, INPUTS)


def wrap_data_parallel(student):
    wrapped = nn.DataParallel(nn.Identity())  # so that a GPU host does not move the student
    wrapped.module, wrapped.device_ids = student, []
    return wrapped


WRAPPERS = {
    "DataParallel": wrap_data_parallel,
    "compile": compile_eagerly,
    "compile method": lambda student: student.compile(backend="eager"),
    "compile forward": replace_forward(lambda student: compile_eagerly(student.forward)),
    "Fabric": setup_with_fabric,
    "checkpoint_wrapper": checkpoint_wrapper.checkpoint_wrapper,
    "composable checkpoint": _composable.checkpoint,
    "script": script_student,
    "trace": lambda student: trace_student(student.eval()),
}


@before_and_after
@pytest.mark.parametrize("depth", ["root", "child"])
@pytest.mark.parametrize("name", WRAPPERS)
def test_average_ignores_wrapper(name, depth, order):
    torch.compiler.reset()
    wrap = WRAPPERS[name] if depth == "root" else replace_child(WRAPPERS[name])
    teacher = check_wrapped_average(wrap, order)
    if name not in ("script", "trace"):
        assert_close(pickle.loads(pickle.dumps(teacher))(INPUTS), teacher(INPUTS))


def test_init_rejects_student_traced_in_training_mode():
    with pytest.raises(ValueError, match=r"torch\.jit\.trace"):
        EMATeacher(trace_student(make_student()))


def decorate_forward(layer):
    forward = layer.forward
    return functools.wraps(forward)(lambda x: forward(x))


def make_recursive_forward(layer):
    def forward(x):
        return (
            F.linear(x, layer.weight, layer.bias)
            if x.ndim == 1
            else torch.stack([*map(forward, x)])
        )

    return forward


def capture_in_list(layer):
    tensors = [layer.weight, layer.bias]
    return lambda x: F.linear(x, *tensors)


def capture_weakly(layer):
    reference = weakref.ref(layer)
    return lambda x: nn.Linear.forward(reference(), x)


def bind_decorated_forward(layer):
    forward = layer.forward
    return types.MethodType(lambda self, x: forward(x), layer)


def cache_transposed_view(layer):
    layer.transposed = layer.weight.T
    return lambda x: x @ layer.transposed + layer.bias


FORWARDS = {
    "closure": lambda layer: lambda x: F.linear(x, layer.weight, layer.bias),
    "default": lambda layer: lambda x, w=layer.weight, *, b=layer.bias: F.linear(x, w, b),
    "global": lambda layer: eval("lambda x: F.linear(x, m.weight, m.bias)", {"m": layer, "F": F}),
    "partial": lambda layer: functools.partial(lambda f, x: f(x), decorate_forward(layer)),
    "autocast": lambda layer: torch.autocast("cpu", enabled=False)(layer.forward),
    "decorator": decorate_forward,
    "method": bind_decorated_forward,
    "recursive": make_recursive_forward,
    "list": capture_in_list,
    "weakref": capture_weakly,
    "view": cache_transposed_view,
}


@before_and_after
@pytest.mark.parametrize("name", FORWARDS)
def test_instance_forward_uses_teacher_weights(name, order):
    check_wrapped_average(replace_child(replace_forward(FORWARDS[name])), order)


@before_and_after
def test_hook_uses_teacher_weights(order):
    def register_hook(student):
        student[0].register_forward_hook(lambda _, args, __: student[0].forward(*args))

    check_wrapped_average(register_hook, order)


def test_hook_keeps_sharing_unrelated_variables():
    student, outputs = make_student(), []
    student.register_forward_hook(lambda *args: outputs.append(student[0].bias))
    teacher = EMATeacher(student)
    teacher(INPUTS)
    assert outputs[0] is teacher.module[0].bias


def test_init_rejects_hook_that_reads_student_indirectly():
    trainer = types.SimpleNamespace(network=make_student())
    trainer.network.register_forward_hook(lambda _, __, output: output + trainer.network[0].bias)
    with pytest.raises(ValueError, match=r"SimpleNamespace\.network"):
        EMATeacher(trainer.network)


class SlottedTrainer:
    __slots__ = ("_state",)

    def __init__(self, state):
        self._state = state

    @property
    def state(self):
        return self._state


@pytest.mark.parametrize(
    "make_hook",
    [
        lambda trainer: lambda *_: trainer.state.network[0].bias,
        lambda trainer: lambda *_, owners=(trainer,): owners[0].state.network[0].bias,
        lambda trainer: lambda *_: trainer.state.networks[0][0].bias,
        lambda trainer: lambda *_: trainer.state.groups[0]["params"][1],
    ],
)
@pytest.mark.parametrize("trainer_type", [types.SimpleNamespace, SlottedTrainer])
def test_init_rejects_hook_that_reads_student_through_long_path(trainer_type, make_hook):
    student = make_student()
    groups = torch.optim.SGD(student.parameters()).param_groups
    state = types.SimpleNamespace(network=student, networks={0: student}, groups=groups)
    student.register_forward_hook(make_hook(trainer_type(state=state)))
    with pytest.raises(ValueError, match=rf"{trainer_type.__name__}\._?state\."):
        EMATeacher(student)


def test_hook_may_read_other_attributes_of_object_that_holds_student():
    student, rates = make_student(), []
    trainer = types.SimpleNamespace(network=student)
    trainer.optimizer = torch.optim.SGD(student.parameters(), lr=0.5)
    student.register_forward_hook(
        lambda *_: rates.append({"network": trainer.optimizer.param_groups[0]["lr"]})
    )
    EMATeacher(student)(INPUTS)
    assert rates == [{"network": 0.5}]


def make_mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def shard_each_layer(student):
    for module in student[0], student:
        fsdp.fully_shard(module, mesh=make_mesh())


def shard_as_group(student):
    fsdp.fully_shard([student[0], student[2]], mesh=make_mesh(), reshard_after_forward=False)
    fsdp.fully_shard(student, mesh=make_mesh())


def parallelize_tensors(student):
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(student, make_mesh(), plan)


def wrap_fsdp1(student, **options):
    options |= {"device_id": torch.device("cpu")}
    student[0] = fsdp.FullyShardedDataParallel(student[0], **options)
    return fsdp.FullyShardedDataParallel(student, **options)


DISTRIBUTED_WRAPPERS = {
    "DDP": nn.parallel.DistributedDataParallel,
    "compiled DDP": lambda student: compile_eagerly(nn.parallel.DistributedDataParallel(student)),
    "replicate": _composable.replicate,
    "FSDP2": shard_each_layer,
    "FSDP2 group": shard_as_group,
    "tensor parallel": parallelize_tensors,
    "FSDP1": wrap_fsdp1,
    "FSDP1 original parameters": functools.partial(wrap_fsdp1, use_orig_params=True),
}


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@before_and_after
@pytest.mark.parametrize("name", DISTRIBUTED_WRAPPERS)
def test_average_ignores_distributed_wrapper(name, order, process_group):
    teacher = check_wrapped_average(DISTRIBUTED_WRAPPERS[name], order)
    assert_close(pickle.loads(pickle.dumps(teacher))(INPUTS), teacher(INPUTS))


def check_sharded_teacher(shard_student):
    student, twin = make_student(), make_student()
    teacher, expected = EMATeacher(student, 0.75), copy.deepcopy(twin.state_dict())
    shard_each_layer(teacher.module)
    if shard_student:
        shard_each_layer(student)
    for _ in range(2):
        run_sgd_step(student)
        run_sgd_step(twin)
        teacher.update(student)
        expected = interpolate_states(expected, twin.state_dict())
        assert isinstance(teacher.module[2].weight, DTensor)
        assert_close(teacher(INPUTS), torch.func.functional_call(twin, expected, INPUTS))


@pytest.mark.parametrize("shard_student", [False, True])
def test_teacher_can_be_sharded(shard_student, process_group):
    check_sharded_teacher(shard_student)


def test_sharded_meta_student_initializes_teacher(process_group):
    student = make_student().to("meta")
    shard_each_layer(student)
    teacher = EMATeacher(student)
    student.to_empty(device="cpu")
    for parameter in student.parameters():
        nn.init.constant_(parameter, 0.5)
    teacher.update(student)
    assert_close(teacher(INPUTS), student(INPUTS))


@pytest.mark.slow
def test_two_ranks_average_sharded_students(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    store = (tmp_path / "store").as_uri()
    ranks = [subprocess.Popen([sys.executable, __file__, store, str(rank)]) for rank in range(2)]
    try:
        assert [process.wait(timeout=300) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()


class Doubling(nn.Module):
    def forward(self, weight):
        return 2 * weight


class InvertibleDoubling(Doubling):
    def right_inverse(self, weight):
        return weight / 2


class RankOne(nn.Module):
    def forward(self, column, row):
        return column[:, None] * row

    def right_inverse(self, weight):
        u, s, vh = torch.linalg.svd(weight)
        return u[:, 0] * s[0], vh[0].clone()


def register_chain(*parts):
    def transform_module(layer):
        for part in parts:
            parametrize.register_parametrization(layer, "weight", part())

    return transform_module


def remove_chain(layer):
    parametrize.remove_parametrizations(layer, "weight")


def normalize_rows(state, gain, direction):
    return state[gain] * F.normalize(state[direction], dim=1)


def normalize_spectrum(weight):
    return weight / torch.linalg.matrix_norm(weight, 2)


ORIGINAL = "parametrizations.weight.original"
MASK = torch.ones(4, 4).triu()
# How to apply it, how to remove it, and the weight as a function of the parameters.
REPARAMETRIZATIONS = {
    "weight_norm": (
        parametrizations.weight_norm,
        remove_chain,
        lambda state: normalize_rows(state, ORIGINAL + "0", ORIGINAL + "1"),
    ),
    "weight_norm hook": (
        nn.utils.weight_norm,
        nn.utils.remove_weight_norm,
        lambda state: normalize_rows(state, "weight_g", "weight_v"),
    ),
    "spectral_norm": (
        functools.partial(parametrizations.spectral_norm, n_power_iterations=100),
        remove_chain,
        lambda state: normalize_spectrum(state[ORIGINAL]),
    ),
    "spectral_norm hook": (
        functools.partial(nn.utils.spectral_norm, n_power_iterations=100),
        nn.utils.remove_spectral_norm,
        lambda state: normalize_spectrum(state["weight_orig"]),
    ),
    "pruning": (
        lambda layer: prune.custom_from_mask(layer, "weight", MASK),
        lambda layer: prune.remove(layer, "weight"),
        lambda state: state["weight_orig"] * MASK,
    ),
    "custom": (register_chain(Doubling), remove_chain, lambda state: 2 * state[ORIGINAL]),
    "invertible": (
        register_chain(InvertibleDoubling),
        remove_chain,
        lambda state: 2 * state[ORIGINAL],
    ),
    "chain": (register_chain(Doubling, Doubling), remove_chain, lambda state: 4 * state[ORIGINAL]),
}


def get_parameters(module):
    return {name: parameter.detach().clone() for name, parameter in module.named_parameters()}


@before_and_after
@pytest.mark.parametrize("name", REPARAMETRIZATIONS)
def test_average_survives_reparametrization_and_removal(name, order):
    apply, remove, compute_weight = REPARAMETRIZATIONS[name]
    student, twin = make_student()[0], make_student()[0]
    apply(twin)
    expected = get_parameters(twin)
    if order == "before":
        apply(student)
        student(INPUTS)  # leaves a non-leaf weight
        teacher = EMATeacher(student, 0.75)
    else:
        teacher = EMATeacher(student, 0.75)
        run_sgd_step(student)  # so that restarting from the student would fail the test
        apply(student)
    for _ in range(2):
        run_sgd_step(student)
        rng_state = torch.get_rng_state()
        teacher.update(student)
        assert torch.equal(torch.get_rng_state(), rng_state)
        expected = interpolate_states(expected, get_parameters(student))
    weight = compute_weight(expected)
    assert_close(get_parameters(teacher.module), expected)
    assert_close(teacher.module.weight, weight)
    assert teacher.module.state_dict().keys() == student.state_dict().keys()
    with parametrize.cached():
        student(INPUTS)
        assert_close(copy.deepcopy(teacher)(INPUTS), F.linear(INPUTS, weight, expected["bias"]))

    remove(student)
    assert_close(teacher(INPUTS), F.linear(INPUTS, weight, expected["bias"]))
    teacher.update(student)
    expected = interpolate_states(
        {"weight": weight, "bias": expected["bias"]}, get_parameters(student)
    )
    assert_close(get_parameters(teacher.module), expected)
    assert not any(parameter.requires_grad for parameter in teacher.parameters())
    assert not any(module.training for module in teacher.modules())


def test_removal_can_restore_unparametrized_weight():
    student = make_student()[0]
    expected = get_parameters(student)
    register_chain(Doubling)(student)
    teacher = EMATeacher(student, 0.75)
    run_sgd_step(student)
    parametrize.remove_parametrizations(student, "weight", leave_parametrized=False)
    teacher.update(student)
    assert_close(
        get_parameters(teacher.module), interpolate_states(expected, get_parameters(student))
    )


def test_appended_parametrization_keeps_average():
    student = make_student()[0]
    register_chain(Doubling)(student)
    teacher, expected = EMATeacher(student, 0.75), get_parameters(student)
    run_sgd_step(student)
    register_chain(Doubling)(student)
    teacher.update(student)
    assert_close(
        teacher.module.weight, 4 * interpolate_states(expected, get_parameters(student))[ORIGINAL]
    )


def test_repeated_pruning_copies_mask():
    student = prune.l1_unstructured(make_student()[0], "weight", 4)
    teacher = EMATeacher(student, 0.75)
    prune.l1_unstructured(student, "weight", 4)
    teacher.update(student)
    assert torch.equal(teacher.module.weight_mask, student.weight_mask)


@before_and_after
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"orthogonal_map": "cayley"},
        {"orthogonal_map": "householder", "use_trivialization": False},
    ],
)
def test_orthogonal_weight_stays_orthogonal(options, order):
    student = make_student()[0]
    teacher = EMATeacher(student, 0.75)
    parametrizations.orthogonal(student, **options)
    if order == "before":
        teacher = EMATeacher(student, 0.75)
    for _ in range(2):
        run_sgd_step(student)
        teacher.update(student)
        assert_close(teacher.module.weight @ teacher.module.weight.T, torch.eye(4))
        student.weight = -student.weight.detach()  # changes the basis, or the signs


def test_new_factorization_starts_from_student():
    student = make_student()[0]
    teacher = EMATeacher(student, 0.75)
    run_sgd_step(student)
    register_chain(RankOne)(student)
    teacher.update(student)
    assert_close(teacher.module.weight, student.weight)


@pytest.mark.parametrize("apply", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectral_norm_tracks_teacher_far_from_student(apply):
    student = apply(make_student()[0])
    teacher = EMATeacher(student, 0.99)
    addresses = [buffer.data_ptr() for buffer in teacher.buffers()]
    for _ in range(30):
        for parameter in student.parameters():
            nn.init.normal_(parameter, std=0.3)
        student(INPUTS)
        with torch.autocast("cpu"):
            teacher.update(student)
    assert torch.linalg.matrix_norm(teacher.module.weight, 2) == pytest.approx(1, abs=0.02)
    assert [buffer.data_ptr() for buffer in teacher.buffers()] == addresses


@before_and_after
@pytest.mark.parametrize("apply", [parametrizations.weight_norm, nn.utils.weight_norm])
def test_recurrent_layer_follows_weight_norm(apply, order):
    student = nn.GRU(4, 4)
    teacher = EMATeacher(student, 0)
    apply(student, "weight_hh_l0").compile(backend="eager")
    if order == "before":
        teacher = EMATeacher(student, 0)
    for parameter in student.parameters():
        nn.init.normal_(parameter)
    teacher.update(student)
    assert_close(teacher(INPUTS), student._call_impl(INPUTS))


if __name__ == "__main__":  # one rank of test_two_ranks_average_sharded_students
    dist.init_process_group("gloo", init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=2)
    for wrap in DISTRIBUTED_WRAPPERS.values():
        check_wrapped_average(wrap, "before")
        check_wrapped_average(wrap, "after")
    check_sharded_teacher(shard_student=False)
    check_sharded_teacher(shard_student=True)
    dist.destroy_process_group()
