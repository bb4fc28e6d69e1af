"""Exceptions that the command line reports without a traceback."""

_OUT_OF_MEMORY_MESSAGES = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "_ALLOC_FAILED",
)


class InputError(ValueError):
    """An invalid file or argument. The message names it and the cause."""


class TrainingError(RuntimeError):
    """Training cannot continue. The last checkpoint is intact."""


def is_out_of_memory(error: BaseException) -> bool:
    """Match by message, since torch's CPU allocator and CUDA libraries raise `RuntimeError`."""
    return isinstance(error, MemoryError) or any(
        message in str(error) for message in _OUT_OF_MEMORY_MESSAGES
    )
