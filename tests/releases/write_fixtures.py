"""Write `archives/RELEASE/` with the code of a release. From this repository's root:

    git worktree add --detach ../release COMMIT
    export PYTHONPATH=../release:../release/integrations:.
    python tests/releases/write_fixtures.py [NAME...]

The tests find the new archives by themselves. If a release changes on purpose how an earlier
release's run continues, record its result with `--update-expected EARLIER_RELEASE/NAME...`.
"""

import argparse
import inspect
import itertools
import json
import shutil
import signal
import subprocess
import tempfile
import zipfile
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from unittest import mock

import torch
import trimesh
from PIL import Image
from torch import nn

import ssp3d
import ssp3d_layers
from tests.releases import replay
from tests.releases.replay import RUN_DIRECTORY
from tests.releases.user_code import CATEGORIES

FIRST_RELEASE = "b09140b"
STAGE_STEPS = 4
# The number of steps, over both stages, after which an unfinished run stops.
WARMUP_STOP, MUTUAL_STOP = 2, STAGE_STEPS + 2
PREPARE_OPTIONS = {"photos": "photos", "views": 2, "image_size": 40, "workers": 1}
COMMON = {
    "warmup_steps": STAGE_STEPS,
    "mutual_steps": STAGE_STEPS,
    "batch_size": 4,
    "seed": 1,
    "optimiser": {"ramp_steps": 0},
    "hardware": {"device": "cpu", "precision": "float32", "checkpoint_seconds": 0},
}
BACKBONE = {"backbone": "test_resnet", "pretrained": False, "image_size": 32}
PAPER_NETWORK = BACKBONE | {"encoder_widths": [4, 4, 8], "decoder_widths": [4, 4, 2]}
FAST_NETWORK = BACKBONE | {"encoder_widths": [4, 4, 8], "decoder_widths": [4, 4, 6]}
VOXEL_WIDTHS = {"voxel_widths": [2, 2, 2, 2]}
PRIOR = VOXEL_WIDTHS | {"prior_dim": 8, "prototypes": 2}


def make_train_call(preset, network, data="prepared", **options):
    return {"options": COMMON | {"settings": preset, "data": data, "network": network} | options}


def make_fit_call(network, **options):
    return {"network": network, "options": COMMON | options}


def override_options(call, **options):
    return call | {"options": call["options"] | options}


def list_runs(release):
    """Return `{name: (call, stop)}`, where `stop` is a step count, "finished" or "model"."""
    is_first = release == FIRST_RELEASE
    prior_options = {"autoencoder_steps": 2}
    # At the paper's momentum, the saved teacher would hardly depend on the second stage.
    momentum = {"momentum": 0.5}
    paper_options = prior_options | {"mutual": momentum}
    paper = make_train_call("paper", PAPER_NETWORK | PRIOR, "manual", **paper_options)
    baseline = make_train_call("paper", PAPER_NETWORK, "manual", method="mean-teacher")
    baseline = override_options(baseline, mutual=momentum)
    if is_first:
        fast = make_train_call("fast", FAST_NETWORK | PRIOR, "manual", **prior_options)
        views = override_options(make_fit_call("views", **prior_options), network=VOXEL_WIDTHS)
        tokens = make_fit_call("tokens", settings="fast", **prior_options)
        # Later releases reject this in a new run, where it has no effect.
        paper = override_options(paper, drawing={"warp": 0.2})
        # c0a0d3e changed the synthetic samples and the discriminator's confidence. Runs without
        # them keep b09140b's own result; the other unfinished ones need `--update-expected`.
        no_synthesis, no_confidence = {"share": 0}, momentum | {"confidence": "none"}
        fast_warmup = override_options(fast, drawing=no_synthesis, method="ssp3d")
        tokens_warmup = override_options(tokens, drawing=no_synthesis)
        paper_warmup = override_options(paper, mutual=no_confidence)
        views = override_options(views, mutual=no_confidence)
    else:
        fast = make_train_call("fast", FAST_NETWORK, "manual")
        views = make_fit_call("refined", settings="paper", **paper_options)
        views = override_options(views, network=VOXEL_WIDTHS)
        tokens = tokens_warmup = make_fit_call("tokens")
        fast_warmup, paper_warmup = override_options(fast, data="prepared"), paper
    start_from = override_options(paper, start_from="initial", mutual_steps=0)
    del start_from["options"]["mutual"]
    runs = {
        "fast-finished": (fast, "finished"),
        "fast-warmup": (fast_warmup, WARMUP_STOP),
        "fast-mutual": (fast, MUTUAL_STOP),
        "paper-finished": (paper, "finished"),
        "paper-warmup": (paper_warmup, WARMUP_STOP),
        "paper-mutual": (paper, MUTUAL_STOP),
        "baseline-finished": (baseline, "finished"),
        "baseline-mutual": (baseline, MUTUAL_STOP),
        "start-from-warmup": (start_from, WARMUP_STOP),
        "wrapped-views-finished": (views, "finished"),
        "wrapped-views-mutual": (views, MUTUAL_STOP),
        "wrapped-tokens-finished": (tokens, "finished"),
        "wrapped-tokens-warmup": (tokens_warmup, WARMUP_STOP),
        "wrapped-tokens-mutual": (tokens, MUTUAL_STOP),
    }
    for prior in "average", "lstm":
        network = PAPER_NETWORK | PRIOR | {"prior": prior}
        runs[f"paper-{prior}-model"] = make_train_call("paper", network, **paper_options), "model"
    if not is_first:
        custom = make_train_call("paper", PAPER_NETWORK | PRIOR, "manual", **prior_options)
        lifting = FAST_NETWORK | PRIOR | {"architecture": "lifting", "prior": "attention"}
        runs |= {
            "method-closure-mutual": (custom | {"method": "closure"}, MUTUAL_STOP),
            "method-cosine-mutual": (custom | {"method": "cosine"}, MUTUAL_STOP),
            "method-cosine-finished": (custom | {"method": "cosine"}, "finished"),
            "fast-distillation-mutual": (fast | {"method": "distillation"}, MUTUAL_STOP),
            "fast-64-model": (make_train_call("fast", FAST_NETWORK, "prepared-64"), "model"),
            "lifting-model": (make_train_call("fast", lifting, **prior_options), "model"),
        }
    return runs


