"""The `ssp3d` command, as a user calls it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import trimesh

import ssp3d
from ssp3d.cli import main

ROOT = Path(__file__).parents[1]


def list_flags(command, group, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    return set(re.findall(rf"--{group}\.([a-z-]+)", capsys.readouterr().out))


def test_help_needs_no_torch():
    code = "import sys, ssp3d.cli; print('torch' in sys.modules, 'numpy' in sys.modules)"
    directory = ROOT / "integrations"
    assert (
        subprocess.check_output([sys.executable, "-c", code], cwd=directory).split()
        == [b"False"] * 2
    )


@pytest.mark.parametrize(
    "command", ["", "train", "train fast", "table paper", "evaluate", "predict", "prepare", "check"]
)
def test_help_prints_usage(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert "usage" in capsys.readouterr().out


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("train fast", {"silhouette-weight"}),
        ("train fast --method fixmatch", {"threshold"}),
        ("train fast --method ssp3d", {"weight", "threshold", "loss"}),
        ("train paper", {"weight", "threshold", "loss", "confidence", "momentum"}),
        ("table paper --method mixmatch", {"weight"}),
    ],
)
def test_help_shows_settings_of_selected_method(command, expected, capsys):
    shared = {"learning-rates", "labelled-share", "unlabelled-share"}
    assert list_flags(command, "mutual", capsys) == shared | expected


def test_help_shows_settings_of_selected_architecture(capsys):
    boxed = list_flags("train fast", "network", capsys)
    command = "train fast --network.architecture lifting --network.prior lstm"
    prior = {"prior", "prior-dim", "prototypes", "prototype-resolution", "voxel-widths"}
    assert list_flags(command, "network", capsys) - boxed == prior


def test_flag_counts_as_override_even_at_preset_value(
    tmp_path, furniture_dataset, interrupt_at_step
):
    flags = ["--seed=0", "--network.no-pretrained", "--batch-size", "16", "--hardware.device=cpu"]
    with interrupt_at_step("warm-up", 0):
        main(["train", "demo", "--data", str(furniture_dataset), "--out", str(tmp_path), *flags])
    overrides = json.loads((tmp_path / "run.json").read_text())["overrides"]
    assert overrides == {"demo": ["batch_size", "hardware.device", "network.pretrained", "seed"]}


def test_run_directory_as_source_repeats_run(
    tmp_path, furniture_dataset, make_tiny_settings, capsys
):
    first, second = tmp_path / "first", tmp_path / "second"
    ssp3d.train(make_tiny_settings("paper", method="fixmatch", seed=2), furniture_dataset, first)
    command = ["train", str(first), "--data", str(furniture_dataset), "--hardware.device", "cpu"]
    assert main(command) == 1 and "--out" in capsys.readouterr().err
    flags = ["--loggers", "csv", "--hardware.compile", "False"]
    assert main([*command, "--out", str(second), *flags]) == 0
    weights = "model/model.safetensors"
    assert (first / weights).read_bytes() == (second / weights).read_bytes()
    settings = json.loads((second / "results.json").read_text())["settings"]
    assert (settings["seed"], settings["hardware"]["compile"]) == (2, False)
    assert list(second.glob("csv/*/metrics.csv"))


def test_version_matches_changelog(capsys):
    assert main(["--version"]) == 0
    newest = re.search(r"^## (\d\S+)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)
    assert capsys.readouterr().out == f"ssp3d {newest[1]}\n"


def test_prepare_check_train_and_evaluate(tmp_path, capsys):
    meshes, data, run = (str(tmp_path / name) for name in ("my meshes", "data", "run"))
    Path(meshes).mkdir()
    for index in range(10):
        trimesh.creation.box([1, 1 + index / 4, 2]).export(f"{meshes}/{index}.stl")
    small = ["--views", "2", "--resolution", "16", "--image-size", "40", "--workers", "1"]
    assert main(["prepare", meshes, "--out", data, *small]) == 0
    assert main(["check", "--data", data]) == 0
    short = ["--warmup-steps", "2", "--mutual-steps", "1", "--network.image-size", "32"]
    assert main(["train", "demo", "--data", data, "--out", run, *short]) == 0
    assert "Mean shape" in capsys.readouterr().out
    assert main(["evaluate", run, "--data", data, "--json"]) == 0
    stored = json.loads(Path(run, "results.json").read_text())
    assert json.loads(capsys.readouterr().out)["iou"] == pytest.approx(stored["iou"])
    assert stored["settings"]["network"]["image_size"] == 32

    Path(data, "voxels", "object", "3.binvox").write_text("")
    assert main(["check", "--data", data]) == 1
    assert "3.binvox" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train fast", "--data"),
        ("train fast --data nowhere", "nowhere"),
        ("train fast --data nowhere --batch-size 0", "batch_size: got 0"),
        ("train fast --data nowhere --iou-weight nan", "iou_weight: got nan"),
        ("train fast --data nowhere --method none", "'none'"),
        ("train fast --data nowhere --mutual.weight=5", "mutual.weight: got 5"),
        ("train fast --data nowhere --network.prior lstm", "network.prior: got 'lstm'"),
        ("train fast --data nowhere --mutual.silhouette-weight=0", "silhouette_weight: got 0"),
        ("train quick", "'quick'"),
        ("predict nowhere a.png --out shapes", "nowhere"),
        ("predict nowhere a.png --out shapes --device cuda", "cuda"),
        ("evaluate nowhere --data nowhere --device cuda", "cuda"),
    ],
)
def test_invalid_command_prints_error_and_writes_nothing(
    command, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(SystemExit, match=r"[12]"):
        sys.exit(main(command.split()))
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
