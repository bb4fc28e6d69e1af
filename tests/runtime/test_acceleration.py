from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch import nn

import ssp3d
from ssp3d.runtime import device


class LinearNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = nn.Sequential(nn.Linear(3, 8**3), nn.Unflatten(1, (8, 8, 8)))

    def forward(self, images, categories):
        return self.decoder(images.mean((2, 3)))


@pytest.fixture
def include_directory(tmp_path_factory, monkeypatch):
    """An empty Python include directory, on a machine with a C compiler."""
    directory = tmp_path_factory.mktemp("include")
    paths = SimpleNamespace(get_path=lambda _: directory, get_config_var=lambda _: None)
    monkeypatch.setattr(device, "sysconfig", paths)
    monkeypatch.setattr(device, "shutil", SimpleNamespace(which=lambda name: name))
    return directory


def fit_with_compile(model, output_directory, make_settings):
    settings = make_settings(warmup_steps=1, mutual_steps=0, hardware={"compile": True})
    items = [(torch.ones(3, 16, 16), torch.ones(8, 8, 8))]
    ssp3d.fit(model, items, out=output_directory, settings=settings)


def test_failed_compilation_runs_eagerly_and_leaves_no_state(
    tmp_path, make_tiny_fit_settings, include_directory, get_global_state, monkeypatch
):
    def fail_compilation(graph, inputs):
        attempted_graphs.append(graph)
        raise RuntimeError("cannot build")

    def count_compilation(graph, inputs):
        user_compilations.append(graph)
        return graph.forward

    (include_directory / "Python.h").touch()
    attempted_graphs, user_compilations, compile_module = [], [], nn.Module.compile
    monkeypatch.setattr(
        nn.Module, "compile", lambda module, **_: compile_module(module, backend=fail_compilation)
    )
    user_function = torch.compile(lambda x: 2 * x, backend=count_compilation)
    user_function(torch.ones(1))
    model = LinearNetwork()
    initial_state = get_global_state()
    fit_with_compile(model, tmp_path, make_tiny_fit_settings)
    assert attempted_graphs and get_global_state() == initial_state
    assert not any(module._compiled_call_impl for module in model.modules())
    user_function(torch.ones(1))
    assert len(user_compilations) == 1


@pytest.mark.usefixtures("include_directory")
def test_missing_python_header_disables_compilation(
    tmp_path, make_tiny_fit_settings, monkeypatch, capsys
):
    monkeypatch.setattr(nn.Module, "compile", compile_module := Mock())
    fit_with_compile(LinearNetwork(), tmp_path, make_tiny_fit_settings)
    assert not compile_module.called and "Python.h" in capsys.readouterr().err
