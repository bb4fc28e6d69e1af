"""The baseline: the modules of a checkout of ChenHsing/SSP3D, stepped as its scripts step them.

Its loader is Pix2Vox's with a print and a plot left in for every sample, so Pix2Vox's stands in.
That needs opencv-python and matplotlib. Nothing of either repository is part of this one.
"""

import copy
import random
import runpy
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import torchvision
from bench import BenchmarkInputs, Measurement
from timing import DEVICE, measure_repeatedly
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, RandomSampler

from ssp3d.data.catalog import ObjectRecord, open_catalog
from ssp3d.runtime.allocator import disable_malloc_trim, enable_allocator_tuning
from ssp3d.runtime.workers import count_usable_cores

_PAPER_WORKER_COUNT = 4


def load_source(checkout: Path, name: str) -> Any:
    """The names that one file of a checkout defines."""
    np.int = int  # both predate the removal of this alias
    return SimpleNamespace(**runpy.run_path(str(checkout / f"{name}.py")))


class Generator(nn.Module):
    def __init__(self, inputs: BenchmarkInputs, resolution: int) -> None:
        super().__init__()
        resnet = torchvision.models.resnet50()  # it would download weights, then overwrite them
        with mock.patch("torchvision.models.resnet50", return_value=resnet):
            self.encoder = load_source(inputs.paper_code, "models/encoder").Encoder()
        self.attention = load_source(inputs.paper_code, "models/Attention").Attention(2048, 2)
        decoder = "models/decoder_3d" if resolution == 32 else "models/decoder_c"
        self.decoder = load_source(inputs.paper_code, decoder).Decoder()
        self.register_buffer("prototypes", (torch.rand(3, 32, 32, 32) > 0.9).float())

    def forward(self, images: Tensor) -> Tensor:
        features = self.encoder(images)
        prior = self.attention(features, self.prototypes.repeat(len(images), 1, 1, 1, 1))
        return self.decoder(features, prior)[1].mean(1)


class PaperDataset(Dataset[Any]):
    """A labelled image and grid, and in the second stage two views of an unlabelled image."""

    def __init__(self, inputs: BenchmarkInputs, stage: str) -> None:
        self.stage, self.catalog = stage, open_catalog(inputs.data, inputs.split)
        transforms = load_source(inputs.pix2vox, "utils/data_transforms")
        start = [
            transforms.RandomCrop((224, 224), (128, 128)),
            transforms.RandomBackground([[225, 255]] * 3),
        ]
        middle = [transforms.RandomNoise(0.1), transforms.Normalize([0.5] * 3, [0.5] * 3)]
        jitter, end = (
            transforms.ColorJitter(0.4, 0.4, 0.4),
            [transforms.RandomFlip(), transforms.RandomPermuteRGB()],
        )
        self.weak = transforms.Compose([*start, *middle, transforms.ToTensor()])
        self.strong = transforms.Compose([*start, jitter, *middle, *end, transforms.ToTensor()])
        self.read_grid = load_source(inputs.pix2vox, "utils/binvox_rw").read_as_3d_array
        self.cv2 = transforms.cv2

    def __len__(self) -> int:
        return len(self.catalog.labelled)

    def __getitem__(self, index: int) -> list[Any]:
        item = self.catalog.labelled[index]
        with item.voxels.open("rb") as file:
            fields = [
                self.strong(self._load_view(item)),
                self.read_grid(file).data.astype(np.float32),
            ]
        if self.stage == "mutual":
            view = self._load_view(random.choice(self.catalog.unlabelled))
            fields += [self.weak(view), self.strong(view)]
        return fields

    def _load_view(self, item: ObjectRecord) -> np.ndarray:
        path = str(random.choice(item.images).path)
        return self.cv2.imread(path, self.cv2.IMREAD_UNCHANGED)[None].astype(np.float32) / 255


