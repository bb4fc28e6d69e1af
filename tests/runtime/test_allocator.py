import ctypes
from unittest.mock import Mock

import ssp3d
from ssp3d.runtime import allocator


def test_library_calls_tune_malloc_only_when_enabled(
    tmp_path, furniture_dataset, make_tiny_settings, monkeypatch
):
    monkeypatch.setattr(allocator, "_glibc", None)  # an earlier test may have run a command
    monkeypatch.setattr(allocator, "ctypes", mock_ctypes := Mock(ctypes))
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", "2"))
    mallopt = mock_ctypes.CDLL.return_value.mallopt
    ssp3d.train(make_tiny_settings(warmup_steps=1, mutual_steps=0), furniture_dataset, tmp_path)
    ssp3d.evaluate(tmp_path, furniture_dataset)
    assert not mallopt.called
    allocator.enable_allocator_tuning()
    ssp3d.evaluate(tmp_path, furniture_dataset)
    assert mallopt.called
