"""`train`: the files and scores of a run, and its behavior on faults."""

import errno
import json
import shutil

import pytest
import torch
from filelock import FileLock
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ssp3d
from ssp3d.data.catalog import open_catalog
from ssp3d.images.segmenter import Segmenter
from tests.training.helpers import SmallNetwork, SupervisedMethod, assert_identical, read_weights


def read_events(run_directory, tag):
    return EventAccumulator(str(run_directory / "tensorboard")).Reload().Scalars(tag)


def test_run_writes_results_preview_and_logs(trained_run_directory, furniture_dataset):
    run = trained_run_directory
    results = json.loads((run / "results.json").read_text())
    assert results["settings"]["warmup_steps"] == 60 and results["objects"] == 8
    assert results["split_hash"] == open_catalog(furniture_dataset).split_hash
    assert 0 < results["warmup_iou"] != results["iou"]
    assert Image.open(run / "preview.png").size == (8 * 128, 3 * 128)
    assert [event.step for event in read_events(run, "loss/reconstruction")] == list(range(1, 65))
    assert [event.step for event in read_events(run, "loss/silhouette")] == [61, 62, 63, 64]


def test_reported_scores_equal_naive_computation(trained_run_directory, furniture_dataset):
    run, catalog = trained_run_directory, open_catalog(furniture_dataset)
    results = json.loads((run / "results.json").read_text())
    items, paths = zip(*[(item, x.path) for item in catalog.test for x in item.images], strict=True)
    categories = [catalog.categories[item.category] for item in items]
    shapes = ssp3d.load(run, device="cpu").predict(list(paths), categories)
    targets = [ssp3d.read_voxels(item.voxels) for item in items]

    def compute_ious(predictions):
        pairs = zip(predictions, targets, strict=True)
        return [((p > 0.3) & t).sum() / ((p > 0.3) | t).sum() for p, t in pairs]

    ious = compute_ious(shapes.numpy())
    assert results["iou"] == pytest.approx(sum(ious) / 16)
    assert results["category_iou"]["chair"] == pytest.approx(sum(ious[:4]) / 4)
    assert ssp3d.evaluate(run, furniture_dataset)["iou"] == pytest.approx(results["iou"], abs=2e-3)
    mean_shapes = [
        sum(ssp3d.read_voxels(x.voxels) for x in catalog.labelled if x.category == item.category)
        / 3
        for item in items
    ]
    assert results["mean_shape_iou"] == pytest.approx(sum(compute_ious(mean_shapes)) / 16)


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_weights_depend_on_unlabelled_images_but_not_on_held_out_data(
    tmp_path, furniture_dataset, make_tiny_settings, preset
):
    changed = shutil.copytree(furniture_dataset, tmp_path / "changed")
    catalog, settings = open_catalog(changed), make_tiny_settings(preset, eval_limit=1)
    for item in catalog.unlabelled:
        (changed / "voxels" / catalog.categories[item.category] / f"{item.name}.binvox").unlink()
    for item in (*catalog.val, *catalog.test):
        shutil.copy(catalog.labelled[0].voxels, item.voxels)
        for image in item.images:
            Image.new("RGB", (20, 20), "red").save(image.path)
    ssp3d.train(settings, furniture_dataset, tmp_path / "a")
    ssp3d.train(settings, changed, tmp_path / "b")
    expected = read_weights(tmp_path / "a")
    assert_identical(read_weights(tmp_path / "b"), expected)

    for item in catalog.unlabelled:
        for image in item.images:
            Image.open(image.path).rotate(90).save(image.path)
    ssp3d.train(settings, changed, tmp_path / "c")
    assert not all(torch.equal(x, expected[k]) for k, x in read_weights(tmp_path / "c").items())


def test_images_without_masks_or_categories_train(
    tmp_path, furniture_dataset, make_tiny_settings, monkeypatch
):
    monkeypatch.setattr(
        Segmenter, "predict_mask", lambda _, photo, box: Image.new("L", photo.size, 255)
    )
    data = shutil.copytree(furniture_dataset, tmp_path / "data")
    (data / "photos").mkdir()
    for index, path in enumerate(sorted(data.glob("images/*/*/*.png"))):
        image = Image.open(path)
        background = Image.effect_noise(image.size, 60).convert("RGBA")
        Image.alpha_composite(background, image).convert("RGB").save(path)
        shutil.copy(path, data / "photos" / f"{index}.png")
    ssp3d.train(make_tiny_settings(), data, tmp_path / "run")
    assert [event.value for event in read_events(tmp_path / "run", "loss/silhouette")] == [0] * 4


def test_train_rejects_out_with_unrelated_files(tmp_path, furniture_dataset, make_tiny_settings):
    (tmp_path / "results.json").write_text("unrelated")
    with pytest.raises(ssp3d.InputError, match=r"results\.json"):
        ssp3d.train(make_tiny_settings(), furniture_dataset, tmp_path)
    assert (tmp_path / "results.json").read_text() == "unrelated"


