"""Prefetches batches in worker processes, and moves them to the device."""

import functools
import multiprocessing
import os
import pickle
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from ssp3d.errors import InputError, TrainingError
from ssp3d.runtime.progress import console
from ssp3d.runtime.signals import STOP_SIGNALS


class BatchSource(Protocol):
    """A map-style dataset whose items are complete batches."""

    def __getitem__(self, index: int, /) -> tuple[Tensor, ...]: ...


@contextmanager
def open_dataloader(
    batches: BatchSource,
    indices: Sequence[int],
    workers: int,
    device: torch.device,
) -> Iterator[Iterator[Any]]:
    """Yield an iterator over the batches at `indices`, in order and on `device`."""
    start_method = _select_start_method()

    def create_iterator(num_workers: int) -> Any:
        loader = DataLoader(
            _WorkerDataset(batches),
            batch_size=None,
            sampler=indices,
            num_workers=num_workers,
            multiprocessing_context=start_method if num_workers else None,
            collate_fn=_skip_collation,
            pin_memory=device.type == "cuda",
            worker_init_fn=_ignore_stop_signals,
        )
        return iter(loader)

    workers = min(workers, len(indices))
    try:
        iterator = create_iterator(workers if workers and _can_start_workers(start_method) else 0)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError, OSError) as error:
        console.print(f"Loading without workers, as the dataset cannot be sent to them: {error}")
        iterator = create_iterator(0)

    def transfer_batches() -> Iterator[Any]:
        for batch in iterator:
            if isinstance(batch, InputError):
                raise batch
            tensors = [torch.as_tensor(field).to(device, non_blocking=True) for field in batch]
            yield _replace_fields(batch, tensors)

    try:
        yield transfer_batches()
    except RuntimeError as error:  # torch's SIGCHLD handler raises anywhere in the caller's block
        if not str(error).startswith("DataLoader worker (pid"):
            raise
        raise TrainingError(
            "a data loader worker died, most likely for lack of memory; lower --hardware.workers"
        ) from error
    finally:
        if processes := getattr(iterator, "_workers", ()):
            iterator._shutdown_workers()
        for process in processes:  # a blocked worker ignores the SIGTERM that torch sends
            process.kill()


@dataclass
class _WorkerDataset(Dataset[Any]):
    """Returns an `InputError` as a value, since `DataLoader` adds a traceback to raised errors."""

    batches: BatchSource

    def __getitem__(self, index: int) -> Any:
        try:
            batch = self.batches[index]
        except InputError as error:
            return error
        if get_worker_info() is None:
            return batch
        return _replace_fields(batch, [_share_tensor(tensor) for tensor in batch])


def _share_tensor(tensor: Tensor) -> Any:
    """Move `tensor` to shared memory. If that is full, return an array, which is pickled.

    In the queue's feeder thread, a full /dev/shm would drop the batch without an error.
    """
    try:
        return tensor.share_memory_()
    except RuntimeError:
        return tensor.numpy()


def _replace_fields(batch: Any, fields: list[Any]) -> Any:
    return batch._make(fields) if hasattr(batch, "_make") else fields


def _skip_collation(batch: Any) -> Any:
    return batch


def _select_start_method() -> str:
    """Prefer fork: under forkserver, each worker would import torch and copy the dataset."""
    can_fork = sys.platform == "linux" and multiprocessing.get_start_method(True) != "spawn"
    return "fork" if can_fork else "spawn"


@functools.cache
def _can_start_workers(start_method: str) -> bool:
    """A spawned process imports the user's script, and exits if that has no main guard."""
    if start_method == "fork":
        return True
    context: Any = multiprocessing.get_context(start_method)
    process = context.Process(target=os.getpid)
    process.start()
    process.join()
    if process.exitcode:
        console.print("Loading without workers, which could not start.")
    return not process.exitcode


def _ignore_stop_signals(_worker_id: int) -> None:
    """A terminal or scheduler signals every process, and the main one must save first."""
    for signum in STOP_SIGNALS:
        signal.signal(signum, signal.SIG_IGN)