def _load_batches(
    inputs: BenchmarkInputs, stage: str, resolution: int, size: int
) -> Iterator[list[Tensor]]:
    if resolution == 32:
        dataset = PaperDataset(inputs, stage)
        sampler = RandomSampler(dataset, num_samples=10**6)
        options = {"multiprocessing_context": "fork", "pin_memory": DEVICE.type == "cuda"}
        # On a GPU it gets as many workers as ours has, so that loading is not what holds it back.
        workers = max(
            _PAPER_WORKER_COUNT, min(12, count_usable_cores()) if DEVICE.type == "cuda" else 0
        )
        yield from DataLoader(dataset, size, sampler=sampler, num_workers=workers, **options)
    images, grids = torch.rand(size, 1, 3, 224, 224), torch.rand(size, *[resolution] * 3).round()
    while True:
        yield [images, grids, images, images]


def time_without_malloc_trim(function: str, *arguments: object) -> Measurement:
    """One of the functions below, with the allocator setting of the `ssp3d` command."""
    enable_allocator_tuning()
    disable_malloc_trim()
    return globals()[function](*arguments)


def time_training_step(
    inputs: BenchmarkInputs, stage: str, resolution: int, batch_size: int
) -> Measurement:
    torch.backends.cudnn.benchmark = True
    student = Generator(inputs, resolution).to(DEVICE)
    discriminator_file = "models/discriminator" if resolution == 32 else "models/discriminatorpix"
    discriminator = load_source(inputs.paper_code, discriminator_file).Discriminator().to(DEVICE)
    teacher = copy.deepcopy(student).eval() if stage == "mutual" else None
    student_optimizers = [torch.optim.Adam(part.parameters()) for part in student.children()]
    discriminator_optimizer = torch.optim.Adam(discriminator.parameters())
    batches = _load_batches(inputs, stage, resolution, batch_size)

    def run_optimizer_step(loss: Tensor, optimizers: list[torch.optim.Adam]) -> None:
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        loss.item()

    def compute_adversarial_loss(grids: Tensor, label: float) -> Tensor:
        scores = discriminator(grids)
        return 1e-4 * F.binary_cross_entropy(scores, torch.full_like(scores, label))

    def run_warmup_step(images: Tensor, grids: Tensor, *_: Tensor) -> None:
        student.zero_grad()
        discriminator.requires_grad_(False)
        shapes = student(images)
        run_optimizer_step(
            10 * F.binary_cross_entropy(shapes, grids) + compute_adversarial_loss(shapes, 1),
            student_optimizers,
        )
        discriminator.requires_grad_(True)
        with torch.no_grad():
            shapes = student(images)
        run_optimizer_step(
            compute_adversarial_loss(shapes, 0) + compute_adversarial_loss(grids, 1),
            [discriminator_optimizer],
        )

    def run_mutual_step(images: Tensor, grids: Tensor, weak: Tensor, strong: Tensor) -> None:
        supervised, shapes = F.binary_cross_entropy(student(images), grids), student(strong)
        with torch.no_grad():
            labels = (teacher(weak) >= 0.3).float()
            score = discriminator(labels).mean()
        run_optimizer_step(
            10 * (supervised + 5 * score * F.mse_loss(shapes, labels)), student_optimizers
        )
        state = student.state_dict()
        teacher.load_state_dict(
            {k: 0.9996 * v + 4e-4 * state[k] for k, v in teacher.state_dict().items()}
        )

    step = run_mutual_step if stage == "mutual" else run_warmup_step
    return measure_repeatedly(lambda: step(*(x.to(DEVICE) for x in next(batches))), inputs.seconds)


@torch.no_grad()
def time_inference(inputs: BenchmarkInputs, batch_size: int) -> Measurement:
    torch.backends.cudnn.benchmark = True
    network = Generator(inputs, 32).to(DEVICE).eval()
    images = torch.rand(batch_size, 1, 3, 224, 224, device=DEVICE)
    return measure_repeatedly(lambda: network(images), inputs.seconds)