def test_second_run_in_locked_directory_is_rejected(run_fit, tmp_path):
    with FileLock(tmp_path / "busy" / ".lock"), pytest.raises(ssp3d.InputError, match="busy"):
        run_fit(out="busy")
    assert not (tmp_path / "busy" / "run.json").exists()


class FaultyMethod(SupervisedMethod):
    """Applies `fault` to the loss at one of four steps."""

    def __init__(self, fault=None, faulty_step=None):
        super().__init__(_fault=fault, _faulty_step=faulty_step, momentum=0.5)

    def forward(self, step):
        losses = super().forward(step)
        if step.progress * 4 == self._faulty_step:
            losses["reconstruction"] = self._fault(losses["reconstruction"])
        return losses


@pytest.mark.parametrize("faulty_step", [2, 3])
@pytest.mark.parametrize("cause", ["loss", "weights", "No space"])
def test_fault_keeps_last_valid_checkpoint(run_fit, tmp_path, cause, faulty_step):
    def save_to_full_disk(state, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    def fit_seeded(method, out):
        torch.manual_seed(0)
        run_fit(SmallNetwork(), method=method, out=out, warmup_steps=1, optimiser={"kind": "muon"})

    fault = {
        "loss": lambda loss: loss * torch.nan,
        "weights": lambda loss: (loss * 0).sqrt(),  # only its gradient is not finite
        "No space": lambda loss: patch.setattr(torch, "save", save_to_full_disk) or loss,
    }[cause]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ssp3d.TrainingError, match=cause):
        fit_seeded(FaultyMethod(fault, faulty_step), "a")
    checkpoint, _ = sorted((tmp_path / "a" / "checkpoints").iterdir())
    assert torch.load(checkpoint, weights_only=True)["step"] == faulty_step
    for out in "ab":
        fit_seeded(FaultyMethod(), out)
    assert_identical(read_weights(tmp_path / "a"), read_weights(tmp_path / "b"))


def test_truncated_image_is_rejected_before_anything_is_written(
    tmp_path, furniture_dataset, make_tiny_settings
):
    data = shutil.copytree(furniture_dataset, tmp_path / "data")
    path = open_catalog(data).unlabelled[-1].images[1].path
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ssp3d.InputError, match=rf"{path.parent.name}.01\.png"):
        ssp3d.train(make_tiny_settings(), data, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_evaluate_requires_training_split(tmp_path, trained_run_directory, furniture_dataset):
    data = shutil.copytree(furniture_dataset, tmp_path / "data")
    (data / "split.json").rename(data / "other.json")
    with pytest.raises(ssp3d.InputError, match="--split"):
        ssp3d.evaluate(ssp3d.load(trained_run_directory), data)
    assert ssp3d.evaluate(trained_run_directory, data, split="other.json", limit=3)["objects"] == 3
    assert ssp3d.evaluate(trained_run_directory, data, subset="all")["objects"] == 40


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"train_on_all": "false"}, "train_on_all.*'false'"),
        ({"batch_size": 5, "devices": 2}, "batch_size.*5"),
        ({"split_seed": 1}, "split_seed.*1"),  # the dataset has a split file
    ],
)
def test_train_rejects_invalid_keyword(
    tmp_path, furniture_dataset, make_tiny_settings, changes, pattern
):
    with pytest.raises(ssp3d.InputError, match=pattern):
        ssp3d.train(make_tiny_settings(), furniture_dataset, tmp_path, **changes)
    assert not list(tmp_path.iterdir())


def test_image_size_override_applies_to_adopted_network(
    tmp_path, furniture_dataset, make_tiny_settings
):
    short = {"warmup_steps": 1, "mutual_steps": 0, "eval_limit": 1}
    old, new = tmp_path / "old", tmp_path / "new"
    settings = make_tiny_settings(network={"architecture": "lifting"}, **short)
    ssp3d.train(settings, furniture_dataset, old)
    settings = make_tiny_settings(network={"image_size": 48}, **short)
    ssp3d.train(settings, furniture_dataset, new, start_from=old)
    config = ssp3d.load(new).config
    assert config.network.architecture == "lifting"
    assert config.preprocessing.size == config.preprocessing.framing.size == 48


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_run_moves_between_devices(
    tmp_path, furniture_dataset, make_tiny_settings, interrupt_at_step, preset
):
    """A GPU's checkpoints come after replayed steps, and at most every 20 steps."""

    def train_on(device):
        hardware = {"device": device, "checkpoint_seconds": 0, "workers": 0}
        settings = make_tiny_settings(preset, warmup_steps=46, hardware=hardware)
        ssp3d.train(settings, furniture_dataset, tmp_path)

    for device, step in ("cuda", 21), ("cpu", 23), ("cuda", 41):
        with interrupt_at_step("warm-up", step):
            train_on(device)
    train_on("cuda")
    images = furniture_dataset / "images" / "chair" / "000"
    on_cpu, on_gpu = (ssp3d.load(tmp_path, device=x).predict(images) for x in ("cpu", "cuda"))
    # Rounding may decide whether a small component is connected or dropped.
    assert on_cpu.max() > 0.1 and ((on_cpu - on_gpu).abs() > 0.05).float().mean() < 0.01
