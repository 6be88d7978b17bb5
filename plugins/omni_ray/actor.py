"""The Ray actor that runs one worker, and the sockets that lead to it.

Ray places the actors and reports their deaths, but batches travel over plain TCP connections. A call through Ray costs
a millisecond, and Ray would hand each small result to the engine's process before the next stage got it.
"""

import socket
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import NamedTuple, cast

from omni_core.sdk import Ranks, run_follower, run_worker

Address = tuple[str, int]  # a host and a port
# The first message on a connection says what it is to the worker: where it reads batches, or where it writes answers.
# A follower sends its rank instead.
INBOX = b"inbox"
OUTBOX = b"outbox"
_BACKLOG = 64  # all the followers connect at once
# Ray assigns each actor its own device of these resources. Of any other resource it keeps just a count.
RESOURCES_THAT_RAY_ASSIGNS = ("GPU", "NPU")


class ActorLocation(NamedTuple):
    """Where Ray has put an actor."""

    address: Address
    node_id: str
    device_index: int | None  # among the devices that the actor sees, or None if Ray has assigned it none


class WorkerActor:
    """Runs one worker. The executor asks each actor for its `location`, and then calls `run` or `follow`."""

    def __init__(self, key: bytes) -> None:
        """`key` is the secret that every connection of the replica must prove that it has."""
        import ray

        self._key = key
        self._host = ray.util.get_node_ip_address()
        self._listener = Listener((self._host, 0), backlog=_BACKLOG, authkey=key)

    def location(self, resource: str) -> ActorLocation:
        """`resource` is Ray's name for the platform's devices."""
        import ray

        node_id = ray.get_runtime_context().get_node_id()
        return ActorLocation(cast(Address, self._listener.address), node_id, _assigned_device(resource))

    def run(self, pickled_spec: bytes, threads: int, next_stage: Address | None, num_ranks: int) -> None:
        """Make the connections of a stage's leader, and run it until one of them closes."""
        if next_stage is None:  # the last stage answers the engine, which connects to it
            accepted = self._accept_connections(num_ranks + 1)
            outbox = accepted[OUTBOX]
        else:
            accepted = self._accept_connections(num_ranks)
            outbox = connect(next_stage, self._key, INBOX)
        followers = [accepted[b"%d" % rank] for rank in range(1, num_ranks)]
        run_worker(pickled_spec, threads, accepted[INBOX], outbox, Ranks(0, num_ranks, followers, self._host))

    def follow(self, pickled_spec: bytes, threads: int, leader: Address, rank: int, num_ranks: int) -> None:
        """Connect to the stage's leader, and run a rank other than the first."""
        self._listener.close()
        connection = connect(leader, self._key, b"%d" % rank)
        run_follower(pickled_spec, threads, Ranks(rank, num_ranks, [connection], self._host))

    def _accept_connections(self, count: int) -> dict[bytes, Connection]:
        """Wait for this many connections, and then stop listening. They are returned by their role."""
        by_role: dict[bytes, Connection] = {}
        with self._listener:
            while len(by_role) < count:
                try:
                    connection = self._listener.accept()
                    _send_without_delay(connection)
                except (AuthenticationError, EOFError, ConnectionError):
                    continue  # it came from a stranger, such as a port scan
                role = connection.recv_bytes()
                by_role[role] = connection
        return by_role


def _assigned_device(resource: str) -> int | None:
    """The index of the GPU or NPU that Ray has given this actor.

    Ray usually hides the others, and it is 0. It does not if a RAY_EXPERIMENTAL_NOSET_* variable is set on the node.
    """
    import ray
    from ray._private.accelerators import get_accelerator_manager_for_resource

    if resource not in RESOURCES_THAT_RAY_ASSIGNS:
        return None
    [device_id] = ray.get_runtime_context().get_accelerator_ids()[resource]
    manager = get_accelerator_manager_for_resource(resource)  # it knows each vendor's *_VISIBLE_DEVICES
    visible = manager.get_current_process_visible_accelerator_ids()
    if visible is None:
        return int(device_id)
    return visible.index(device_id)


def connect(address: Address, key: bytes, role: bytes) -> Connection:
    """Open a connection to an actor, which will use it as its `INBOX`, as its `OUTBOX`, or for a follower."""
    connection = Client(address, authkey=key)
    _send_without_delay(connection)
    connection.send_bytes(role)
    return connection


def _send_without_delay(connection: Connection) -> None:
    """Turn off Nagle's algorithm, which would hold back each small message."""
    with socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as same_socket:
        same_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
