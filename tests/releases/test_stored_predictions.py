"""Output directories that each release's `predict` wrote."""

import csv
import shutil
from pathlib import Path

import pytest

from tests.releases.replay import list_archives, read_files, run_command

INDEX_PATH = Path("shapes/predictions.csv")


def read_rows():
    with INDEX_PATH.open(encoding="utf-8-sig", newline="") as file:
        return [(row["picture"], row["shape"], row["confidence"]) for row in csv.DictReader(file)]


def read_outputs():
    return {path: content for path, content in read_files("shapes").items() if path != INDEX_PATH}


@pytest.mark.parametrize("archive", list_archives("predictions"))
def test_repeated_command_overwrites_nothing(archive, extract_archive):
    command = extract_archive(archive)["call"]["command"]
    rows, outputs = read_rows(), read_outputs()
    run_command(command)
    assert len(rows) == 3 and read_rows() == rows
    assert outputs.items() <= read_outputs().items()


@pytest.mark.parametrize("archive", list_archives("predictions"))
def test_new_image_adds_row_and_keeps_earlier_outputs(archive, extract_archive):
    command = extract_archive(archive)["call"]["command"]
    rows, outputs = read_rows(), read_outputs()
    shutil.copy("photos/chair/0.png", "new.png")
    assert run_command(["new.png" if word == "photos" else word for word in command]) == 0
    *earlier_rows, new_row = read_rows()
    assert earlier_rows == rows and new_row[:2] == ("new.png", "new.glb")
    assert Path("shapes/new.glb").is_file()
    assert outputs.items() <= read_outputs().items()


@pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="the recorded command names /proc")
@pytest.mark.parametrize("archive", list_archives("unfinished-predictions"))
def test_interrupted_command_resumes(archive, extract_archive):
    """It had finished the first image, and written the second one's shape but not its preview."""
    command = extract_archive(archive)["call"]["command"]
    (first_row,) = read_rows()
    finished = {path: content for path, content in read_outputs().items() if path.name[0] == "0"}
    assert run_command(command) == 0
    assert len(finished) == 3 and finished.items() <= read_outputs().items()
    assert read_rows()[0] == first_row
    assert [row[1] for row in read_rows()] == [f"chair/{index}.glb" for index in range(3)]
    for index in range(3):
        for suffix in "glb", "glb.json", "preview.png":
            assert Path(f"shapes/chair/{index}.{suffix}").is_file()
