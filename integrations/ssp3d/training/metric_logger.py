"""A run's losses, learning rate and validation IoU, through Fabric's loggers."""

from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from lightning_fabric.loggers import CSVLogger, Logger, TensorBoardLogger

from ssp3d.config.settings import LoggerName
from ssp3d.errors import InputError

Loggers = Sequence[LoggerName | Logger] | None


class MetricLogger:
    """Named loggers write into the run's directory, and are opened at the first value."""

    def __init__(self, loggers: Loggers, directory: Path) -> None:
        self._requested = [loggers] if isinstance(loggers, str | Logger) else list(loggers or ())
        for logger in self._requested:
            if not isinstance(logger, Logger) and logger not in get_args(LoggerName):
                raise InputError(
                    f"loggers: got {logger!r}; expected one of {get_args(LoggerName)}, or a "
                    "Lightning logger"
                )
        self._directory = directory
        self._loggers: list[Logger] = []

    def log_scalars(self, step: int, scalars: dict[str, float]) -> None:
        self._loggers = self._loggers or [
            self._open_logger(logger, step) for logger in self._requested
        ]
        for logger in self._loggers:
            logger.log_metrics(scalars, step)

    def flush(self) -> None:
        """The CSV logger's own flush, at steps ending in 99, misses the steps that a GPU logs."""
        for logger in self._loggers:
            logger.save()
            if isinstance(logger, TensorBoardLogger):
                logger.experiment.flush()

    def __enter__(self) -> None:
        pass

    def __exit__(self, error: object, *_: object) -> None:
        for logger in self._loggers:
            logger.finalize("failed" if error else "success")

    def _open_logger(self, logger: str | Logger, step: int) -> Logger:
        if isinstance(logger, Logger):
            return logger
        if logger == "csv":
            return CSVLogger(self._directory, "csv")
        # What a killed run logged after its last checkpoint is dropped.
        return TensorBoardLogger(self._directory, "tensorboard", version="", purge_step=step)
