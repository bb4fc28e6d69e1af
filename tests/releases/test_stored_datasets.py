"""Datasets that each release's `prepare` wrote."""

import json
from pathlib import Path

import pytest

import ssp3d
from tests.releases.replay import list_archives, read_files, run_command

pytestmark = pytest.mark.parametrize("archive", list_archives("dataset"))


def test_dataset_passes_check(archive, extract_archive):
    extract_archive(archive)
    assert run_command(["check", "--data", "prepared"]) == 0


def test_dataset_trains(archive, extract_archive, read_logged_steps):
    extract_archive(archive)
    split = json.loads(Path("prepared/split.json").read_text("utf-8"))
    network = {"backbone": "test_resnet", "pretrained": False, "image_size": 32}
    network |= {"encoder_widths": (4, 4, 8), "decoder_widths": (4, 4, 6)}
    options = {"warmup_steps": 1, "mutual_steps": 1, "batch_size": 2, "hardware": {"device": "cpu"}}
    results = ssp3d.train("fast", "prepared", "run", network=network, **options)
    assert results["objects"] == sum(len(category["test"]) for category in split) > 0
    assert read_logged_steps() == [1, 2]


def test_prepare_reuses_every_object_and_photo(archive, extract_archive):
    def read_samples():
        return [read_files(f"prepared/{name}") for name in ("images", "voxels", "photos")]

    options = extract_archive(archive)["options"]
    samples, surfaces = read_samples(), read_files("prepared/surfaces")
    split = json.loads(Path("prepared/split.json").read_text("utf-8"))
    ssp3d.prepare("meshes", "prepared", **options)
    assert all(samples) and read_samples() == samples
    assert surfaces.items() <= read_files("prepared/surfaces").items()
    assert json.loads(Path("prepared/split.json").read_text("utf-8")) == split
