"""Tunes glibc's malloc to reuse freed memory between steps.

By default glibc returns large blocks to the kernel, so each step page-faults them in again. Its
parameters can be neither read nor reset, so they are set only in a process that ssp3d owns.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
# Any mallopt call disables glibc's dynamic thresholds. These are the values that they would reach.
_DEFAULT_PARAMETERS = {_M_TRIM_THRESHOLD: 2**26, _M_MMAP_THRESHOLD: 2**25, _M_MMAP_MAX: 2**16}
_glibc: ctypes.CDLL | None = None


def enable_allocator_tuning() -> None:
    """Enable this module's other functions, which are no-ops by default. For entry points only."""
    global _glibc
    if platform.libc_ver()[0] == "glibc":
        _glibc = ctypes.CDLL(None)


def disable_malloc_trim() -> None:
    """Keep freed memory in the heap."""
    if _glibc:
        _glibc.mallopt(_M_MMAP_MAX, 0)
        _glibc.mallopt(_M_TRIM_THRESHOLD, -1)


def restore_malloc_trim() -> None:
    """Return freed memory to the kernel, and restore the default thresholds."""
    if _glibc:
        for parameter, value in _DEFAULT_PARAMETERS.items():
            _glibc.mallopt(parameter, value)
        _glibc.malloc_trim(0)


@contextmanager
def suspend_malloc_trim() -> Iterator[None]:
    """Keep freed memory in the heap for the duration of the context."""
    disable_malloc_trim()
    try:
        yield
    finally:
        restore_malloc_trim()
