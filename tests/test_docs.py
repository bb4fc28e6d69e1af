"""The examples and every Python snippet of the docs run, those of each release too."""

import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RELEASED_SNIPPETS = sorted(ROOT.glob("tests/releases/snippets/*/*.txt"))  # unchanged


@pytest.mark.parametrize(
    "page",
    [page for page in (*PAGES, *RELEASED_SNIPPETS) if SNIPPET.search(page.read_text("utf-8"))],
    ids=lambda page: f"{page.parent.name}/{page.name}",
)
def test_snippets_run(page, tmp_path, monkeypatch, trained_run_directory, furniture_dataset):
    # What the demo leaves behind, and a photo.
    shutil.copytree(trained_run_directory, tmp_path / "runs" / "demo")
    shutil.copytree(furniture_dataset, tmp_path / "runs" / "demo" / "furniture")
    shutil.copy(furniture_dataset / "images" / "chair" / "000" / "00.png", tmp_path / "chair.png")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for snippet in SNIPPET.findall(page.read_text("utf-8")):
        exec(compile(snippet, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        target = page.parent / (name or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_wrapping_example_beats_mean_shape(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["wrap_pix2vox.py", str(tmp_path)])
    runpy.run_path(str(ROOT / "examples" / "wrap_pix2vox.py"), run_name="__main__")
    iou, mean_shape = map(float, re.findall(r"\d\.\d+", capsys.readouterr().out))
    assert iou > mean_shape + 0.1


def test_custom_method_example_improves_on_warmup(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["own_method.py", str(tmp_path)])
    runpy.run_path(str(ROOT / "examples" / "own_method.py"), run_name="__main__")
    final, warmup = map(float, re.findall(r"\d\.\d+", capsys.readouterr().out))
    assert final > warmup


def test_shortened_demo_beats_mean_shape(tmp_path, monkeypatch, capsys):
    options = ["--warmup-steps", "120", "--mutual-steps", "30", "--out", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["train_ssp3d.py", *options])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / "examples" / "train_ssp3d.py"), run_name="__main__")
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "All objects" in line]
    mean_shape, _, final = map(float, re.findall(r"\d+\.\d+", line))
    assert final > mean_shape + 2
