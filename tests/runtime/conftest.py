import logging
import random
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from ssp3d.runtime import device


@pytest.fixture
def mock_gpu(monkeypatch):
    """Two CUDA devices, of which the second is current."""
    gpu = SimpleNamespace(current=1, kernel=Mock())
    for name, replacement in {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: 2,
        "get_device_name": lambda _: "Tesla K80",
        "current_device": lambda: gpu.current,
        "set_device": lambda target: setattr(gpu, "current", getattr(target, "index", target)),
    }.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(device, "_launch_test_kernel", gpu.kernel)
    return gpu


@pytest.fixture
def get_global_state():
    """A function that returns the process state that a library call must not change."""
    return lambda: (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
        logging.getLogger("lightning_fabric").level,
        torch._dynamo.config.recompile_limit,
        torch._dynamo.config.suppress_errors,
    )
