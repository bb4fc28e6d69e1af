"""Saved models: their files, their record of the training data, and invalid input."""

import json
import shutil

import pytest
import timm
import torch

import ssp3d
from ssp3d.cli import main
from ssp3d.data.catalog import open_catalog
from ssp3d.preparation.furniture import write_furniture
from ssp3d.training.checkpoints import load_checkpoint

# The boxed network has no prior, and suits any resolution.
WITH_PRIOR = {"network": {"architecture": "lifting", "prior": "attention"}}


@pytest.fixture(scope="module")
def run(tmp_path_factory, furniture_dataset, make_tiny_settings):
    out = tmp_path_factory.mktemp("short")
    ssp3d.train(make_tiny_settings(mutual_steps=0, **WITH_PRIOR), furniture_dataset, out)
    return out


def test_model_files_have_default_permissions(run):
    modes = {path.stat().st_mode for path in (run / "model").iterdir()}
    assert modes == {(run / "results.json").stat().st_mode}


def test_load_rejects_corrupt_weights(run, tmp_path):
    file = shutil.copytree(run / "model", tmp_path / "model") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-4096] + bytes(4096))
    with pytest.raises(ssp3d.InputError, match="checksum"):
        ssp3d.load(tmp_path)


def test_evaluation_excludes_renamed_training_objects(
    run, tmp_path, furniture_dataset, make_tiny_settings
):
    data = shutil.copytree(furniture_dataset, tmp_path / "data")
    for part in "images", "voxels":
        (data / part / "chair").rename(data / part / "seat")
    chairs, tables = (json.loads((data / "split.json").read_text())[n] for n in (0, 3))
    for name in chairs["train"]:  # new images, so that only the grids match
        shutil.copy(
            data / "images" / "seat" / name / "01.png", data / "images" / "seat" / name / "00.png"
        )
    trained_names = chairs["train"] + chairs["unlabel"]
    split = [{"taxonomy_id": "seat", "test": trained_names + chairs["test"]}, tables]
    (data / "split.json").write_text(json.dumps(split))
    assert ssp3d.evaluate(run, data, split="split.json")["objects"] == 4
    continued_run = tmp_path / "continued_run"
    assert (
        ssp3d.train(make_tiny_settings(mutual_steps=0), data, continued_run, start_from=run)[
            "objects"
        ]
        == 4
    )
    assert ssp3d.evaluate(continued_run, data)["objects"] == 4
    (data / "trained.json").write_text(json.dumps([{"taxonomy_id": "seat", "test": trained_names}]))
    with pytest.raises(ssp3d.InputError, match="trained on all"):
        ssp3d.evaluate(run, data, split="trained.json")


def test_evaluation_includes_new_images_of_training_shape(
    tmp_path, furniture_dataset, make_tiny_settings
):
    data = shutil.copytree(furniture_dataset, tmp_path / "data")
    catalog = open_catalog(data)
    shutil.copy(catalog.labelled[0].voxels, catalog.test[0].voxels)
    ssp3d.train(make_tiny_settings(warmup_steps=1, mutual_steps=0), data, tmp_path / "run")
    assert ssp3d.evaluate(tmp_path / "run", data, split="split.json")["objects"] == 8


def test_copied_network_keeps_preprocessing(
    run, tmp_path, furniture_dataset, make_tiny_fit_settings
):
    model, catalog = ssp3d.load(run), open_catalog(furniture_dataset)
    items = [(item.images[0].path, item.voxels) for item in (*catalog.labelled[:4], *catalog.test)]
    network, settings = (
        model.copy_network(),
        make_tiny_fit_settings("fast", warmup_steps=1, mutual_steps=0, autoencoder_steps=0),
    )
    results = ssp3d.fit(network, items[:2], test=items[2:], out=tmp_path, settings=settings)
    assert ssp3d.load(tmp_path, network).config.preprocessing == model.config.preprocessing
    assert results["objects"] == 8


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("resolution", 32.5, "resolution: got 32.5"),
        ("resolution", 4, "4³"),
        ("categories", "chair", "categories: got 'chair'"),
        ("mirror_axis", 7, "mirror_axis: got 7"),
        ("split", {}, "split.hash"),
        ("preprocessing.mean", [0.5], "mean"),
        ("preprocessing.mask_channel", False, "mask_channel: got False"),
        ("network.image_size", "big", "network.image_size: got 'big'"),
        ("network.colour", 1, "network.colour"),
    ],
)
def test_load_rejects_invalid_config(run, tmp_path, name, value, message):
    file = shutil.copytree(run / "model", tmp_path / "model") / "config.json"
    config = json.loads(file.read_text())
    group, _, key = name.rpartition(".")
    (config[group] if group else config)[key] = value
    file.write_text(json.dumps(config))
    with pytest.raises(ssp3d.InputError, match=rf"config\.json: .*{message}"):
        ssp3d.load(tmp_path)


