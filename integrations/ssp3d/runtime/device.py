"""Selects a device, and reports what it supports."""

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

import torch

from ssp3d.errors import InputError


def select_device(requested: torch.device | str | None = None) -> torch.device:
    """Validate the requested device. None and "auto" select a usable GPU, or else the CPU."""
    if requested is None or requested == "auto":
        return torch.device("cpu" if diagnose_gpu() else "cuda")
    message = f"device: got {requested!r}; expected 'auto', 'cpu' or 'cuda'"
    try:
        device = torch.device(requested)
    except RuntimeError as error:
        raise InputError(message) from error
    if device.type not in ("cpu", "cuda"):
        raise InputError(message)
    if device.type == "cuda" and (cause := diagnose_gpu(device.index)):
        raise InputError(f"device: {device} was requested, but {cause}")
    return device


def diagnose_gpu(index: int | None = None) -> str | None:
    """Return why the CUDA device `index` is unusable, or None. The default is the local rank's."""
    if not torch.cuda.is_available():
        if torch.backends.mps.is_available():
            return "Apple's GPUs are not supported"
        if not torch.backends.cuda.is_built():
            return "this build of torch has no CUDA; see https://pytorch.org/get-started"
        return f"CUDA {torch.version.cuda} finds no GPU, or the driver is too old for it"
    count = torch.cuda.device_count()
    if index is None:
        index = int(os.environ.get("LOCAL_RANK", 0)) % count
    if index >= count:
        return f"CUDA has {count} device(s)"
    try:
        _launch_test_kernel(index)
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        if "no kernel image" not in cause:  # a busy GPU must not cause a fallback to the CPU
            raise InputError(f"device: cuda:{index} cannot be used: {cause}") from error
        return (
            f"this build of torch has no kernels for the {torch.cuda.get_device_name(index)}; "
            "see https://pytorch.org/get-started"
        )
    return None


def describe_device(device: torch.device, bfloat16: bool, requested: str = "auto") -> str:
    """Return text such as "the CPU in float32", with the reason if "auto" selected no GPU."""
    precision = "bfloat16" if bfloat16 else "float32"
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)}) in {precision}"
    cause = diagnose_gpu() if requested == "auto" else None
    return f"the {device.type.upper()} in {precision}" + (f" ({cause})" if cause else "")


def has_native_bfloat16(device: torch.device) -> bool:
    """Whether the hardware has bfloat16 instructions. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if not hasattr(torch.cpu, "get_capabilities"):  # torch 2.8 has only the private query
        return device.type == "cpu" and torch._C._cpu._is_avx512_bf16_supported()  # type: ignore[attr-defined]
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def is_eager_cpu(tensor: torch.Tensor) -> bool:
    """Whether workarounds for slow CPU kernels apply. Compiled code is faster without them."""
    return tensor.is_cpu and not (torch.compiler.is_compiling() or torch.jit.is_tracing())


def diagnose_compiler(device: torch.device) -> str | None:
    """Return why `torch.compile` cannot work on `device`, or None if it can."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (7, 0):
        return "Triton does not support this GPU"
    if device.type == "cuda" and not importlib.util.find_spec("triton"):
        return "Triton is not installed"
    if not any(map(shutil.which, [os.environ.get("CC", "cc"), "gcc", "clang", "cl"])):
        return "there is no C compiler"
    include_directories = sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY")
    if not any(path and Path(path, "Python.h").exists() for path in include_directories):
        return "Python.h is missing; Debian and Ubuntu have it in python3-dev"
    return None


def _launch_test_kernel(index: int) -> None:
    torch.ones(1, device=f"cuda:{index}").add(1).item()
