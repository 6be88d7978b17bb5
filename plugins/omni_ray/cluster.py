"""This process's connection to Ray. Ray allows only one, so engines share it, and the last one to close ends it."""

import os
import re
import signal
import site
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType

from omni_core import SetupError
from omni_core.sdk import describe

_OBJECT_STORE_BYTES = 100 * 2**20  # small, because no batch goes through it
_RETRY_SECONDS = 0.2


class _SharedConnection:
    """Counts the executors that use Ray. The first one connects, and the last one disconnects."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._address: str | None = None
        self._cleanup = ExitStack()

    def acquire(self, address: str | None, timeout: float, local_resources: Mapping[str, int]) -> None:
        with self._lock:
            if self._users == 0:
                self._connect(address, timeout, local_resources)
            elif address != self._address:
                current = self._address or "a private Ray"
                raise SetupError(
                    f"this process uses {current} already, and Ray allows one at a time; close the other engines first"
                )
            self._users += 1

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._cleanup.close()

    def _connect(self, address: str | None, timeout: float, local_resources: Mapping[str, int]) -> None:
        try:
            if address:
                _join_cluster(address, timeout, self._cleanup)
            else:
                _start_private_cluster(local_resources, self._cleanup)
        except Exception as error:
            self._cleanup.close()
            raise SetupError(f"cannot use Ray: {describe(error)}") from None
        self._address = address


_connection = _SharedConnection()


@contextmanager
def connected(address: str | None, timeout: float, local_resources: Mapping[str, int]) -> Iterator[ModuleType]:
    """Stay connected to Ray for the length of the block, and give the `ray` module.

    With an address, this joins that cluster, and waits up to `timeout` seconds for its head. With none, it starts a
    private cluster on loopback, whose one node has `local_resources`.
    """
    _connection.acquire(address, timeout, local_resources)
    try:
        yield _import_ray()
    finally:
        _connection.release()


def _import_ray() -> ModuleType:
    """Import Ray. This is left until it is needed, because Ray reads its environment as it is imported."""
    try:
        import ray
    except ImportError:
        raise SetupError("the ray executor needs Ray; install omni-core with its [ray] extra") from None
    return ray


def _init_ray(cleanup: ExitStack, **options: object) -> None:
    """Call `ray.init`, and put back the program's handler of SIGTERM, which Ray replaces with its own."""
    ray = _import_ray()
    handler = signal.getsignal(signal.SIGTERM)
    cleanup.callback(ray.shutdown)
    ray.init(logging_level="error", **options)
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


# Joining a cluster


def _join_cluster(address: str, timeout: float, cleanup: ExitStack) -> None:
    if "ray" in sys.modules and _import_ray().is_initialized():
        return  # the program has its own connection, which is not ours to end
    if address == "auto":
        # It is resolved here so that it can be tried: what Ray finds may be a cluster that is long gone.
        address = _import_ray()._private.services.get_ray_address_from_environment(address, None)
    _wait_for_head(address, timeout)
    _init_ray(cleanup, address=address)


def _wait_for_head(address: str, timeout: float) -> None:
    """Raise `SetupError` unless something answers at HOST:PORT in time. Ray itself would try for many minutes."""
    match = re.fullmatch(r"\[?([\w.:-]+?)\]?:(\d{1,5})", address)
    if match is None:  # this also refuses "local", for which Ray would start a cluster that is not private
        raise SetupError(f"ray_address must be auto or the head's HOST:PORT, not {address!r}: run on one of the nodes")
    head = (match[1], int(match[2]))
    deadline = time.monotonic() + timeout
    while True:
        seconds_left = max(deadline - time.monotonic(), 0.1)
        try:
            socket.create_connection(head, seconds_left).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise SetupError(f"nothing answered at {address} within {timeout:g} s: {describe(error)}") from None
            time.sleep(_RETRY_SECONDS)


# Starting a private cluster


def _start_private_cluster(resources: Mapping[str, int], cleanup: ExitStack) -> None:
    constants = sys.modules.get("ray._private.ray_constants")
    if constants and constants.ENABLE_RAY_CLUSTER:
        raise SetupError(
            "Ray was imported already, so a private one would listen on the network; set ray_address, "
            "or RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 before importing Ray"
        )
    # Ray counts the CPUs itself, and has a parameter of its own for GPUs.
    custom_resources = {name: count for name, count in resources.items() if name not in ("CPU", "GPU")}
    with _environment(private_environment(Path(_private_home().name))):
        _init_ray(
            cleanup,
            address="local",
            include_dashboard=False,
            num_gpus=resources.get("GPU", 0),
            resources=custom_resources,
            object_store_memory=_OBJECT_STORE_BYTES,
        )


def private_environment(home: Path) -> dict[str, str]:
    """Prepare a home folder for a private Ray, and return the environment variables to start it with.

    Without them, Ray listens on the machine's network address, and asks cloud metadata services where it is running.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # when this exists, Ray asks no metadata service
    # The workers inherit the new home, and must still find the user's caches, and what `pip install --user` installed.
    caches = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "XDG_CACHE_HOME": caches,
        "HF_HOME": os.environ.get("HF_HOME") or f"{caches}/huggingface",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this keeps Ray on loopback under Linux too
    }


@cache
def _private_home() -> tempfile.TemporaryDirectory[str]:
    """One home folder for the whole process: Ray writes its access token there once, and a later start needs it."""
    return tempfile.TemporaryDirectory(prefix="omni-ray-")


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for a while. Any others that are set meanwhile, as Ray does, stay set."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
