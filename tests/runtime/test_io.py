from pathlib import Path
from unittest.mock import Mock

import pytest

import ssp3d
from ssp3d.runtime import io


def test_walk_files_skips_hidden_and_system_entries(tmp_path):
    for name in "b.png", "a/c.png", "._b.png", "Thumbs.db", "__MACOSX/d.png", "a/desktop.ini":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list(io.walk_files(tmp_path)) == [tmp_path / "a/c.png", tmp_path / "b.png"]


def test_failed_atomic_write_keeps_original_file(tmp_path):
    (path := tmp_path / "a.txt").write_text("original")
    with pytest.raises(EOFError), io.write_atomically(path) as temporary_path:
        temporary_path.write_text("incomplete")
        raise EOFError
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "original"


def test_wait_for_file_times_out(tmp_path, monkeypatch):
    monkeypatch.setattr(io, "time", Mock())
    assert not io.wait_for_file(tmp_path / "missing")


def test_train_tolerates_stale_nfs_lookup(
    tmp_path, furniture_dataset, make_tiny_settings, monkeypatch
):
    """run.json stays invisible until its directory has been listed twice."""
    exists, iterdir, listed = Path.exists, Path.iterdir, []
    record = tmp_path / "run.json"
    monkeypatch.setattr(Path, "iterdir", lambda path: listed.append(path) or iterdir(path))
    monkeypatch.setattr(
        Path, "exists", lambda path: exists(path) and (path != record or listed.count(tmp_path) > 1)
    )
    monkeypatch.setattr(io, "time", Mock())
    settings = make_tiny_settings(warmup_steps=1, mutual_steps=0)
    assert ssp3d.train(settings, furniture_dataset, tmp_path)["objects"] == 8