@contextmanager
def interrupt_at_call(owner, function_name, call_number):
    """Send SIGINT, as Ctrl-C does, at that call of `owner.function_name`, counting from 1."""
    original, counter = getattr(owner, function_name), itertools.count(1)

    def call_original(*args, **kwargs):
        if next(counter) == call_number:
            signal.raise_signal(signal.SIGINT)
        return original(*args, **kwargs)

    with mock.patch.object(owner, function_name, call_original), suppress(KeyboardInterrupt):
        yield


def interrupt_after_steps(step_count):
    """Every step saves a checkpoint, and training stops one step after the signal."""
    return interrupt_at_call(torch, "save", step_count - 1)


@contextmanager
def initialize_sparsely(live_channels=4):
    """Initialize large layers to zero outside their first channels, so that the files compress.

    No setting narrows the backbone, the `CameraFinder` or a wrapped network's prior. A channel
    that is zero before a ReLU gets no gradient, so its weights and optimizer moments stay zero.
    """

    @torch.no_grad()
    def zero_channels(weight, bias=None):
        if weight.numel() > {2: 4500, 4: 1000, 5: 2000}[weight.ndim]:
            weight[live_channels:] = weight[:, live_channels:] = 0
            nn.init.kaiming_uniform_(weight[:live_channels, :live_channels])
            if bias is not None:
                bias.zero_()[:live_channels] = 0.1
        return weight

    def patch_layer(layer_type):
        original = layer_type.reset_parameters

        def reset_parameters(layer):
            original(layer)
            zero_channels(layer.weight, layer.bias)

        return mock.patch.object(layer_type, "reset_parameters", reset_parameters)

    def initialize_backbone(*args, original=nn.init.kaiming_normal_, **kwargs):
        return zero_channels(original(*args, **kwargs))

    with (
        patch_layer(nn.Linear),
        patch_layer(nn.Conv2d),
        patch_layer(nn.Conv3d),
        mock.patch.object(nn.init, "kaiming_normal_", initialize_backbone),
    ):
        yield


def start_call(call):
    """Make `call` from initial weights with which every layer affects the predictions.

    After 8 steps with the usual ones, batch norm's lagging statistics flatten the output, and a
    wrapped network's prior still adds almost nothing.
    """

    original = nn.functional.batch_norm
    signature = inspect.signature(original)

    def run_batch_norm(*args, **kwargs):
        return original(**signature.bind(*args, **kwargs).arguments | {"momentum": 0.9})

    torch.manual_seed(0)
    with initialize_sparsely(), mock.patch.object(nn.functional, "batch_norm", run_batch_norm):
        network = replay.build_network(call)
        for weight in network.parameters() if network else ():
            if weight.ndim > 1 and weight.numel() <= 2048:
                nn.init.normal_(weight, std=0.3)
        replay.run_call(call, network)


