"""Defers SIGINT and SIGTERM until a checkpoint is saved."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# An earlier second SIGINT is likely a repeated key press, or the first one forwarded by a launcher.
_FORCE_QUIT_DELAY_SECONDS = 5


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, after a checkpoint was saved."""


@contextmanager
def defer_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that a stop signal sets. A second, later SIGINT raises immediately."""
    stop_requested = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield stop_requested
        return

    request_time = 0.0

    def handle_signal(signum: int, _frame: FrameType | None) -> None:
        nonlocal request_time
        if not stop_requested.is_set():
            request_time = time.monotonic()
            stop_requested.set()
        elif (
            signum == signal.SIGINT and time.monotonic() - request_time >= _FORCE_QUIT_DELAY_SECONDS
        ):
            raise KeyboardInterrupt("the last checkpoint, if any, is unchanged")

    original_handlers = {signum: signal.signal(signum, handle_signal) for signum in STOP_SIGNALS}
    try:
        yield stop_requested
    finally:
        for signum, handler in original_handlers.items():
            signal.signal(signum, handler)
