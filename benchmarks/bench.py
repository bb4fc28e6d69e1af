"""The benchmarks' inputs, and running each in a process of its own.

It imports nothing heavy: a child's peak memory starts from its parent's.
"""

import importlib
import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple


@dataclass(frozen=True)
class BenchmarkInputs:
    """The inputs. A benchmark that lacks one of its inputs is skipped."""

    data: Path | None = None
    """A dataset of 32³ shapes in 3D-R2N2's layout."""
    split: Path | None = None
    paper_code: Path | None = None
    """A checkout of ChenHsing/SSP3D."""
    pix2vox: Path | None = None
    """A checkout of hzxie/Pix2Vox, for its loader."""
    meshes: Path | None = None
    """A directory of real meshes."""
    model: Path | None = None
    """A finished run on this dataset."""
    photos: Path | None = None
    """A directory of real photos."""
    photo_model: Path | None = None
    """A finished run on prepared data, for those photos."""
    cad: Path | None = None
    """That prepared data."""
    seconds: float = 3.0
    """The minimum time that a repeated measurement takes."""


class Measurement(NamedTuple):
    seconds: float
    peak_bytes: int  # of the process on a CPU; that torch holds on a GPU


def get_peak_bytes(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def run_isolated(function: str, *arguments: object) -> Any:
    """Call `module.function` in a new process, free of others' memory and allocator settings."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call_function, function, *arguments).result()


def _call_function(function: str, *arguments: object) -> Any:
    module, name = function.split(".")
    multiprocessing.set_start_method(None, force=True)  # a loader's workers start as in a script
    return getattr(importlib.import_module(module), name)(*arguments)