def snapshot_files(*directories):
    """TensorBoard's files are left out, because their names contain the host name."""
    paths = sorted(path for directory in directories for path in Path(directory).rglob("*"))
    return {p.as_posix(): p.read_bytes() for p in paths if p.is_file() and "tfevents" not in p.name}


def write_archive(archive, files, manifest):
    path = replay.get_archive_path(archive)
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as file:
        for name, content in (files | {replay.MANIFEST_NAME: json.dumps(manifest)}).items():
            file.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_LZMA)
    print(f"Wrote {archive}: {path.stat().st_size // 1024} KiB")


def write_prepared_dataset(archive):
    for category, index in itertools.product(CATEGORIES, range(4)):
        top = trimesh.creation.box([1 + index / 2, 0.4, 2 - index / 4])
        offset = [0.4, 0.7, 0] if category == "chair" else [0, -0.7, 0]
        column = trimesh.creation.box([0.3, 1 + index / 3, 0.8]).apply_translation(offset)
        Path("meshes", category).mkdir(parents=True, exist_ok=True)
        (top + column).export(f"meshes/{category}/{index}.stl")
    Path("photos/chair").mkdir(parents=True)
    for index in range(3):
        image = Image.new("RGBA", (40, 40))
        image.paste((60 * index, 120, 200, 255), (4 + 4 * index, 6, 34, 34 - 6 * index))
        image.save(f"photos/chair/{index}.png")
    ssp3d.prepare("meshes", "prepared", **PREPARE_OPTIONS)
    manifest = {"kind": "dataset", "options": PREPARE_OPTIONS, "root": str(Path.cwd())}
    write_archive(archive, snapshot_files("meshes", "photos", "prepared"), manifest)


def write_manual_dataset(archive):
    """No split file, an unlabelled object in each category, and copies of one grid."""
    for name in "images", "voxels":
        shutil.copytree(Path("prepared", name), Path("manual", name))
    for path in [*Path("manual").rglob("*.json"), *Path("manual").glob("voxels/*/3.binvox")]:
        path.unlink()
    for name in "1", "2":
        shutil.copy("manual/voxels/chair/0.binvox", f"manual/voxels/chair/{name}.binvox")
    write_archive(archive, snapshot_files("manual"), {"kind": "input"})


def write_run(archive, call, stop):
    requires = ["prepared", "manual"]
    manifest = {"kind": stop, "call": call, "requires": requires}
    inputs = []
    if call["options"].get("data") == "prepared-64":
        ssp3d.prepare("meshes", "prepared-64", resolution=64, **PREPARE_OPTIONS)
    if "start_from" in call["options"] or call.get("method") == "distillation":
        initial_run = "fast-finished" if "method" in call else "paper-finished"
        replay.extract_archive(f"{replay.get_release(archive)}/{initial_run}")
        inputs.append(RUN_DIRECTORY.rename("initial") / "model")
    if isinstance(stop, int):
        with interrupt_after_steps(stop):
            start_call(call)
        assert not (RUN_DIRECTORY / "results.json").exists()
        files = snapshot_files(RUN_DIRECTORY, *inputs)
        step_count = call["options"]["warmup_steps"] + call["options"]["mutual_steps"]
        manifest |= {"kind": "unfinished", "remaining_steps": [*range(stop + 1, step_count + 1)]}
        replay.run_call(call)
    else:
        start_call(call)
        files = snapshot_files(RUN_DIRECTORY / "model" if stop == "model" else RUN_DIRECTORY)
    manifest["probabilities"] = replay.predict_probabilities(RUN_DIRECTORY, call).tolist()
    write_archive(archive, files, manifest)


