"""Runs `omni serve --bit-exact` on loopback, so that the real server reads and answers a saved request."""

import http.client
import json
import os
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from importlib.metadata import entry_points
from typing import Any

from omni_core import SetupError
from omni_core.sdk import resolve_settings

Post = Callable[[str, Mapping[str, Any]], dict[str, Any]]  # sends a body to a path, and returns the reply's body
_HOST = "127.0.0.1"
_TIME_LIMIT_SECONDS = 7 * 86400  # this machine may be far slower than the one that made the reply


@contextmanager
def local_server(model: str, served_name: str, settings: Mapping[str, Any]) -> Iterator[Post]:
    """Serve a model for as long as the block runs, on a free port and with a key that nobody else has."""
    own = {
        "bit_exact": True,
        "distributed_executor_backend": resolve_settings(settings).distributed_executor_backend,
        "served_model_name": served_name,
        "host": _HOST,
        "port": 0,
        "request_time_limit": _TIME_LIMIT_SECONDS,
        "log_level": "warning",
    }
    command = [sys.executable, "-P", "-m", __name__, "serve", *_as_flags({**settings, **own}), "--", model]
    key = secrets.token_hex(16)
    environment = os.environ | {"OMNI_API_KEY": key}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as server:
        assert server.stdout
        announcement = next((line for line in server.stdout if f" at http://{_HOST}:" in line), None)
        if announcement is None:
            raise SetupError(f"cannot make the reply again, as `omni serve` did not start for {model}")
        yield partial(_post, int(announcement.rpartition(":")[2]), key)


def _as_flags(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield from (f"--{flag}={each}" for each in (value if isinstance(value, list) else [value]))


def _post(port: int, key: str, path: str, body: Mapping[str, Any]) -> dict[str, Any]:
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    with closing(http.client.HTTPConnection(_HOST, port)) as connection:
        connection.request("POST", path, json.dumps(body), headers)
        return json.load(connection.getresponse())


def _stop_with_parent() -> None:
    """Standard input closes when the parent's block ends, and also if the parent is killed."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    [omni] = entry_points(group="console_scripts", name="omni")
    omni.load()()
