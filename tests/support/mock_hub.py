"""A model hub on loopback, which serves local folders as repos. The `hub` fixture is a running one.

commit = hub.publish("some/model", folder)  # a second call moves the branch
Omni("some/model")
assert "pytorch_model.bin" not in hub.downloaded()

hub.empty_cache()
hub.fail_when = lambda request: request.number >= 5
"""

import hashlib
import json
import re
import tempfile
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
import transformers.utils.hub
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http

from omni_core.model_files import measuring
from omni_core.model_files.hub import resolved_revisions

_REPO = r"(?P<repo>[^/]+/[^/]+)"
_ROUTES = {
    "info": rf"/api/models/{_REPO}(/revision/(?P<revision>[^/]+))?",
    "list": rf"/api/models/{_REPO}/tree/(?P<revision>[^/]+)(/(?P<file>.*))?",
    "file": rf"/{_REPO}/resolve/(?P<revision>[^/]+)/(?P<file>.+)",
}


class HubRequest(NamedTuple):
    number: int  # counted from 0, since the cache was last emptied
    # "info" resolves a revision, and "list" lists the files. "head" asks about a file, "download" gets it whole, and
    # "range" gets a part of it, such as a safetensors header.
    kind: str
    repo: str
    revision: str
    file: str


class MockHub:
    """While it is entered, this process and the processes that it starts use it, with a cache under `caches`."""

    def __init__(self, caches):
        self.requests = []
        self.fail_when = lambda request: False
        self.failure = 503  # an HTTP status, "drop" to close the connection, or "cut" to do so halfway through a body
        self.is_mirror = False  # a mirror answers a plain 404 for an absent file, without the hub's headers
        self._caches = caches
        self._revisions = {}  # by repo: the commit of each branch, tag and commit
        self._commits = {}  # the contents of each one's files, by name
        self._lock = threading.Lock()
        self._patch = pytest.MonkeyPatch()

    def publish(self, repo, folder, branch="main"):
        """Make a commit of the folder's files as they are now, move the branch to it, and return its hash."""
        paths = [path for path in sorted(Path(folder).rglob("*")) if path.is_file()]
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = _hash(f"{repo} {len(self._commits)}".encode())
        self._commits[commit] = {".gitattributes": b"*.safetensors filter=lfs\n", **files}
        self._revisions.setdefault(repo, {}).update({branch: commit, commit: commit})
        return commit

    def downloaded(self):
        """The sorted names of the files that were asked for whole, since the cache was last emptied."""
        return sorted({request.file for request in self.requests if request.kind == "download"})

    def empty_cache(self):
        """Start again as on a new machine: with an empty cache, no commit resolved and no request recorded."""
        self.cache = Path(tempfile.mkdtemp(dir=self._caches))
        self._set("HF_HUB_CACHE", str(self.cache))
        self.requests.clear()
        resolved_revisions.clear()

    @contextmanager
    def offline(self):
        """As with HF_HUB_OFFLINE=1 in a new process."""
        resolved_revisions.clear()
        self._set("HF_HUB_OFFLINE", True)
        try:
            yield
        finally:
            self._set("HF_HUB_OFFLINE", False)

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        self._point_libraries_at(f"http://127.0.0.1:{self._server.server_port}")
        self._earlier_revisions = dict(resolved_revisions)
        self.empty_cache()
        return self

    def __exit__(self, *exception):
        self._patch.undo()
        resolved_revisions.clear()
        resolved_revisions.update(self._earlier_revisions)
        self._server.shutdown()
        self._server.server_close()

    def _point_libraries_at(self, address):
        patch = self._patch
        patch.setenv("HF_ENDPOINT", address)
        patch.setattr(constants, "ENDPOINT", address)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        patch.setattr(transformers.utils.hub, "_hf_api", None)  # it is made again, for this address
        self._set("HF_HUB_OFFLINE", False)
        self._set("HF_HUB_DISABLE_TELEMETRY", True)
        self._set("HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        patch.setenv("DISABLE_SAFETENSORS_CONVERSION", "1")  # transformers would ask a service for it
        without_waiting = SimpleNamespace(**{**vars(time), "sleep": lambda seconds: None})  # between retries
        patch.setattr(_http, "time", without_waiting)
        patch.setattr(file_download, "time", without_waiting)
        patch.setattr(measuring, "time", without_waiting)

    def _set(self, name, value):
        """Set an option of the hub's library, which has read its variables already, and for child processes."""
        self._patch.setattr(constants, name, value)
        self._patch.setenv(name, str(value))

    def _record(self, *fields):
        with self._lock:
            self.requests.append(HubRequest(len(self.requests), *fields))
            return self.requests[-1]

    def _answer(self, request, byte_range):
        """The status, the headers and the body."""
        if request.repo not in self._revisions:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        commit = self._revisions[request.repo].get(request.revision)
        if commit is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = self._commits[commit]

        if request.kind == "info":
            info = {"id": request.repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return 200, {}, json.dumps(info).encode()
        if request.kind == "list":
            names = [name for name in files if name.startswith(request.file)]
            entries = [{"type": "file", "path": n, "size": len(files[n]), "oid": _hash(files[n])} for n in names]
            return 200, {}, json.dumps(entries).encode()
        if request.file not in files:
            return 404, {} if self.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""

        body = files[request.file]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_hash(body)}"'}
        if not byte_range:
            return 200, headers, body
        first, last = byte_range.removeprefix("bytes=").split("-")
        start = int(first)
        end = min(int(last or len(body)) + 1, len(body))
        return 206, {**headers, "Content-Range": f"bytes {start}-{end - 1}/{len(body)}"}, body[start:end]


def _hash(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        request = self._parse()
        if request is None:
            self._send(404, {}, b"")
        elif not hub.fail_when(request):
            self._send(*hub._answer(request, self.headers["Range"]))
        elif isinstance(hub.failure, int):
            self._send(hub.failure, {}, b"")
        elif hub.failure == "cut" and request.kind != "head":
            self._send(*hub._answer(request, self.headers["Range"]), is_cut=True)
        # Otherwise the connection closes without an answer.

    do_HEAD = do_GET

    def _parse(self):
        for kind, pattern in _ROUTES.items():
            match = re.fullmatch(pattern, urlsplit(self.path).path)
            if match:
                if kind == "file":
                    kind = self._kind_of_file_request()
                revision = unquote(match["revision"] or "main")
                file = unquote(match.groupdict().get("file") or "")
                return self.server.hub._record(kind, match["repo"], revision, file)
        return None

    def _kind_of_file_request(self):
        if self.command == "HEAD":
            return "head"
        return "range" if self.headers["Range"] else "download"

    def _send(self, status, headers, body, is_cut=False):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if is_cut else body)

    def log_message(self, *arguments):
        pass
