"""Decides what runs next, and on which replica. It sees plain data only; the engine does the locking."""

import heapq
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

from omni_core.errors import InvalidRequestError, QueueFullError


@dataclass(frozen=True)
class Cost:
    steps: int  # as expected; the runner says when a job is done
    tokens: int = 1  # of its input; each later step takes one
    chunked: bool = False  # whether the input may be spread over several steps
    cache_tokens: int = 0  # set aside for as long as it runs


@dataclass(eq=False)
class Job:
    """One output of one request."""

    ticket: int  # rises with arrival, and is never used again
    request_id: str
    group: int  # the call that it came in
    cost: Cost
    priority: int = 0
    position: int = 0
    span: int = 1  # tokens that its step in flight may take
    replica: int | None = None  # set at its first dispatch
    in_flight: bool = False
    batch_limit: int | None = None  # lowered when a batch that it was in fails
    losses: int = 0  # workers that were lost while it ran. After one it runs alone, so that a second is its own doing.
    carry: Any = None

    @property
    def pending_tokens(self) -> int:
        return max(self.cost.tokens - self.position, 1)


@dataclass(frozen=True)
class Limits:
    max_num_seqs: int  # jobs in one batch
    max_waiting_queue_length: int | None = None
    replicas: int = 1
    depth: int = 1  # batches in flight on one replica
    max_num_batched_tokens: int | None = None
    cache_tokens: int | None = None  # of one replica


class Scheduler:
    """First come, first served. For another order, set `name` and override `rank`."""

    name = "fcfs"

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._waiting: dict[int, Job] = {}
        self._queue: list[tuple[Any, int]] = []  # a heap of (rank, ticket); removed jobs are skipped
        self._waiting_groups: Counter[int] = Counter()
        self._running: list[dict[int, Job]] = [{} for _ in range(limits.replicas)]  # longest unserved first
        self.down: set[int] = set()  # replicas that are being started again

    @property
    def waiting(self) -> list[Job]:
        return list(self._waiting.values())

    @property
    def running(self) -> list[Job]:
        return [job for jobs in self._running for job in jobs.values()]

    def rank(self, job: Job) -> Any:
        """Waiting jobs start lowest first, and in order of arrival among equals."""
        if job.priority:
            raise InvalidRequestError(f"the {self.name!r} scheduler has no priorities; leave priority unset")
        return 0

    def add(self, jobs: Sequence[Job]) -> None:
        """Admit one group, whole or not at all."""
        self.check_room()
        self._enqueue(jobs)

    def check_room(self, on_their_way: int = 0) -> None:
        """Groups that are on their way count too, as far as they could not start at once."""
        limits, limit = self.limits, self.limits.max_waiting_queue_length
        places = limits.max_num_seqs * limits.depth * limits.replicas - sum(map(len, self._running))
        if limit is not None and len(self._waiting_groups) + max(on_their_way - places, 0) >= limit:
            raise QueueFullError(f"the queue is full (max_waiting_queue_length={limit}); try again later")

    def restart(self, jobs: Sequence[Job]) -> None:
        """Their worker is lost. They wait again in their old places, whatever the queue's limit."""
        for job in jobs:
            self.remove(job)
            job.replica, job.position, job.in_flight, job.batch_limit, job.carry = None, 0, False, None, None
        self._enqueue(jobs)

    def _enqueue(self, jobs: Sequence[Job]) -> None:
        for rank, job in [(self.rank(job), job) for job in jobs]:
            heapq.heappush(self._queue, (rank, job.ticket))
            self._waiting[job.ticket] = job
            self._waiting_groups[job.group] += 1

    def schedule(self, free_replicas: Sequence[int]) -> list[Job]:
        """The next batch, all of one replica; empty if there is none."""
        for replica in sorted(
            set(free_replicas) - self.down, key=lambda replica: (len(self._running[replica]), replica)
        ):
            if batch := self._fill(replica):
                return batch
        return []

    def _fill(self, replica: int) -> list[Job]:
        limits, running = self.limits, self._running[replica]
        jobs = len(self._waiting) + sum(map(len, self._running))
        share = min(ceil(jobs / (limits.replicas - len(self.down))), limits.max_num_seqs * limits.depth)
        size = ceil(max(share, len(running)) / limits.depth)  # leave work for every stage of a pipeline
        batch: list[Job] = []
        for job in running.values():
            if not job.in_flight and len(batch) < (limit := min(size, job.batch_limit or size)):
                batch.append(job)
                size = limit
        budget = limits.max_num_batched_tokens or sys.maxsize
        del batch[budget:]
        room = budget - sum(job.pending_tokens for job in batch)
        cache = (limits.cache_tokens or sys.maxsize) - sum(job.cost.cache_tokens for job in running.values())
        while self._waiting and len(batch) < size and len(running) < share and room > 0:
            job = self._first_waiting()
            if running and (job.losses or next(iter(running.values())).losses):
                break
            if (running and job.cost.cache_tokens > cache) or (
                batch and job.cost.tokens > room and not job.cost.chunked
            ):
                break  # nothing overtakes it, so a large job cannot starve
            self.remove(job)
            job.replica, running[job.ticket] = replica, job
            batch.append(job)
            room, cache = room - job.cost.tokens, cache - job.cost.cache_tokens
        spare = budget - len(batch)  # each gets a token first, so a long prompt stalls no reply
        for job in batch:
            job.span = min(job.pending_tokens, 1 + max(spare, 0)) if job.cost.chunked else job.pending_tokens
            job.in_flight, spare = True, spare - job.span + 1
        return batch

    def _first_waiting(self) -> Job:
        while self._queue[0][1] not in self._waiting:
            heapq.heappop(self._queue)
        return self._waiting[self._queue[0][1]]

    def advance(self, job: Job, position: int) -> None:
        """Its step succeeded."""
        assert job.replica is not None
        job.in_flight, job.position = False, position
        running = self._running[job.replica]
        running[job.ticket] = running.pop(job.ticket)

    def split(self, jobs: Sequence[Job], failed_size: int) -> None:
        """Their batch failed: run the same step again in batches of half the size."""
        for job in jobs:
            job.in_flight, job.batch_limit = False, ceil(failed_size / 2)

    def acquit(self) -> None:
        """A job failed alone, so it was not the batch size that was at fault."""
        for job in self.running:
            job.batch_limit = None

    def remove(self, job: Job) -> None:
        if job.replica is not None:
            del self._running[job.replica][job.ticket]
            return
        del self._waiting[job.ticket]
        self._waiting_groups[job.group] -= 1
        if not self._waiting_groups[job.group]:
            del self._waiting_groups[job.group]
        if len(self._queue) > 2 * len(self._waiting):
            self._queue = sorted(entry for entry in self._queue if entry[1] in self._waiting)
