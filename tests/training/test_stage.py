"""A step must not synchronize the device, and must equal its CUDA graph and its compiled form."""

from dataclasses import replace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from ssp3d.data.batches import BatchComposition
from ssp3d.methods.silhouettes import Recognition
from ssp3d.runtime.device import has_native_bfloat16
from ssp3d.runtime.distributed import launch_fabric, uses_bfloat16
from ssp3d.training.run_directory import RunDirectory
from ssp3d.training.train import open_data, plan_training
from ssp3d.training.trainer import Trainer

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
VARIANTS = {
    "fast, single photos, 64³": {},
    "fast, lifting": {"network": {"architecture": "lifting", "prior": "average"}},
    "paper, fixmatch": {"method": "fixmatch"},
    "paper, lstm": {"network": {"prior": "lstm"}},
}
for_every_stage = pytest.mark.parametrize(
    ("preset", "name"),
    [(preset, "warm-up") for preset in ("paper", "fast")]
    + [(preset, "mutual") for preset in ("paper", "fast", *VARIANTS)],
)


def flatten_weights(network):
    return torch.cat([weight.detach().flatten() for weight in network.parameters()])


@pytest.fixture
def build_stage(tmp_path, furniture_dataset, dataset_64, make_tiny_settings):
    def build_stage_and_batch(preset, name, steps=4, **hardware):
        changes = {"warmup_steps": steps, "mutual_steps": steps, **VARIANTS.get(preset, {})}
        settings = make_tiny_settings(preset.partition(",")[0], **changes, hardware=hardware)
        data = dataset_64 if "64³" in preset else furniture_dataset
        splits = open_data(data, None, settings)
        trainer = Trainer(plan_training(settings, splits, RunDirectory(tmp_path)))
        trainer.fit_prototypes()
        stage_plan = trainer.plan.warmup if name == "warm-up" else trainer.plan.mutual
        if "single photos" in preset:
            composition = BatchComposition(4, 1, 2, 1, 0.8, 32)
            stage_plan = replace(stage_plan, method=Recognition(), batch=composition)
        stage, batches = trainer.build_stage(stage_plan)
        return stage, batches[0]._make(tensor.to(trainer.fabric.device) for tensor in batches[0])

    return build_stage_and_batch


class SyncOperationDetector(TorchDispatchMode):
    """Lists the operations that would synchronize a GPU: reads, and copies from the host."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {
            *operation.tags
        }
        if operation in (torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default):
            reads = any(index is not None and index.dtype == torch.bool for index in args[1])
        if reads or (operation is torch.ops.aten.lift_fresh.default and args[0].ndim):
            self.calls.append(str(operation))
        return operation(*args, **(kwargs or {}))


class SyncCallDetector(TorchFunctionMode):
    """Lists the reads that dispatch no operation on a CPU."""

    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu):
            self.calls.append(function.__name__)
        return function(*args, **(kwargs or {}))


def test_detectors_find_host_reads():
    x = torch.ones(3)
    with SyncOperationDetector() as reads, SyncCallDetector(reads.calls):
        bool(x.sum()), x[x > 0], torch.tensor([1, 2]), x.tolist(), x + 1
        x[x > 0] = x + 1
    assert len(reads.calls) == 5


@for_every_stage
def test_step_reads_no_tensor_value(build_stage, preset, name):
    stage, batch = build_stage(preset, name)
    stage.run_step(batch, 0)
    with SyncOperationDetector() as reads, SyncCallDetector(reads.calls):
        stage.run_step(batch, 1)
    assert reads.calls == []


@requires_cuda
@for_every_stage
def test_cuda_step_never_synchronizes(build_stage, preset, name):
    stage, batch = build_stage(preset, name, device="cuda")
    for first in 0, 2:  # the second step is eager, and the fourth a replay
        stage.run_step(batch, first)
        torch.cuda.set_sync_debug_mode("error")
        try:
            losses = stage.run_step(batch, first + 1)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert all(loss.isfinite() for loss in losses.values())


@requires_cuda
@for_every_stage
def test_replayed_steps_equal_eager_steps(build_stage, preset, name):
    """Each step has its own batch, random numbers and learning rate. The fifth is smaller."""
    losses, changes = [], []
    for compile in False, None:
        stage, batch = build_stage(
            preset, name, 7, device="cuda", precision="float32", compile=compile
        )
        before = flatten_weights(stage.objective.result)
        batches = [batch._make(part.roll(step, 0) for part in batch) for step in range(7)]
        batches[4] = batch._replace(surfaces=batch.surfaces[..., ::2])
        losses.append([stage.run_step(x, step) for step, x in enumerate(batches)])
        changes.append(flatten_weights(stage.objective.result) - before)
    assert stage._graph_runner._graph is not None
    assert_close(*losses, atol=1e-3, rtol=0.02)
    assert (changes[0] - changes[1]).norm() < 0.1 * changes[0].norm()


@pytest.mark.parametrize("preset", ["paper", "fast"])
def test_each_submodule_compiles_to_one_graph_once(build_stage, preset, monkeypatch):
    torch.compiler.reset()  # it skips code that an earlier test's compiler failed on
    graphs, compile_module = [], torch.nn.Module.compile

    def record_graph(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    def compile_full_graph(module, **options):
        if type(module).__module__.startswith("ssp3d"):  # torch's own layers have no frame to trace
            compile_module(module, backend=record_graph, fullgraph=True, **options)

    monkeypatch.setattr(torch.nn.Module, "compile", compile_full_graph)
    stage, batch = build_stage(preset, "mutual", compile=True)
    stage.run_step(batch, 0)
    graph_count = len(graphs)
    stage.run_step(batch, 1)
    assert len(graphs) == graph_count >= 3


@requires_cuda
@pytest.mark.parametrize("preset", ["paper", "fast"])
def test_compiled_cuda_step_equals_eager_step(build_stage, preset):
    losses = []
    for compiled in False, True:
        stage, batch = build_stage(preset, "mutual", device="cuda", compile=compiled)
        losses.append([stage.run_step(batch, step) for step in range(4)])
    assert_close(*losses, atol=1e-4, rtol=0.05)


def test_default_precision_is_float32_without_bfloat16_instructions(monkeypatch):
    for has_instructions in False, True:
        monkeypatch.setattr(
            torch.cpu, "get_capabilities", lambda h=has_instructions: {"avx512_bf16": h}
        )
        assert has_native_bfloat16(torch.device("cpu")) == has_instructions
        assert uses_bfloat16(launch_fabric(1, "cpu", "auto")) == has_instructions
