"""Small networks, datasets and methods for `fit`, and readers of a run's files."""

import csv

import torch
from safetensors.torch import load_file
from torch import nn

import ssp3d
from ssp3d_layers import CameraHead

SAVE_EVERY_STEP = {"hardware": {"checkpoint_seconds": 0}}


def make_image(brightness=1.0, bar_end=5):
    """An RGBA image of an L, which is neither a rectangle nor its own mirror image."""
    image = torch.zeros(4, 16, 16)
    image[:3], image[3, 2:14, 2:bar_end], image[3, 10:14, 2:14] = brightness, 1, 1
    return image


def make_chair():
    """A grid that is symmetric along x, except for one voxel."""
    grid = torch.zeros(8, 8, 8, dtype=torch.bool)
    grid[:, 3] = grid[:, 3:, 0] = grid[0, 0, 0] = True
    return grid


IMAGE = make_image(0.5)
LABELLED = [(IMAGE, make_chair(), n % 2) for n in range(4)]
SINGLE_VIEW = [(make_image(n / 8), n % 2) for n in range(8)]
MULTI_VIEW = [([make_image(n / 8, bar_end) for bar_end in (4, 6, 8)], n % 2) for n in range(8)]


class SmallNetwork(nn.Module):
    """Images `(B, 3, 16, 16)` to logits `(B, 8, 8, 8)`. `layers` follow the convolution."""

    preprocessing = ssp3d.Preprocessing(16, ssp3d.Framing(16, "object"))

    def __init__(self, *layers):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(3, 4, 8, 8), *layers, nn.Flatten())
        self.decoder = nn.Linear(16, 512)

    def forward(self, images, categories):
        return self.decoder(self.encoder(images)).view(-1, 8, 8, 8)


class CameraNetwork(SmallNetwork):
    def __init__(self):
        super().__init__()
        self.head = CameraHead(16)

    def forward(self, images, categories):
        cameras = self.head(self.encoder(images))
        return ssp3d.ModelOutput(super().forward(images, categories), *cameras)


def make_wrapped_network():
    network = SmallNetwork()
    decoder = nn.Sequential(network.decoder, nn.Unflatten(1, (8, 8, 8)))
    return ssp3d.wrap_pix2vox(network.encoder, decoder, image_size=16, embed_dim=8)


class SupervisedMethod(ssp3d.Method):
    """Trains on labels, and has the given attributes."""

    def __init__(self, **attributes):
        super().__init__()
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, step):
        return step.supervise(step.pairs()).losses


class RecordingMethod(SupervisedMethod):
    """Appends `observe(step)` to `records` at each step."""

    def __init__(self, observe, **attributes):
        super().__init__(observe=observe, records=[], **attributes)

    def forward(self, step):
        self.records.append(self.observe(step))
        return super().forward(step)


def read_weights(run_directory):
    return load_file(run_directory / "model" / "model.safetensors")


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def read_metrics(directory):
    """Return each column's values from the one CSV log under `directory`."""
    (path,) = directory.rglob("metrics.csv")
    rows = list(csv.DictReader(path.read_text().splitlines()))
    return {name: [float(row[name]) for row in rows if row[name]] for name in rows[0]}
