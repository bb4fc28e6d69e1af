from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.releases import replay


@pytest.fixture
def extract_archive(tmp_path, monkeypatch):
    """`replay.extract_archive`, in an empty working directory and with float32 arithmetic."""
    monkeypatch.chdir(tmp_path)
    with replay.force_float32():
        yield replay.extract_archive


@pytest.fixture
def read_logged_steps():
    """Return the steps that a run has trained since extraction: archives hold no logs."""

    def read_steps(run_directory=replay.RUN_DIRECTORY):
        steps = set()
        for path in Path(run_directory).rglob("*tfevents*"):
            events = EventAccumulator(str(path)).Reload()
            steps |= {
                event.step for tag in events.Tags()["scalars"] for event in events.Scalars(tag)
            }
        return sorted(steps)

    return read_steps
