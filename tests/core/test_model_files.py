"""A model whose files are not all there gets a message that names the cause, from a folder or from the hub."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest

from omni_core import Engine, SetupError, model_file

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
COMMIT = "a" * 40


def cut_in_half(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def lose_a_shard(path):
    path.unlink()
    shards = {"weight_map": {"a": "part-1.safetensors"}, "metadata": {}}
    path.with_name(f"{path.name}.index.json").write_text(json.dumps(shards))


@pytest.mark.parametrize("kind", ["chat", "embedding", "pipeline"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "has a config and no weights"),
        (lambda path: path.write_text(POINTER), "is a Git LFS pointer.*git lfs pull"),
        (cut_in_half, "is cut short.*download"),
        (lambda path: path.write_bytes(b""), "is cut short.*download"),
        (lambda path: path.rename(f"{path}.incomplete"), "is a partial download"),
        (lose_a_shard, "part-1.safetensors is missing"),
    ],
)
def test_a_folder_that_is_not_whole(kind, damage, cause, llama, bert, tiny, tmp_path):
    source = {"chat": llama, "embedding": bert, "pipeline": tiny["ddpm"]}[kind]
    folder = shutil.copytree(source, tmp_path / "model")
    damage(next(folder.rglob("*.safetensors")))
    with pytest.raises(SetupError, match=cause):
        Engine(folder, platform="cpu")


class Hub(BaseHTTPRequestHandler):
    """It has one model, whose files all get the server's `answer`."""

    def do_GET(self):
        listing = [{"type": "file", "path": "generation_config.json", "size": 2, "oid": "b" * 40}]
        body = json.dumps(listing if "/tree/" in self.path else {"id": "some/model", "sha": COMMIT}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_HEAD(self):
        status, headers = self.server.answer
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        constants = huggingface_hub.constants
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        monkeypatch.setattr(huggingface_hub.utils._http.time, "sleep", lambda seconds: None)  # between its retries
        monkeypatch.setattr("omni_core.sdk.hub.resolved_revisions", {})
        yield server
        server.shutdown()


def test_an_outage_of_the_hub_is_not_a_missing_file(hub):
    hub.answer = (503, {})
    with pytest.raises(SetupError, match=r"could not be reached for generation_config\.json"):
        model_file("some/model", "generation_config.json")


@pytest.mark.parametrize(
    "headers", [{"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}, {}], ids=["hub", "mirror"]
)
def test_offline_a_file_is_absent_only_if_the_cache_says_so(headers, hub, monkeypatch):
    hub.answer = (404, headers)
    assert model_file("some/model", "modules.json") is None
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert model_file("some/model", "modules.json") is None
    with pytest.raises(SetupError, match=r"offline.*generation_config\.json"):
        model_file("some/model", "generation_config.json")
