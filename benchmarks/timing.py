"""Measuring one piece of work."""

import math
import resource
import statistics
import time
from collections.abc import Callable

import torch
from bench import Measurement, get_peak_bytes

from ssp3d.runtime.device import has_native_bfloat16

Workload = Callable[[], object]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_MIN_TIMINGS = 3


def measure_repeatedly(work: Workload, seconds: float, warmup_calls: int = 1) -> Measurement:
    """The median time of a call, over at least three timings and at least `seconds`."""
    _time_calls(work, warmup_calls)
    call_count = 1
    if torch.cuda.is_initialized():
        # A GPU queues its work and a loader has a backlog, so calls are timed in long groups.
        call_count = math.ceil(seconds / _MIN_TIMINGS / _time_calls(work, 1))
        torch.cuda.empty_cache()  # what autotuning took
        torch.cuda.reset_peak_memory_stats()
        _time_calls(work, call_count)
    times, start = [], time.perf_counter()
    while len(times) < _MIN_TIMINGS or time.perf_counter() - start < seconds:
        times.append(_time_calls(work, call_count))
    return Measurement(statistics.median(times), _measure_peak_bytes())


def measure_once(work: Workload) -> Measurement:
    return Measurement(_time_calls(work, 1), _measure_peak_bytes())


def _time_calls(work: Workload, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def _measure_peak_bytes() -> int:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_reserved()  # a CUDA graph's tensors count only here
    return get_peak_bytes(resource.getrusage(resource.RUSAGE_SELF))


def get_capabilities() -> tuple[bool, bool]:
    """Whether there is a GPU, and whether the default precision is bfloat16."""
    return DEVICE.type == "cuda", has_native_bfloat16(DEVICE)


def describe_hardware() -> str:
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    processor = torch.backends.cpu.get_cpu_capability()
    return f"{name} ({processor}, {torch.get_num_threads()} threads), torch {torch.__version__}"
