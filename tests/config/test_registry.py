"""A new architecture or method is one file and one registry entry."""

import json
import sys

import pytest
import torch

import ssp3d
from ssp3d.cli import main
from ssp3d.config.registry import ARCHITECTURES, METHODS

ARCHITECTURE_SOURCE = '''
from dataclasses import dataclass

from torch import nn

import ssp3d
from ssp3d.config.registry import NetworkSettings


@dataclass(frozen=True)
class PerceptronSettings(NetworkSettings):
    """A multilayer perceptron."""

    hidden_width: int = 4
    """Bottleneck features."""

    def build_network(self, resolution, category_count=1, *, download_weights=False):
        return Perceptron(self.hidden_width, resolution)


class Perceptron(ssp3d.Model):
    preprocessing = ssp3d.Preprocessing(16, ssp3d.Framing(16, "object"))

    def __init__(self, width, resolution):
        super().__init__()
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16**2, width), nn.Tanh())
        self.decoder, self.shape = nn.Linear(width, resolution**3), [resolution] * 3

    def forward(self, images, categories):
        return self.decoder(self.encoder(images)).unflatten(1, self.shape)
'''
METHOD_SOURCE = '''
from dataclasses import dataclass
from typing import Literal

import ssp3d
from ssp3d.config.registry import MethodSettings


@dataclass(frozen=True)
class SparsitySettings(MethodSettings):
    """The second stage, with a sparsity penalty."""

    sparsity_weight: float = 1.0
    """Scales occupancy."""
    loss: Literal["mean", "amax"] = "mean"  # ssp3d's method has this name too, with other choices

    def build_method(self, context):
        return Sparsity(self.sparsity_weight, self.loss)


class Sparsity(ssp3d.Method):
    def __init__(self, weight, loss):
        super().__init__()
        self.weight, self.loss = weight, loss

    def forward(self, step):
        losses, _, output = step.supervise(step.pairs(), step.strong())
        penalty = getattr(output.logits.sigmoid(), self.loss)()
        return losses | {"sparsity": self.weight * penalty}
'''
SELECTION = ["train", "paper", "--network.architecture", "perceptron", "--method", "sparsity"]


@pytest.fixture(autouse=True)
def registered_extensions(tmp_path, monkeypatch):
    (tmp_path / "perceptron.py").write_text(ARCHITECTURE_SOURCE)
    (tmp_path / "sparsity.py").write_text(METHOD_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(ARCHITECTURES, "perceptron", "perceptron:PerceptronSettings")
    monkeypatch.setitem(METHODS, "sparsity", "sparsity:SparsitySettings")
    yield
    for name in "perceptron", "sparsity":
        sys.modules.pop(name, None)


def test_help_shows_settings_of_registered_extensions(capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*SELECTION, "--help"])
    output = capsys.readouterr().out
    assert "--network.hidden-width" in output and "Bottleneck features." in output
    assert "--mutual.sparsity-weight" in output and "Scales occupancy." in output
    assert "--network.backbone" not in output and "--mutual.momentum" not in output


def test_registered_extensions_train_resume_and_load(
    tmp_path, furniture_dataset, interrupt_at_step, capsys
):
    flags = (
        "--network.hidden-width 6 --mutual.loss amax --warmup-steps 2 --mutual-steps 2 "
        "--batch-size 4 --loggers csv --hardware.device cpu --hardware.checkpoint-seconds 0"
    )

    def run_command(name, weight="3"):
        paths = "--data", str(furniture_dataset), "--out", str(tmp_path / name)
        return main([*SELECTION, *flags.split(), *paths, "--mutual.sparsity-weight", weight])

    assert run_command("uninterrupted") == 0
    with interrupt_at_step("mutual", 1):
        run_command("resumed")
    assert run_command("resumed", weight="2") == 1
    assert "mutual.sparsity_weight" in capsys.readouterr().err
    assert run_command("resumed") == 0

    mutual = json.loads((tmp_path / "resumed/results.json").read_text())["settings"]["mutual"]
    assert (mutual["sparsity_weight"], mutual["loss"]) == (3, "amax")
    assert "loss/sparsity" in next(tmp_path.glob("uninterrupted/csv/*/metrics.csv")).read_text()
    first, second = (ssp3d.load(tmp_path / x, device="cpu") for x in ("uninterrupted", "resumed"))
    assert second.copy_network().encoder[1].out_features == 6
    images = furniture_dataset / "images" / "chair" / "000"
    assert torch.equal(first.predict(images), second.predict(images))