def write_table(archive):
    """Table 2, stopped in the second stage of its third run."""
    shutil.copytree("prepared", "splits", ignore=lambda _, names: set(names) - {"split.json"})
    Path("splits/split.json").rename("splits/Pix3D_10.json")
    command = "table paper --table 2 --data prepared --splits splits --out table --batch-size 4"
    command += " --warmup-steps 1 --mutual-steps 3 --autoencoder-steps 1 --mutual.momentum 0.5"
    command += " --hardware.device cpu --hardware.precision float32 --hardware.checkpoint-seconds 0"
    call = {"command": [*command.split(), "--network.no-pretrained"]}
    for name, value in (PAPER_NETWORK | PRIOR).items():
        if name != "pretrained":
            values = value if isinstance(value, list) else [value]
            call["command"] += [f"--network.{name.replace('_', '-')}", *map(str, values)]
    with interrupt_after_steps(1 + 3 + 2):
        start_call(call)
    files = snapshot_files("table", "splits")
    (stopped,) = (p for p in Path("table").glob("Pix3D*") if not (p / "results.json").exists())
    assert replay.run_call(call) == 0
    manifest = {
        "kind": "table",
        "call": call,
        "requires": ["prepared"],
        "stopped_run": stopped.as_posix(),
        "remaining_steps": [4],
        "runs": sorted(path.parent.name for path in Path("table").glob("*/results.json")),
        "probabilities": replay.predict_probabilities(stopped, call).tolist(),
    }
    write_archive(archive, files, manifest)


def write_predictions(archive, *, stop):
    """With `stop`, interrupt the command at the second of its three previews."""
    replay.extract_archive(f"{replay.get_release(archive)}/fast-finished")
    # c0a0d3e resumes only for the same absolute path. This one is valid in any working directory.
    images = "/proc/self/cwd/photos" if stop else "photos"
    call = {"command": ["predict", "run", images, "--out", "shapes", "--threshold", "0.05"]}
    manifest = {"kind": "predictions", "call": call, "requires": ["fast-finished"]}
    if stop:
        with interrupt_at_call(Image.Image, "save", 2):
            assert replay.run_call(call) == 130
        paths = [*replay.read_files("shapes"), *replay.read_files("photos")]
        mtimes = {path.as_posix(): path.stat().st_mtime_ns for path in paths}
        manifest |= {"kind": "unfinished-predictions", "mtimes": mtimes}
    else:
        assert replay.run_call(call) == 0
    write_archive(archive, snapshot_files("shapes"), manifest)


def write_cad_library(archive):
    replay.extract_archive(f"{replay.get_release(archive)}/fast-finished")
    path = Path(ssp3d.embed_cad(RUN_DIRECTORY, "prepared"))
    manifest = {"kind": "cad", "requires": ["fast-finished"], "fit": replay.fit_cad_model()}
    write_archive(archive, {"run/model/cad.npz": path.read_bytes()}, manifest)


def update_expected(archive, release):
    """Replace an unfinished run's expected probabilities with those that `release` reaches."""
    manifest = replay.extract_archive(archive)
    files = snapshot_files(RUN_DIRECTORY, "initial")
    replay.run_call(manifest["call"])
    probabilities = replay.predict_probabilities(RUN_DIRECTORY, manifest["call"]).tolist()
    write_archive(
        archive, files, manifest | {"probabilities": probabilities, "resumed_by": release}
    )


def write_fixture(release, name):
    archive, runs = f"{release}/{name}", list_runs(release)
    if name == "prepared":
        return write_prepared_dataset(archive)
    replay.extract_archive(f"{release}/prepared")
    if name == "manual":
        return write_manual_dataset(archive)
    replay.extract_archive(f"{release}/manual")
    if name in runs:
        return write_run(archive, *runs[name])
    if name.startswith("predictions"):
        return write_predictions(archive, stop=name.endswith("stopped"))
    return {"table": write_table, "cad": write_cad_library}[name](archive)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--update-expected", action="store_true")
    arguments = parser.parse_args()
    checkout = Path(ssp3d.__file__).resolve().parents[2]
    assert Path(ssp3d_layers.__file__).resolve().parents[1] == checkout, ssp3d_layers.__file__
    command = ["git", "-C", checkout, "rev-parse", "--short=7", "HEAD"]
    release = subprocess.check_output(command, text=True).strip()
    names = ["prepared", "manual", *list_runs(release), "table", "predictions"]
    if release != FIRST_RELEASE:
        names += ["predictions-stopped", "cad"]
    for name in arguments.names if arguments.names or arguments.update_expected else names:
        with tempfile.TemporaryDirectory() as directory, chdir(directory), replay.force_float32():
            if arguments.update_expected:
                update_expected(name, release)
            else:
                write_fixture(release, name)


if __name__ == "__main__":
    main()
