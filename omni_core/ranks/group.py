"""Lets the ranks of a stage decide things together. Importing this module loads no torch.

All ranks get the same messages and run the same code, so they must call the same collectives in the same order. Any
choice that could differ between them goes through `exchange`. If they are ever found at different places, the group is
broken for good: every later call raises `DeviceLostError`, and the executor starts the replica again.

Rank 0 is the leader. It has a connection to each follower, which carries the engine's messages and the exchanges.
"""

import logging
import os
import pickle
import select
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

from omni_core.errors import DeviceLostError, describe

T = TypeVar("T")
STALL_SECONDS = 300.0  # the ranks do equal work, so one that is this far behind the others is stuck
# A rank that has failed waits only briefly: the others either fail in the same place, or wait for it in a collective.
_FAILED_SECONDS = 5.0
_FAILED_START_SECONDS = 60.0
_SPIN_SECONDS = 0.002  # most waits are shorter, and a core that has gone to sleep is slow to wake
_log = logging.getLogger("omni_core")


class _Report(NamedTuple):
    """What one rank brings to an exchange."""

    topic: str
    num_collectives: int
    value: Any
    failure: str | None


class Ranks:
    """One worker's view of the ranks of its stage. A worker with no others has a group of one, which never waits."""

    def __init__(
        self, index: int = 0, count: int = 1, connections: Sequence[Connection] = (), address: str = "127.0.0.1"
    ) -> None:
        """The leader's `connections` lead to the followers, in order. A follower has one, which leads to the leader.

        `address` is the IP address at which the other ranks reach this one.
        """
        self.index = index
        self.count = count
        self.connections = connections
        self.address = address
        self.is_starting = True  # loading may take any time, which the executor limits
        self._num_collectives = 0
        self._why_broken: str | None = None

    def exchange(self, topic: str, value: T, failure: str | None = None) -> list[T]:
        """Return every rank's value, in the order of the ranks. It is pickled, so keep it small and on the host.

        `topic` names the place in the code. `failure` says what has just gone wrong here, if anything has.
        """
        if self.count == 1:
            return [value]
        self._require_whole()
        own = _Report(topic, self._num_collectives, value, failure)
        try:
            reports = self._gather(own) if self.index == 0 else self._ask_leader(own)
        except (OSError, EOFError) as error:
            cause = "a rank does not answer" if isinstance(error, TimeoutError) else "a rank is gone"
            raise self._abandon(f"rank {self.index} has failed alone: {failure}" if failure else cause) from None
        if any(report[:2] != own[:2] for report in reports):
            places = [f"rank {rank} is at {report.topic}" for rank, report in enumerate(reports)]
            raise self.disagreement(_failure_among(reports) or ", and ".join(places))
        return [report.value for report in reports]

    def together(self, topic: str, work: Callable[[], T], to_plain: Callable[[Exception], Exception]) -> T:
        """Do some work on every rank. If it raises on any, it raises on all.

        `to_plain` turns an exception into one that can be pickled, for the ranks on which the work succeeded.
        """
        if self.count == 1:
            return work()
        try:
            result = work()
        except Exception as error:
            if not self._why_broken:
                self.exchange(topic, to_plain(error), describe(error))
            raise
        errors: list[Exception | None] = self.exchange(topic, None)
        for other in filter(None, errors):
            raise other
        return result

    def disagreement(self, how: str) -> DeviceLostError:
        """Break the group, and return the error to raise. Every rank must have seen the disagreement."""
        self._why_broken = f"the ranks disagree: {how}"
        return DeviceLostError(self._why_broken)

    def run_collective(self, collective: Callable[[], object]) -> None:
        """Call torch.distributed. The calls are counted, so that an exchange can tell whether a rank has missed one."""
        self._require_whole()
        self._num_collectives += 1
        try:
            collective()
        except RuntimeError as error:
            raise self._abandon(self._last_words() or f"a collective failed: {describe(error):.300}") from None

    def _require_whole(self) -> None:
        if self._why_broken:
            raise DeviceLostError(self._why_broken)

    def _gather(self, own: _Report) -> list[_Report]:
        deadline = self._deadline(own)
        reports = [own, *(_receive(connection, deadline) for connection in self.connections)]
        data = pickle.dumps(reports)
        for connection in self.connections:
            with suppress(OSError):  # one that has failed and left has said why
                connection.send_bytes(data)
        return reports

    def _ask_leader(self, own: _Report) -> list[_Report]:
        [leader] = self.connections
        leader.send_bytes(pickle.dumps(own))
        return _receive(leader, self._deadline(own))

    def _deadline(self, own: _Report) -> float | None:
        if self.is_starting:
            return time.monotonic() + _FAILED_START_SECONDS if own.failure else None
        return time.monotonic() + (_FAILED_SECONDS if own.failure else STALL_SECONDS)

    def _last_words(self) -> str | None:
        """Why a follower has left, if it told the leader before it did."""
        for rank, connection in enumerate(self.connections if self.index == 0 else (), start=1):
            with suppress(OSError, EOFError):
                failure = _receive(connection, time.monotonic()).failure
                if failure:
                    return f"rank {rank} has failed alone: {failure}"
        return None

    def _abandon(self, reason: str) -> DeviceLostError:
        """Break the group on this rank alone. The leader will tell the engine. A follower can only leave."""
        self._why_broken = reason
        if self.index > 0:
            _log.warning("rank %d stops: %s", self.index, reason)
            self.connections[0].close()
        return DeviceLostError(reason)


def _receive(connection: Connection, deadline: float | None) -> Any:
    readiness = select.poll()  # `Connection.poll` takes ten times as long
    readiness.register(connection, select.POLLIN)
    spin_until = time.monotonic() + _SPIN_SECONDS
    while not readiness.poll(0) and time.monotonic() < spin_until:
        os.sched_yield()
    if not readiness.poll(None if deadline is None else max(deadline - time.monotonic(), 0) * 1000):
        raise TimeoutError
    return pickle.loads(connection.recv_bytes())


def _failure_among(reports: list[_Report]) -> str | None:
    return next((f"rank {rank} has failed: {each.failure}" for rank, each in enumerate(reports) if each.failure), None)


_current = Ranks()


def current_ranks() -> Ranks:
    """The group of this process's worker. A process that holds a rank holds no other worker."""
    return _current


def set_current_ranks(ranks: Ranks) -> None:
    global _current
    _current = ranks
