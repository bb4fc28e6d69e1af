"""The networks, methods and datasets that a user passed to the archived calls.

The archives hold weights and fingerprints of these, so add new ones and leave these as they are.
"""

from pathlib import Path

import torch
from torch import nn

import ssp3d
import ssp3d_layers

CATEGORIES = ["chair", "table"]


class MultiViewEncoder(nn.Module):
    """Images `(B, V, 3, 32, 32)` to feature maps `(B, V, 4, 4, 4)`."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.ELU())

    def forward(self, views):
        return torch.stack([self.layers(view) for view in views.permute(1, 0, 2, 3, 4)], dim=1)


class MultiViewDecoder(nn.Module):
    """Feature maps to raw features `(B, V, 2, 32, 32, 32)` and probabilities, as in Pix2Vox."""

    def __init__(self):
        super().__init__()
        self.upsample = nn.Sequential(
            nn.ConvTranspose3d(8, 4, 4, 4), nn.ELU(), nn.ConvTranspose3d(4, 2, 4, 4), nn.ELU()
        )
        self.occupancy = nn.Sequential(nn.Conv3d(2, 1, 1), nn.Sigmoid())

    def forward(self, features):
        raw = self.upsample(features.reshape(-1, 8, 2, 2, 2))
        return raw[:, None], self.occupancy(raw)


class Merger(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Conv3d(2, 1, 1)

    def forward(self, raw, probabilities):
        return (self.score(raw[:, 0]).softmax(1) * probabilities).sum(1)


class Refiner(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv3d(1, 1, 1)

    def forward(self, probabilities):
        return (probabilities + self.convolution(probabilities[:, None])[:, 0].sigmoid()) / 2


class TokenEncoder(nn.Module):
    """Images `(B, 3, 32, 32)` to tokens `(B, 16, 4)`."""

    def __init__(self):
        super().__init__()
        self.patches, self.norm = nn.Conv2d(3, 4, 8, 8), nn.LayerNorm(4)

    def forward(self, images):
        return self.norm(self.patches(images).flatten(2).transpose(1, 2))


def build_network(name):
    """Return the wrapped network called `name`, with random weights."""
    options = {"image_size": 32, "embed_dim": 8}
    if name == "tokens":
        layers = nn.Flatten(), nn.Unflatten(1, (8, 2, 2, 2)), nn.ConvTranspose3d(8, 1, 4, 4)
        return ssp3d.wrap_pix2vox(TokenEncoder(), nn.Sequential(*layers), **options)
    options |= {"views": {}, "refined": {"merger": Merger(), "refiner": Refiner(), "bgr": True}}[
        name
    ]
    return ssp3d.wrap_pix2vox(MultiViewEncoder(), MultiViewDecoder(), **options)


def build_distillation():
    """Return a method that holds the trained network in `initial/`, and the library's layers."""

    class Distillation(ssp3d.Method):
        def __init__(self):
            super().__init__()
            self.expert = ssp3d.load("initial", device="cpu").copy_network()
            self.loss = ssp3d_layers.ConfidenceWeightedBrierLoss()
            self.iou_losses = [ssp3d_layers.SoftIoULoss()]
            self.projection = ssp3d_layers.VoxelProjection()
            self.silhouette_loss = ssp3d_layers.SilhouetteLoss()
            self.deformation = ssp3d_layers.RandomDeformation()
            self.metric = ssp3d_layers.VoxelIoU()
            self.eval().requires_grad_(False)

        def forward(self, step):
            targets, strong = step.predict(self.expert, step.weak()), step.strong()
            losses, _, output = step.supervise(step.pairs(), strong)
            error = self.loss(output.logits.sigmoid(), strong.mirror(targets))
            return losses | {"distillation": error}

    return Distillation()


def build_method(name, weight=2.0):
    """Return that method. `ConfidentVoxels` has buffers, a parameter and a callable `momentum`."""
    if name == "distillation":
        return build_distillation()

    class ConfidentVoxels(ssp3d.Method):  # local, because b09140b has no `ssp3d.Method`
        rate = 0.5

        def __init__(self, momentum):
            super().__init__()
            self.momentum, self.weight, self.bounds = momentum, weight, (0.05, 0.95)
            self.temperature = nn.Parameter(torch.tensor(1.0))
            self.register_buffer("mean_confidence", torch.tensor(0.0))
            self.register_buffer("constant_scale", torch.tensor(1.5))

        def forward(self, step):
            targets, strong = step.predict(step.teacher, step.weak()), step.strong()
            targets = strong.mirror(targets).clamp(*self.bounds)
            self.mean_confidence.lerp_(torch.maximum(targets, 1 - targets).mean(), self.rate)
            losses, _, output = step.supervise(step.pairs(), strong)
            error = ((output.logits / self.temperature).sigmoid() - targets).square().mean()
            scale = self.weight * self.constant_scale * self.mean_confidence
            return losses | {"consistency": scale * error}

    def make_linear_schedule(initial, increment):
        return lambda step: initial + increment * step

    if name == "closure":
        return ConfidentVoxels(make_linear_schedule(0.5, 0.05))
    return ConfidentVoxels(ssp3d_layers.cosine_momentum(0.5, 8))


def list_file_datasets():
    """Return `fit`'s datasets at 32³, as paths into `prepared/` in the working directory."""
    items = [
        (directory / "00.png", Path("prepared/voxels", category, f"{directory.name}.binvox"), index)
        for index, category in enumerate(CATEGORIES)
        for directory in sorted(Path("prepared/images", category).iterdir())
    ]
    unlabelled = [(image.with_name("01.png"), index) for image, _, index in items]
    return {"labelled": items[::2], "unlabelled": unlabelled, "test": items[1::4]}


def build_tensor_datasets():
    """Return `fit`'s datasets at 8³, as uint8 RGBA tensors and grids of boxes."""
    distance = (torch.arange(8) - 3.5).abs()
    items = []
    for index in range(12):
        front = (distance[:, None] < 1 + index % 4) & (distance < 1 + index // 4)
        front[4, 4] = False  # a solid rectangle does not count as a mask
        mask = front.repeat_interleave(4, 0).repeat_interleave(4, 1)
        color = torch.tensor([20 * index, 90, 250 - 20 * index, 255], dtype=torch.uint8)
        items.append((mask * color[:, None, None], front.expand(8, 8, 8), index % 2))
    unlabelled = [(image, category) for image, _, category in items[6:10]]
    return {"labelled": items[:6], "unlabelled": unlabelled, "test": items[10:]}
