import pytest
import torch

from ssp3d import InputError
from ssp3d.runtime.device import describe_device, select_device

CPU = torch.device("cpu")


def test_auto_selects_usable_gpu(mock_gpu):
    assert select_device().type == "cuda" and mock_gpu.kernel.called


def test_gpu_without_kernels_falls_back_to_cpu_unless_requested(mock_gpu):
    mock_gpu.kernel.side_effect = RuntimeError("CUDA error: no kernel image is available\nmore")
    assert select_device() == CPU
    assert "Tesla K80" in describe_device(CPU, False)
    with pytest.raises(InputError, match=r"^device: .*Tesla K80"):
        select_device("cuda")


def test_busy_gpu_raises_error(mock_gpu):
    mock_gpu.kernel.side_effect = RuntimeError("CUDA error: out of memory")
    with pytest.raises(InputError, match=r"cuda:0.*out of memory"):
        select_device()


@pytest.mark.parametrize("requested", ["mps", torch.device("mps"), "meta", "gpu"])
def test_unsupported_device_is_rejected(requested, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    with pytest.raises(InputError, match=f"^device: .*{requested}"):
        select_device(requested)
