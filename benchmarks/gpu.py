"""All that has to be checked on a GPU, unattended and within a overrides time.

    python benchmarks/gpu.py --out OUT --minutes 25 --furniture DATA --data DIR --split FILE \\
        --paper-code SSP3D --pix2vox Pix2Vox

In turn: the tests, the speed benchmark, `best` on prepared data, and `paper` beside
`supervised-matched`. Each leaves a log in OUT, and one that fails does not stop the others. Runs
are shortened to fit their fraction of the time. The same command again does what is left.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import tyro
from bench import BenchmarkInputs, run_isolated

_ROOT = Path(__file__).resolve().parents[1]
_TRAINING_TIME_FRACTION = 0.6  # of a run's time; the rest is for compiling and scoring
_SAVE_TIMEOUT_SECONDS = 30

Command = Callable[[float], list[object]]  # from the seconds that it may take


def main(
    inputs: Annotated[BenchmarkInputs, tyro.conf.arg(name="")],
    out: Path,
    furniture: Path | None = None,
    minutes: float = 25,
    presets: tuple[str, str] = ("best", "paper"),
    groups: tuple[str, ...] = ("paper", "inference"),
    skip: tuple[str, ...] = (),
) -> bool:
    """Return whether anything failed.

    Args:
        furniture: a dataset that `ssp3d prepare` made, with its photos' masks.
        presets: for `furniture`, and for `data`.
        groups: those of the speed benchmark.
        skip: any of tests, speed, furniture, ssp3d and supervised-matched.
    """
    out = out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    print(run_isolated("timing.describe_hardware"), flush=True)
    speed = [_ROOT / "benchmarks/speed.py", *_format_flags(asdict(inputs)), "--only", *groups]
    jobs: dict[str, tuple[float, Command]] = {
        "tests": (2, lambda _: ["-m", "pytest", "-q", _ROOT / "tests", _ROOT / "ssp3d_layers"]),
        "speed": (3, lambda _: speed),
    }
    if furniture:
        jobs["furniture"] = (
            3,
            partial(_build_training_command, out, presets[0], furniture, None, "furniture", None),
        )
    for method in ("ssp3d", "supervised-matched") if inputs.data else ():
        run = out, presets[1], inputs.data, inputs.split, method, method
        jobs[method] = 2, partial(_build_training_command, *run)
    pending = {
        name: job
        for name, job in jobs.items()
        if name not in skip and not (out / f"{name}.passed").exists()
    }

    deadline, failed = time.monotonic() + 60 * minutes, False
    for index, (name, (weight, command)) in enumerate(pending.items()):
        total_weight = sum(other_weight for other_weight, _ in list(pending.values())[index:])
        passed = _run_job(
            command, (deadline - time.monotonic()) * weight / total_weight, out / f"{name}.log"
        )
        if passed:
            (out / f"{name}.passed").touch()
        print(f"{name}: {'passed' if passed else 'failed or ran out of time'}", flush=True)
        failed |= not passed
    return failed


def _build_training_command(
    out: Path,
    preset: str,
    data: Path,
    split: Path | None,
    name: str,
    method: str | None,
    seconds: float,
) -> list[object]:
    """Runs of one preset have the same steps, which are kept so that they resume."""
    if not (record := out / f"{preset}-steps.json").exists():
        steps = run_isolated(
            "our_code.count_affordable_steps",
            preset,
            data,
            split,
            _TRAINING_TIME_FRACTION * seconds,
        )
        record.write_text(json.dumps(steps))
    options = {"data": data, "split": split, "out": out / name, "method": method}
    options |= json.loads(record.read_text()) | {"eval_limit": 1000}
    return ["-m", "ssp3d", "train", preset, *_format_flags(options)]


def _format_flags(options: dict[str, object]) -> list[str]:
    overrides = {name: value for name, value in options.items() if value is not None}
    return [f"--{name.replace('_', '-')}={value}" for name, value in overrides.items()]


def _run_job(command: Command, seconds: float, log: Path) -> bool:
    deadline = time.monotonic() + seconds
    with log.open("a") as file:
        try:
            arguments = [sys.executable, *map(str, command(seconds))]
        except Exception as error:  # whatever a first step on this hardware raises
            print(repr(error), file=file)
            return False
        with subprocess.Popen(arguments, stdout=file, stderr=subprocess.STDOUT) as process:
            for stop_process, timeout in (
                (process.terminate, None),
                (process.kill, _SAVE_TIMEOUT_SECONDS),
            ):
                try:
                    return process.wait(timeout or max(0, deadline - time.monotonic())) == 0
                except subprocess.TimeoutExpired:
                    stop_process()
    return False


if __name__ == "__main__":
    sys.exit(tyro.cli(main))
