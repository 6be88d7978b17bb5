"""A stage as a Ray actor. Ray places it and reports its death; its messages take sockets of their own.

Ray would hand a small result to the driver before the next actor gets it, and costs a millisecond a call.
"""

import socket
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

from omni_core.sdk import run_worker

Address = tuple[str, int]
INBOX, OUTBOX = b"inbox", b"outbox"


def connect(address: Address, key: bytes, role: bytes) -> Connection:
    """To become the stage's inbox or its outbox."""
    connection = _without_delay(Client(address, authkey=key))
    connection.send_bytes(role)
    return connection


def _without_delay(connection: Connection) -> Connection:
    with socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as same:
        same.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


class Stage:
    def listen(self, key: bytes) -> tuple[Address, str]:
        """Where it can be reached, and its node's id."""
        import ray

        self._key, self._listener = key, Listener((ray.util.get_node_ip_address(), 0), authkey=key)
        address: Any = self._listener.address
        return address, ray.get_runtime_context().get_node_id()

    def run(self, spec: bytes, threads: int, successor: Address | None) -> None:
        """The last stage has no successor, and answers the engine."""
        ends: dict[bytes, Connection] = {}
        with self._listener:
            while len(ends) < (1 if successor else 2):
                connection = self._accept()
                ends[connection.recv_bytes()] = connection
        run_worker(spec, threads, ends[INBOX], connect(successor, self._key, INBOX) if successor else ends[OUTBOX])

    def _accept(self) -> Connection:
        while True:
            try:
                return _without_delay(self._listener.accept())
            except (AuthenticationError, EOFError, ConnectionError):
                continue  # a stranger, such as a port scan
