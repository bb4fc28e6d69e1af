"""The diagnosis of a kaolin that cannot be imported. tests/test_kaolin.py has the real one."""

import importlib
import sys

import pytest
import torch

from ssp3d.errors import InputError
from ssp3d.geometry.backends import diagnose_kaolin_import, get_backend


@pytest.fixture
def package_directory(tmp_path, monkeypatch):
    """A directory that shadows any installed kaolin."""
    for name in [name for name in sys.modules if "kaolin" in name.split(".")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.syspath_prepend(tmp_path)
    diagnose_kaolin_import.cache_clear()
    yield tmp_path
    diagnose_kaolin_import.cache_clear()


@pytest.mark.parametrize(
    ("message", "has_torchscript", "expected"),
    [
        ("This is the kaolin placeholder wheel", False, "PyPI"),
        ("cannot import name '_C'", False, "torch.jit.script"),
        ("_C.so: undefined symbol: _ZN3c10", True, "another torch"),
        ("No module named 'warp'", True, "'warp'"),
    ],
)
def test_import_error_names_cause(
    package_directory, monkeypatch, message, has_torchscript, expected
):
    (package_directory / "kaolin.py").write_text(f"raise ImportError({message!r})")
    monkeypatch.setattr(torch.jit, "script", None, raising=False)
    if not has_torchscript:
        monkeypatch.delattr(torch.jit, "script")
    with pytest.raises(ImportError, match=expected) as caught:
        importlib.import_module("ssp3d.kaolin")
    assert (torch.__version__ in str(caught.value)) == ("torch" in expected)
    with pytest.raises(InputError, match=f"backend.*{expected}"):
        get_backend("kaolin")
    assert get_backend("auto").name == "builtin"


def test_missing_kaolin_error_links_to_installation(package_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "kaolin", None)
    with pytest.raises(InputError, match=r"backend.*kaolin\.readthedocs\.io"):
        get_backend("kaolin")
