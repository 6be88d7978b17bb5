"""This process's connection to Ray. Engines share it, and the last one to close ends it."""

import os
import re
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from omni_core import SetupError
from omni_core.sdk import describe

_changing = threading.Lock()
_cleanup = ExitStack()
_users = 0
_address: str | None = None


def private_environment(home: Path) -> dict[str, str]:
    """Without these Ray listens on the machine's network address, and asks cloud metadata services where it is."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    caches = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    return {
        "HOME": str(home),
        "XDG_CACHE_HOME": caches,
        "HF_HOME": os.environ.get("HF_HOME") or f"{caches}/huggingface",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


@cache
def _private_home() -> tempfile.TemporaryDirectory[str]:
    """One for the process: Ray writes its access token there once, and a later start needs the same."""
    return tempfile.TemporaryDirectory(prefix="omni-ray-")


def _import_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise SetupError("the ray executor needs Ray; install omni-core with its [ray] extra") from None
    return ray


def _init(ray: Any, **options: Any) -> None:
    """Ray would put its own handler of SIGTERM in place of the program's."""
    handler = signal.getsignal(signal.SIGTERM)
    _cleanup.callback(ray.shutdown)
    ray.init(logging_level="error", **options)
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _start_private(resources: dict[str, int]) -> None:
    constants = sys.modules.get("ray._private.ray_constants")
    if constants and constants.ENABLE_RAY_CLUSTER:
        raise SetupError(
            "Ray was imported already, so a private one would listen on the network; set ray_address, "
            "or RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 before importing Ray"
        )
    with _environment(private_environment(Path(_private_home().name))):
        custom = {name: count for name, count in resources.items() if name not in ("CPU", "GPU")}
        options = {"num_gpus": resources.get("GPU", 0), "resources": custom, "object_store_memory": 100 * 2**20}
        _init(_import_ray(), address="local", include_dashboard=False, **options)


def _wait_for_head(address: str, seconds: float) -> None:
    """Ray would try for many minutes. It also takes `local` for an address, and starts one that is not private."""
    if not (parts := re.fullmatch(r"\[?([\w.:-]+?)\]?:(\d{1,5})", address)):
        raise SetupError(f"ray_address must be auto or the head's HOST:PORT, not {address!r}: run on one of the nodes")
    deadline = time.monotonic() + seconds
    while True:
        try:
            return socket.create_connection((parts[1], int(parts[2])), max(deadline - time.monotonic(), 0.1)).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise SetupError(f"nothing answered at {address} within {seconds:g} s: {describe(error)}") from None
            time.sleep(0.2)


def _join(address: str, seconds: float) -> None:
    if "ray" in sys.modules and _import_ray().is_initialized():  # the user's connection, which stays theirs
        return
    if address == "auto":  # what Ray finds may be a cluster that is long gone
        address = _import_ray()._private.services.get_ray_address_from_environment(address, None)
    _wait_for_head(address, seconds)
    _init(_import_ray(), address=address)


@contextmanager
def connected(address: str | None, seconds: float, local_resources: dict[str, int]) -> Iterator[Any]:
    global _users, _address
    with _changing:
        if _users and address != _address:
            raise SetupError(f"this process uses {_address or 'a private Ray'} already, and Ray allows one at a time")
        if not _users:
            try:
                _join(address, seconds) if address else _start_private(local_resources)
            except Exception as error:
                _cleanup.close()
                raise SetupError(f"cannot use Ray: {describe(error)}") from None
        _users, _address = _users + 1, address
    try:
        yield _import_ray()
    finally:
        with _changing:
            _users -= 1
            if not _users:
                _cleanup.close()
