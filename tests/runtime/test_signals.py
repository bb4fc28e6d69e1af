import signal

import pytest

from ssp3d.runtime import signals


def test_second_sigint_raises_only_after_delay(monkeypatch):
    with signals.defer_stop_signals() as stop_requested:
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
        assert stop_requested.is_set()
        monkeypatch.setattr(signals, "_FORCE_QUIT_DELAY_SECONDS", 0)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