@pytest.mark.parametrize(
    ("resolution", "message"), [(4, "grids are 4³"), (16, "predicts 32³ grids")]
)
def test_train_rejects_wrong_resolution(
    run, tmp_path, furniture_dataset, make_tiny_settings, resolution, message
):
    data = shutil.copytree(furniture_dataset, tmp_path / "data")
    for path in data.glob("voxels/*/*"):
        ssp3d.write_voxels(path, torch.ones(resolution, resolution, resolution, dtype=torch.bool))
    with pytest.raises(ssp3d.InputError, match=message):
        ssp3d.train(
            make_tiny_settings(**WITH_PRIOR),
            data,
            tmp_path / "run",
            start_from=run if resolution > 4 else None,
        )


def test_train_reports_failed_backbone_download(
    tmp_path, furniture_dataset, make_tiny_settings, monkeypatch
):
    class ProxyError(Exception):
        pass

    def create_model(name, pretrained=False, original=timm.create_model, **options):
        if pretrained:
            raise ProxyError("407")
        return original(name, **options)

    monkeypatch.setattr(timm, "create_model", create_model)
    with pytest.raises(ssp3d.InputError, match=r"407.*proxy"):
        ssp3d.train(make_tiny_settings(network={"pretrained": True}), furniture_dataset, tmp_path)


def test_cli_reports_out_of_memory(monkeypatch, capsys):
    monkeypatch.setattr(
        "ssp3d.training.train.train", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8)
    )
    assert main(["train", "fast", "--data", "anywhere"]) == 1
    assert "lower --batch-size" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command",
    [
        "train fast --data {loop} --out {out}",
        "train demo --out {loop}",
        "evaluate {loop} --data {loop}",
        "predict {run} {loop} --out {out}",
        "prepare {loop} --out {out}",
    ],
)
def test_cli_reports_symlink_loop(run, tmp_path, capsys, command):
    loop = tmp_path / "loop"
    loop.symlink_to(loop)
    assert main([w.format(loop=loop, run=run, out=tmp_path / "out") for w in command.split()]) == 1
    assert str(loop) in capsys.readouterr().err


def test_demo_preserves_existing_furniture_directory(tmp_path, furniture_dataset, capsys):
    user_file = tmp_path / "furniture" / "voxels" / "chair" / "000.binvox"
    user_file.parent.mkdir(parents=True)
    user_file.write_text("user data")
    assert main(["train", "demo", "--out", str(tmp_path)]) == 1
    assert "contains files other" in capsys.readouterr().err
    assert [path for path in (tmp_path / "furniture").rglob("*") if path.is_file()] == [user_file]
    assert user_file.read_text() == "user data"
    write_furniture(furniture_dataset)
    assert len(open_catalog(furniture_dataset).test) == 8


def test_load_rejects_truncated_weights_and_newer_format(run, tmp_path):
    directory = shutil.copytree(run / "model", tmp_path / "copy")
    config_path, weights_path = directory / "config.json", directory / "model.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:999])
    with pytest.raises(ssp3d.InputError, match=r"model\.safetensors"):
        ssp3d.load(directory)
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"format_version": 99}))
    with pytest.raises(ssp3d.InputError, match="version 99"):
        ssp3d.load(directory)


def test_load_checkpoint_does_not_execute_code(tmp_path):
    class FileCreator:
        def __reduce__(self):
            return (tmp_path / "executed").touch, ()

    torch.save({"format_version": 1, "step": FileCreator()}, tmp_path / "a.pt")
    with pytest.raises(ssp3d.InputError, match=r"a\.pt"):
        load_checkpoint(tmp_path / "a.pt")
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("source", ["hf-hub", "local-dir"])
def test_model_loads_without_backbone_source(
    source, make_tiny_settings, furniture_dataset, tmp_path, monkeypatch
):
    if source == "local-dir" and not hasattr(timm.models._hub, "load_model_config_from_path"):
        pytest.skip("this version of timm has no local-dir: names")
    (directory := tmp_path / "secret").mkdir()
    config = {
        "architecture": "resnet10t",
        "model_args": {"stem_width": 8, "act_layer": "gelu"},
        "label_names": ["secret product"],
        "pretrained_cfg": {"mean": [0.1, 0.2, 0.3], "description": "secret"},
    }
    (directory / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(timm.models._hub, "download_from_hf", lambda *a, **_: directory / a[1])
    name = f"local-dir:{directory}" if source == "local-dir" else "hf-hub:oak/secret"
    settings = make_tiny_settings(network={"backbone": name}, warmup_steps=1, mutual_steps=0)
    ssp3d.train(settings, furniture_dataset, tmp_path / "run")
    original = settings.network.build_network(32, 4)
    chair = furniture_dataset / "images/chair/000/00.png"
    expected = ssp3d.load(tmp_path / "run", original).predict(chair)

    shutil.rmtree(directory)
    model = ssp3d.load(tmp_path / "run")
    assert torch.equal(model.predict(chair), expected)
    assert model.copy_network().preprocessing.mean == (0.1, 0.2, 0.3)
    # The preset's backbone has other shapes, so this run adopts the saved one.
    settings = make_tiny_settings(warmup_steps=1, mutual_steps=0)
    ssp3d.train(settings, furniture_dataset, tmp_path / "next", start_from=tmp_path / "run")
    assert ssp3d.load(tmp_path / "next").config.network.backbone == model.config.network.backbone
    for path in tmp_path.glob("*/model/*"):
        assert b"secret" not in path.read_bytes()
