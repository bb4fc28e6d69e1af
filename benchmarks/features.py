"""The features that have no peer, through Python and the command line, on small and large inputs.

Python's time leaves out imports and loading the model. The command line's is the whole command.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from bench import BenchmarkInputs, Measurement, get_peak_bytes, run_isolated

Row = tuple[str, str, str]


def time_start(_inputs: BenchmarkInputs) -> Iterator[Row]:
    for statement in "import torch", "import ssp3d_layers", "from ssp3d import load":
        yield f"`{statement}`", _format_cell(_time_process("-c", statement)), ""
    for arguments in "--help", "train fast --help":
        yield f"`ssp3d {arguments}`", "", _time_command(*arguments.split())


def time_shapes(inputs: BenchmarkInputs) -> Iterator[Row]:
    for count in 301, 6125:
        yield (
            f"`PrototypeBank.fit`, {count:,} shapes",
            _time_python_call("time_bank_fit", inputs, count),
            "",
        )
    for count in 32, 320:
        yield (
            f"Rendering {count} shapes at 64 px",
            _time_python_call("time_rendering", inputs, count),
            "",
        )


def time_evaluate(inputs: BenchmarkInputs) -> Iterator[Row]:
    data = ["--data", inputs.data, *(["--split", inputs.split] if inputs.split else [])]
    for limit in 877, 8770:
        yield (
            f"`evaluate`, {limit:,} objects",
            _time_python_call("time_evaluate", inputs, limit),
            _time_command("evaluate", inputs.model, *data, "--eval-limit", limit),
        )
    yield (
        "`check`, the dataset",
        _time_python_call("time_check", inputs.data, inputs.split),
        _time_command("check", *data),
    )


def time_predict(inputs: BenchmarkInputs) -> Iterator[Row]:
    for count, width, height in (1, 1024, 768), (1000, 1024, 768), (100, 4032, 3024):
        with tempfile.TemporaryDirectory() as directory:
            photos, out = Path(directory, "photos"), Path(directory, "shapes")
            category = run_isolated(
                "feature_calls.write_photos", inputs, photos, count, (width, height)
            )
            options = ["--category", category] if category else []
            yield (
                f"`predict`, {count:,} × {width}×{height} JPEG",
                _time_python_call("time_predict", inputs, photos, category),
                _time_command("predict", inputs.model, photos, "--out", out, *options),
            )


def time_photos(inputs: BenchmarkInputs) -> Iterator[Row]:
    """From real photos without masks to colored GLB files, finding each object included."""
    cad = ["--cad", inputs.cad]
    for work, count, is_one_object, options in (
        ("A photo to a GLB", 1, False, []),
        ("100 photos to a GLB each", 100, False, []),
        ("Five photos to one fitted GLB", 5, True, cad),
        ("50 photos to one fitted GLB", 50, True, cad),
    ):
        with tempfile.TemporaryDirectory() as directory:
            inputs, out = Path(directory, "photos", "object"), Path(directory, "shapes")
            run_isolated("feature_calls.copy_photos", inputs.photos, inputs, count)
            arguments = [
                inputs.parent,
                "--out",
                out,
                "--no-preview",
                *["--by-directory"] * is_one_object,
            ]
            yield (
                work,
                _time_python_call("time_reconstruct", inputs, inputs, is_one_object),
                _time_command("predict", inputs.photo_model, *arguments, *options),
            )


def time_scale(inputs: BenchmarkInputs) -> Iterator[Row]:
    """Tenfold jobs. The photos have masks, since finding one takes as long however many follow."""
    for copies in 1, 10:
        with tempfile.TemporaryDirectory() as directory:
            meshes, photos, data, out = (
                Path(directory, name) for name in ("m", "p", "data", "out")
            )
            for copy in range(copies):
                links = inputs.meshes, meshes, 1, str(copy)
                models = copies * run_isolated("feature_calls.link_meshes", *links)
            count = 1000 * copies
            run_isolated("feature_calls.copy_photos", inputs.cad / "photos", photos, count, True)
            command = "prepare", meshes, "--out", data, "--views", 1
            yield f"`prepare`, {models:,} meshes, 1 view", "", _time_command(*command)
            yield f"Adding {count:,} masked photos", "", _time_command(*command, "--photos", photos)
            predict = "predict", inputs.photo_model, "--no-preview", "--out"
            yield f"Those to {count:,} GLB files", "", _time_command(*predict, out / "all", photos)
            fit = out / "fit", min(photos.glob("0.*"), key=lambda file: file.stem), "--cad", data
            yield f"One of them fitted from {models:,} models", "", _time_command(*predict, *fit)


def time_prepare(inputs: BenchmarkInputs) -> Iterator[Row]:
    for stride in 10, 1:
        with tempfile.TemporaryDirectory() as directory:
            meshes, first, second = (
                Path(directory, name) for name in ("meshes", "first", "second")
            )
            count = run_isolated("feature_calls.link_meshes", inputs.meshes, meshes, stride)
            yield (
                f"`prepare`, {count:,} meshes, 8 views",
                _time_python_call("time_prepare", meshes, first),
                _time_command("prepare", meshes, "--out", second, "--views", 8),
            )
            yield (
                "`check`, its result",
                _time_python_call("time_check", first),
                _time_command("check", "--data", first),
            )


def _time_python_call(function: str, *arguments: object) -> str:
    return _format_cell(run_isolated(f"feature_calls.{function}", *arguments))


def _time_command(*arguments: object) -> str:
    return _format_cell(_time_process("-m", "ssp3d", *arguments))


def _time_process(*arguments: object) -> Measurement:
    command, start = [sys.executable, *map(str, arguments)], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    code = os.waitstatus_to_exitcode(status)
    has_listed_problems = code == 1 and "check" in arguments  # real meshes have some
    if code and not has_listed_problems:
        raise subprocess.CalledProcessError(code, command)
    return Measurement(time.perf_counter() - start, get_peak_bytes(usage))


def _format_cell(measured: Measurement) -> str:
    seconds, size = measured
    return f"{seconds:.{2 if seconds < 1 else 1}f} s, {size / 1e9:.2f} GB"
