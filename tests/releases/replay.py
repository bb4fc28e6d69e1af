"""Archives of what a release wrote, and the code that repeats the calls recorded in them.

`archives/RELEASE/NAME.zip` holds the files and a `manifest.json` with the call and the values that
the release computed. Every path in a call is relative to the working directory.
"""

import json
import os
import zipfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

import ssp3d
from ssp3d.cli import main as run_command
from tests.releases import user_code

ARCHIVE_DIRECTORY = Path(__file__).parent / "archives"
MANIFEST_NAME = "manifest.json"
RUN_DIRECTORY = Path("run")


def get_archive_path(archive):
    return ARCHIVE_DIRECTORY / f"{archive}.zip"


def read_manifest(archive):
    with zipfile.ZipFile(get_archive_path(archive)) as file:
        return json.loads(file.read(MANIFEST_NAME))


def list_archives(*kinds):
    """Return `RELEASE/NAME` for each archive whose manifest has one of these `kinds`."""
    paths = sorted(ARCHIVE_DIRECTORY.glob("*/*.zip"))
    archives = [f"{path.parent.name}/{path.stem}" for path in paths]
    return [archive for archive in archives if read_manifest(archive)["kind"] in kinds]


def find_archives(name):
    """Return `RELEASE/NAME` for each release that has an archive called `name`."""
    paths = sorted(ARCHIVE_DIRECTORY.glob(f"*/{name}.zip"))
    assert paths, f"no archive is called {name}"
    return [f"{path.parent.name}/{name}" for path in paths]


def extract_archive(archive):
    """Extract `archive` and its inputs into the working directory, and return its manifest."""
    manifest = read_manifest(archive)
    for name in manifest.get("requires", ()):
        extract_archive(f"{get_release(archive)}/{name}")
    with zipfile.ZipFile(get_archive_path(archive)) as file:
        file.extractall(members=set(file.namelist()) - {MANIFEST_NAME})
    if "root" in manifest and (path := Path("prepared/sources.json")).exists():
        # It has the sources' absolute paths. Make the dataset one that was prepared right here.
        root = json.dumps(str(Path.cwd()))[1:-1]
        path.write_text(path.read_text("utf-8").replace(manifest["root"], root), "utf-8")
    for path, mtime_ns in manifest.get("mtimes", {}).items():
        os.utime(path, ns=(mtime_ns, mtime_ns))
    return manifest


@contextmanager
def force_float32():
    """Hide the CPU's bfloat16 instructions, which `load` and Muon use whatever the settings say."""
    with (
        mock.patch.object(torch.cpu, "get_capabilities", dict, create=True),
        mock.patch.object(torch.cpu, "_is_avx512_bf16_supported", bool, create=True),
    ):
        yield


def build_network(call):
    """Return the user's network of a `fit` call, or None for any other call."""
    return user_code.build_network(call["network"]) if "network" in call else None


def get_release(archive):
    return archive.partition("/")[0]


def run_call(call, network=None, **overrides):
    """Make the recorded `call`, and return its results or a command's exit status."""
    if "command" in call:
        return run_command(call["command"])
    options = call["options"] | {"out": RUN_DIRECTORY}
    if "method" in call:
        options["method"] = user_code.build_method(call["method"])
    options |= overrides
    if "network" not in call:
        return ssp3d.train(**options)
    in_memory = call["network"] == "tokens"
    datasets = user_code.build_tensor_datasets() if in_memory else user_code.list_file_datasets()
    network = network or build_network(call)
    return ssp3d.fit(network, **datasets, categories=user_code.CATEGORIES, **options)


def predict_probabilities(run_directory, call):
    """Return about 500 evenly spaced voxel probabilities for an image of each category."""
    images = [f"prepared/images/{category}/0/00.png" for category in user_code.CATEGORIES]
    model = ssp3d.load(run_directory, build_network(call), device="cpu")
    probabilities = model.predict(images, user_code.CATEGORIES).flatten()
    return probabilities[:: len(probabilities) // 500 | 1]


def compute_prediction_errors(manifest, run_directory=RUN_DIRECTORY):
    """Return the absolute differences between a run's probabilities and the manifest's."""
    actual = predict_probabilities(run_directory, manifest["call"])
    return (actual - torch.tensor(manifest["probabilities"])).abs()


def read_files(directory):
    """Return the content and modification time of each file that is neither hidden nor a lock."""
    paths = (path for path in Path(directory).rglob("[!.]*") if path.is_file())
    return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in paths if p.suffix != ".lock"}


def fit_cad_model():
    """Return the name, IoU and face count of the embedded CAD model that fits a known grid."""
    shape = ssp3d.load(RUN_DIRECTORY, device="cpu").reconstruct("prepared/images/table/2/00.png")
    # A model that has trained for 8 steps predicts no shape, so the true grid takes its place.
    grid = torch.from_numpy(ssp3d.read_voxels("prepared/voxels/table/2.binvox"))
    shape.probabilities.copy_(grid)
    fitted = shape.fit_cad(ssp3d.load_cad(RUN_DIRECTORY))
    return {"name": fitted.cad.name, "iou": fitted.cad.iou, "face_count": len(fitted.mesh().faces)}
