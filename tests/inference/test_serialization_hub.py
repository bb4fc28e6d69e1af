"""Loading by name from a mock Hub on the loopback interface, into a temporary cache."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, file_download

import ssp3d
from ssp3d.cli import main

# The repository oak/chairs has a model directory at main, and a whole run at v1.
COMMITS_AND_PREFIXES = {"main": ("a" * 40, ""), "v1": ("b" * 40, "model/")}


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested_paths.append(self.path)
        path = self.path.partition("?")[0]
        if self.server.failure == "timeout":
            self.server.stop_event.wait(30)  # and then fails with another error than a timeout
        elif self.server.failure == "outage":
            self.send_body(503, b"", {"X-Error-Message": "Scheduled maintenance"})
        elif path in self.server.routes:
            body, commit = self.server.routes[path]
            etag = hashlib.sha256(body).hexdigest()
            self.send_body(200, body, {"X-Repo-Commit": commit, "ETag": etag})
        else:
            self.send_body(404, b"", {"X-Error-Code": "RepoNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def send_body(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def build_routes(model_directory):
    routes = {}
    for revision, (commit, prefix) in COMMITS_AND_PREFIXES.items():
        files = {prefix + path.name: path.read_bytes() for path in model_directory.iterdir()}
        siblings = [{"rfilename": name} for name in files]
        info = json.dumps({"id": "oak/chairs", "sha": commit, "siblings": siblings}).encode()
        suffix = "" if revision == "main" else f"/revision/{revision}"
        routes[f"/api/models/oak/chairs{suffix}"] = info, commit
        for name, content in files.items():
            for reference in revision, commit:
                routes[f"/oak/chairs/resolve/{reference}/{name}"] = content, commit
    return routes


@pytest.fixture(autouse=True)
def hub(trained_run_directory, tmp_path, monkeypatch):
    """The mock server. A connection to any other address fails the test before it is made."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    server.routes = build_routes(trained_run_directory / "model")
    server.failure, server.requested_paths, server.stop_event = None, [], threading.Event()
    endpoint, resolve_address = f"http://127.0.0.1:{server.server_port}", socket.getaddrinfo

    def resolve_mock_address(host, port, *args, **kwargs):
        if (host, port) != server.server_address:
            pytest.fail(f"request to {host}:{port}")
        return resolve_address(host, port, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_mock_address)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE  # of which huggingface_hub 0.34 has a copy
    monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    monkeypatch.chdir(tmp_path)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.stop_event.set()
    server.shutdown()
    server.server_close()


def test_hub_name_loads_same_model(trained_run_directory, furniture_dataset):
    chair = furniture_dataset / "images/chair/000/00.png"
    expected = ssp3d.load(trained_run_directory).predict(chair)
    for name in "oak/chairs", "hf://oak/chairs@v1":
        assert torch.equal(ssp3d.load(name).predict(chair), expected)
    assert (
        main(["predict", "hf://oak/chairs", str(chair), "--out", "shapes", "--threshold", "0.1"])
        == 0
    )
    with pytest.raises(ssp3d.InputError, match=r"oak/sofas: .*Repository Not Found"):
        ssp3d.load("oak/sofas")
    with pytest.raises(ssp3d.InputError, match="oak/a--b: "):
        ssp3d.load("oak/a--b")


@pytest.mark.parametrize(
    ("failure", "cause"), [("timeout", "timed out"), ("outage", "maintenance")]
)
def test_failing_hub_uses_cache_or_reports_cause(failure, cause, hub, monkeypatch):
    expected = ssp3d.load("oak/chairs@v1").config
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2 if failure == "timeout" else 10)
    hub.failure = failure
    assert ssp3d.load("oak/chairs@v1").config == expected
    with pytest.raises(ssp3d.InputError, match=f"oak/chairs: .*{cause}"):
        ssp3d.load("oak/chairs")


def test_file_missing_from_repository_is_named():
    with pytest.raises(ssp3d.InputError, match=r"oak/chairs: .*cad\.npz"):
        ssp3d.load_cad("oak/chairs")


def test_missing_local_path_is_not_requested_from_hub(hub):
    Path("mine").mkdir()
    for path in "runs/demoo", "mine/demoo", "./oak/chairs", "a/b/c", "demoo", Path("oak/chairs"):
        with pytest.raises(ssp3d.InputError, match=Path(path).name):
            ssp3d.load(path)
    assert not hub.requested_paths
