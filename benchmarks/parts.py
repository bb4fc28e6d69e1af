"""The layers, the loader and the voxelizer beside their peers. Each yields (work, ours, peers)."""

import importlib.util
import itertools
from collections.abc import Iterator
from functools import partial

import paper_code
import torch
import trimesh
from bench import BenchmarkInputs
from timing import DEVICE, Workload, measure_repeatedly
from timm.utils import ModelEmaV3
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torchmetrics.functional.classification import binary_jaccard_index

import ssp3d
from ssp3d.data.batches import BatchComposition, TrainingBatches
from ssp3d.geometry.mesh_files import MESH_SUFFIXES, read_mesh
from ssp3d.geometry.operations import voxelise
from ssp3d.runtime.allocator import disable_malloc_trim, enable_allocator_tuning
from ssp3d.runtime.rng import RandomGenerator
from ssp3d.synthesis.augmentation import Augmentation, RandomCrop
from ssp3d.training.train import open_data
from ssp3d_layers import EMATeacher, PrototypeAttention, PrototypeBank, VoxelIoU

Comparison = tuple[str, Workload, dict[str, Workload]]
_THRESHOLDS = (0.2, 0.3, 0.4, 0.5)
_MESH_COUNT = 12


def compare_attention(inputs: BenchmarkInputs) -> Iterator[Comparison]:
    shapes = (torch.rand(13, 3, 32, 32, 32) > 0.9).float().to(DEVICE)
    bank = PrototypeBank(shapes.flatten(0, 1), torch.arange(39) // 3)
    ours = PrototypeAttention(12544, bank).to(DEVICE)
    theirs = (
        paper_code.load_source(inputs.paper_code, "models/Attention").Attention(2048, 2).to(DEVICE)
    )
    features = torch.randn(32, 12544, device=DEVICE, requires_grad=True)
    categories = torch.arange(32, device=DEVICE) % 13
    yield (
        "Attention, forward and backward",
        partial(_run_forward_backward, ours, features, categories),
        {"paper's module": partial(_run_forward_backward, theirs, features, shapes[categories])},
    )
    with torch.no_grad():
        for size in 32, 1:
            peer = partial(theirs.eval(), features[:size], shapes[categories[:size]])
            call = partial(ours.eval(), features[:size], categories[:size])
            with ours.frozen():
                yield f"Attention in `frozen()`, batch {size}", call, {"paper's module": peer}


def _run_forward_backward(module: nn.Module, *inputs: torch.Tensor) -> None:
    module.zero_grad()
    module(*inputs).sum().backward()


def compare_iou(_inputs: BenchmarkInputs) -> Iterator[Comparison]:
    peers = {"torchmetrics": binary_jaccard_index, "plain sums": _compute_plain_iou}
    if importlib.util.find_spec("kaolin"):
        from kaolin.metrics.voxelgrid import iou as kaolin_iou

        peers["kaolin"] = kaolin_iou
    for size, resolution in (32, 32), (8, 128):
        prediction = torch.rand(size, resolution, resolution, resolution, device=DEVICE)
        target = torch.rand_like(prediction) > 0.9
        ours = partial(VoxelIoU(_THRESHOLDS).to(DEVICE).update, prediction, target)
        peer_calls = {
            name: lambda f=peer, p=prediction, t=target: [f(p > cut, t) for cut in _THRESHOLDS]
            for name, peer in peers.items()
        }
        yield f"VoxelIoU, four thresholds, {size}×{resolution}³", ours, peer_calls


def _compute_plain_iou(prediction: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return (prediction & target).sum((1, 2, 3)) / (prediction | target).sum((1, 2, 3))


def compare_teacher(_inputs: BenchmarkInputs) -> Iterator[Comparison]:
    for name, width, depth in ("0.4M", 64, 100), ("100M", 2000, 25):
        student = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth))).to(DEVICE)
        averaged, ours = (
            AveragedModel(student, multi_avg_fn=get_ema_multi_avg_fn()),
            EMATeacher(student),
        )
        peers = {
            "timm": partial(ModelEmaV3(student).update, student),
            "torch": partial(averaged.update_parameters, student),
        }
        if name == "100M":
            tensors = ([p.detach() for p in m.parameters()] for m in (averaged, student))
            peers["a plain copy"] = partial(torch._foreach_copy_, *tensors)
        yield f"EMATeacher.update, {name} parameters", partial(ours.update, student), peers


def compare_loader(inputs: BenchmarkInputs) -> Iterator[Comparison]:
    torch.set_num_threads(1)
    settings, steps = ssp3d.preset("paper"), itertools.count()
    preprocessing = ssp3d.Preprocessing(framing=ssp3d.Framing(128, "centre"))
    crop = RandomCrop(settings.crop_scale, settings.crop_shift)
    data = open_data(inputs.data, inputs.split, settings)
    batches = TrainingBatches(
        data, preprocessing, crop.context_scale, BatchComposition(32, 32), (0, "")
    )
    augment, theirs = Augmentation(preprocessing, crop), paper_code.PaperDataset(inputs, "warm-up")
    yield (
        "Loading and strong augmentation, 32 at 224 px, one core",
        lambda: augment.apply_strong(batches[next(steps)].images, RandomGenerator(0)),
        {"Pix2Vox's loader": lambda: [theirs[next(steps) % len(theirs)] for _ in range(32)]},
    )


def compare_voxelizer(inputs: BenchmarkInputs) -> Iterator[Comparison]:
    paths = sorted(
        path for path in inputs.meshes.rglob("*") if path.suffix.lower() in MESH_SUFFIXES
    )
    meshes = [read_mesh(path) for path in paths[:: -(-len(paths) // _MESH_COUNT)]]
    plain = [trimesh.Trimesh(mesh.vertices, mesh.faces) for mesh in meshes]
    yield (
        f"Voxelizing {len(meshes)} meshes at 32³",
        lambda: [voxelise(mesh, 32, backend="builtin") for mesh in meshes],
        {"trimesh": lambda: [mesh.copy().voxelized(1 / 31).fill() for mesh in plain]},
    )


def run_comparisons(inputs: BenchmarkInputs, name: str) -> list[tuple[str, str, float, float]]:
    """Rows of (work, peer, its seconds, our seconds). Both sides run with one allocator setting."""
    enable_allocator_tuning()
    disable_malloc_trim()
    rows, seconds = [], inputs.seconds / 3
    for work, ours, peers in globals()[f"compare_{name}"](inputs):
        our_seconds = measure_repeatedly(ours, seconds, warmup_calls=2).seconds
        for peer, call in peers.items():
            rows.append(
                (work, peer, measure_repeatedly(call, seconds, warmup_calls=2).seconds, our_seconds)
            )
    return rows
