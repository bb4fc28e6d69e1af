"""Sizes worker pools, and maps over a process pool that survives crashed workers."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool

from ssp3d.errors import InputError

_MAX_READER_THREADS = 8  # decoding releases the GIL, but each thread holds a full-size image


def count_usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_reader_threads() -> int:
    """Return the thread count for decoding images."""
    return min(count_usable_cores(), _MAX_READER_THREADS)


def map_in_processes[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], workers: int
) -> Iterator[tuple[Item, Result | None]]:
    """Yield `(item, result)` in completion order, with None for an item that crashes its worker."""
    if workers == 1:
        yield from ((item, function(item)) for item in items)
        return
    pending = deque(items)
    while pending:
        interrupted: list[Item] = []
        yield from _map_until_crash(function, pending, min(workers, len(pending)), interrupted)
        for item in interrupted:  # a retry in isolation has all the memory, and identifies the item
            yield next(_map_until_crash(function, deque([item]), 1, []), (item, None))


def _map_until_crash[Item, Result](
    function: Callable[[Item], Result], pending: deque[Item], workers: int, interrupted: list[Item]
) -> Iterator[tuple[Item, Result | None]]:
    """Consume `pending`. If a worker crashes, add the running items to `interrupted` and stop."""
    # Forking a process that has torch's or Embree's threads can deadlock.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, initializer=_initialize_worker) as pool:
        if any(future.exception() for future in [pool.submit(os.getpid) for _ in range(workers)]):
            raise InputError(
                "workers: the processes could not start; in a script, make this call under "
                "`if __name__ == '__main__':`, or pass workers=1"
            )
        running: dict[Future[Result], Item] = {}
        try:
            while pending or running:
                while pending and len(running) < workers:
                    future = pool.submit(function, pending[0])
                    running[future] = pending.popleft()
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    result = future.result()
                    yield running.pop(future), result
        except BrokenProcessPool:
            interrupted.extend(running.values())


def _initialize_worker() -> None:
    """Ignore SIGINT, which the parent handles, and exit with the parent even if it is killed."""

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    os.environ["OMP_NUM_THREADS"] = "1"  # there is one worker per core
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
