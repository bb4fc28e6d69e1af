import os
from unittest.mock import Mock

import pytest
import torch
from torch.utils.data import DataLoader

from ssp3d.runtime import dataloader


class IndexBatches:
    def __getitem__(self, index):
        return [torch.full((1000,), index)]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="workers must inherit the mock")
def test_batches_load_when_shared_memory_is_full(monkeypatch):
    fail = Mock(side_effect=RuntimeError("unable to allocate shared memory: No space left"))
    for name in "_share_fd_cpu_", "_share_filename_cpu_":
        monkeypatch.setattr(torch.UntypedStorage, name, fail)
    options = {"timeout": 20, "multiprocessing_context": "fork"}  # a lost batch must not hang
    monkeypatch.setattr(
        dataloader, "DataLoader", lambda *args, **kwargs: DataLoader(*args, **kwargs | options)
    )
    with dataloader.open_dataloader(IndexBatches(), range(3), 1, torch.device("cpu")) as batches:
        assert [int(batch.sum()) for (batch,) in batches] == [0, 1000, 2000]
