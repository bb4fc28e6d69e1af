"""Reports progress as a bar on a terminal, and as periodic lines in a log file."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

_LOG_INTERVAL_SECONDS = 30

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


@contextmanager
def show_progress(title: str | None, total: int, done: int = 0) -> Iterator[Callable[[str], None]]:
    """Yield a callback that advances by one and shows a status. `title=None` disables output."""
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    hide_bar = title is None or not console.is_terminal
    bar = Progress(*columns, "left  {task.fields[status]}", console=console, disable=hide_bar)
    task_id = bar.add_task(title or "", total=total, completed=done, status="")
    last_log_time = time.monotonic()

    def advance_progress(status: str) -> None:
        nonlocal last_log_time
        bar.update(task_id, advance=1, status=status)
        task, now = bar.tasks[0], time.monotonic()
        if title and hide_bar and (task.finished or now - last_log_time > _LOG_INTERVAL_SECONDS):
            last_log_time, remaining = now, timedelta(seconds=task.time_remaining or 0)
            console.print(f"{title} {task.completed:.0f}/{total}, {remaining} left  {status}")

    if hide_bar:
        yield advance_progress
    else:
        with bar:
            yield advance_progress
